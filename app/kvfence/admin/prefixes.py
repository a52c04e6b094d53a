"""How each public prefix stands on each replica. The API, the console, the metrics and the alerts all read it here."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from kvfence.apis.content import Json
from kvfence.pipeline.snapshot import PolicySnapshot
from kvfence.upstream.canary.verdict import LEAK_FIX, State
from kvfence.upstream.engine_replica import EngineReplica
from kvfence.upstream.plugin.status import Holding
from kvfence.upstream.pool import UpstreamPool
from kvfence.upstream.public.prefix import FAILURE_FIX, LENGTH_FIX, ROOM_FIX, PreparedPrefix

UNSERVED_FIX = "Correct its `models`, or the model in its request."


class PrefixStanding(NamedTuple):
    state: Literal["public", "unproven", "pending", "too_short", "off", "no_room", "failed", "leaking"]
    reason: str | None = None
    """A clause, with no capital and no full stop."""
    remedy: str | None = None
    """None where the operator has nothing to do."""

    @property
    def is_fault(self) -> bool:
        return self.state in ("no_room", "failed")

    @property
    def is_warning(self) -> bool:
        """A leak is reported as any other is."""
        return self.state in ("unproven", "too_short", "off")

    def about(self, prefix: PreparedPrefix) -> str:
        return f"the public prefix {prefix.name} is not shared for {prefix.model}: {self.reason}"


class PrefixReports:
    def __init__(self, current: Callable[[], PolicySnapshot], pool: UpstreamPool) -> None:
        self._current, self._pool = current, pool

    def listed(self) -> list[Json]:
        engines: dict[str, list[Json]] = {}
        for upstream, replica, prefix, standing in self.standings():
            holding = replica.publisher.held.prefixes.get(prefix.id, Holding())
            where = {"upstream": upstream, "url": replica.url, "model": prefix.model, "digest": prefix.id or None}
            figures = {"tokens": holding.tokens, "saved_tokens": holding.saved_tokens}
            engines.setdefault(prefix.name, []).append({**where, **figures, **standing._asdict()})
        entries = sorted(self._current().policy.public_prefixes.items())
        return [{"name": name, "route": entry.route, "engines": engines.get(name, [])} for name, entry in entries]

    def standings(self) -> Iterator[tuple[str, EngineReplica, PreparedPrefix, PrefixStanding]]:
        """Leaves out an engine that generates nothing, whose model a wildcard may match."""
        for (upstream, _), replicas in self._pool.by_upstream.items():
            for replica in replicas.by_url.values():
                for prefix in replica.publisher.wanted or () if replica.plugin.last_known.generates else ():
                    yield upstream, replica, prefix, _standing(replica, prefix)

    def unserved(self) -> list[str]:
        """Returns the entries that match no model, once every upstream's models are known."""
        publishers = [one.publisher for each in self._pool.by_upstream.values() for one in each.by_url.values()]
        if any(publisher.wanted is None for publisher in publishers):
            return []
        served = {prefix.name for publisher in publishers for prefix in publisher.wanted or ()}
        return sorted(self._current().policy.public_prefixes.keys() - served)


def _standing(replica: EngineReplica, prefix: PreparedPrefix) -> PrefixStanding:
    if prefix.refusal:
        return PrefixStanding("failed", prefix.refusal, "Change its request, or its entry in the policy.")
    if replica.plugin_status and (obstacle := replica.plugin_status.why_not_public(replica.pods)):
        return PrefixStanding("off", *obstacle)
    holding = replica.publisher.held.prefixes.get(prefix.id, Holding())
    if holding.state == "pinned":
        return _proof(replica, prefix) if holding.tokens else _TOO_SHORT
    if holding.state == "no_room":
        return _without_room(replica)
    return PrefixStanding("failed", holding.error, FAILURE_FIX) if holding.error else PrefixStanding("pending")


_TOO_SHORT = PrefixStanding("too_short", "it is shorter than a block, or the engine cached none of it", LENGTH_FIX)


def _without_room(replica: EngineReplica) -> PrefixStanding:
    held, ours = replica.publisher.held, {prefix.id for prefix in replica.publisher.wanted or ()}
    needed = sum(holding.tokens for prefix_id, holding in held.prefixes.items() if prefix_id in ours)
    if needed <= held.room_tokens:
        return PrefixStanding("pending", "it waits for another policy's prefixes to be withdrawn")
    return PrefixStanding("no_room", held.why_no_room(needed), ROOM_FIX)


def _proof(replica: EngineReplica, prefix: PreparedPrefix) -> PrefixStanding:
    verdict = replica.monitor.public_verdict(prefix.model, is_use=False) if replica.monitor else None
    if replica.monitor is None or (verdict and verdict.state is State.ISOLATED):
        return PrefixStanding("public")
    if verdict is None:
        return PrefixStanding("pending", "it is pinned, and waits for the canary")
    if verdict.state is State.LEAKING:
        return PrefixStanding("leaking", verdict.reason, LEAK_FIX)
    reason = f"the canary has not proven the text after it private: {verdict.reason}"
    return PrefixStanding("unproven", reason, "Remove that cause. Until then, tenants do not read the prefix.")
