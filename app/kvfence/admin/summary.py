"""One sentence that says whether tenants are isolated now and, if they are not, what to do."""

from collections.abc import Iterable
from enum import IntEnum, auto
from types import MappingProxyType

from kvfence.admin.isolation import channels_of, leak_of, worst_of
from kvfence.apis.content import Json
from kvfence.upstream.replica import Replica
from kvfence.upstream.replicas import ReplicaSet
from kvfence.upstream.routing import Upstream


class Condition(IntEnum):
    """How a replica isolates tenants, or `NONE_UP` for a whole upstream. The worst comes first."""

    LEAKING = auto()
    SALT_IGNORED = auto()
    REFUSING = auto()
    NONE_UP = auto()
    NO_ROUTER = auto()
    UNCHECKED = auto()
    UNPROVEN = auto()
    CHECKING = auto()
    DOWN = auto()
    EVICTABLE = auto()
    VOUCHED = auto()
    PROVEN = auto()
    DEDICATED = auto()


_WORDS = MappingProxyType(
    {
        Condition.LEAKING: (
            "fault",
            "Tenants are not isolated on {where}, so the requests at risk are refused: "
            "mend the engine that leaks, or give each tenant one of its own.",
        ),
        Condition.SALT_IGNORED: (
            "fault",
            "Tenants may not be isolated on {where}, where a KV connector ignores the salt: "
            "change that connector, or run without one.",
        ),
        Condition.REFUSING: (
            "fault",
            "Isolation is not proven on {where}, so the requests that need a proof are refused: "
            "remove the cause that is listed with the problems.",
        ),
        Condition.NONE_UP: (
            "fault",
            "Isolation cannot be checked on {where}, where no replica is up: "
            "start the engine, or correct its url or key.",
        ),
        Condition.NO_ROUTER: (
            "fault",
            "Isolation cannot be checked on {where}, whose router is down: start it, or correct its url or key.",
        ),
        Condition.UNCHECKED: (
            "warning",
            "Isolation is not proven on {where}, where the canary is off: set `canary: true` to have it checked.",
        ),
        Condition.UNPROVEN: (
            "warning",
            "Isolation is not proven on {where}, so prompts there get a secret marker or are refused: "
            "remove the cause that is listed with the problems.",
        ),
        Condition.CHECKING: (
            "warning",
            "Isolation is not proven yet on {where}, so requests there wait, get a secret marker or are refused: "
            "give the canary time to finish its check.",
        ),
        Condition.DOWN: (
            "warning",
            "Tenants are isolated on every replica that is up, but nothing is served or checked on {where}: "
            "start the engine, or correct its url or key.",
        ),
        Condition.EVICTABLE: (
            "good",
            "Tenants are isolated now, though on {where} they can evict each other's cached prompts, "
            "which reveals load but no content.",
        ),
        Condition.VOUCHED: (
            "good",
            "Tenants are isolated now, on {where} by the word of the plugin until the canary has a verdict.",
        ),
        Condition.PROVEN: ("good", "Tenants are isolated now, as the canary has proven on every replica they share."),
        Condition.DEDICATED: ("good", "Tenants are isolated now, since each upstream serves only one of them."),
    }
)


def summary_of(upstreams: Iterable[ReplicaSet]) -> Json:
    found: list[tuple[Condition, str]] = []
    for replicas in upstreams:
        upstream, by_url = replicas.upstream, replicas.by_url
        found += [(_condition_of(upstream, replica), replica.where) for replica in replicas.every]
        if replicas.routers and all(one.state == "down" for one in replicas.routers.values()):
            found.append((Condition.NO_ROUTER, upstream.name))
        if replicas.looked_up.is_set() and all(replica.state == "down" for replica in by_url.values()):
            found.append((Condition.NONE_UP, upstream.name))
        elif not by_url:
            found.append((Condition.CHECKING, upstream.name))
    worst = min(condition for condition, _ in found)
    first, *others = [where for condition, where in found if condition is worst]
    level, sentence = _WORDS[worst]
    return {"level": level, "sentence": sentence.format(where=f"{first} and {len(others):,} more" if others else first)}


def _condition_of(upstream: Upstream, replica: Replica) -> Condition:
    if leak_of(replica):
        return Condition.LEAKING
    if replica.plugin_status and replica.plugin_status.why_distrusted:
        return Condition.SALT_IGNORED
    if replica.state == "down":
        return Condition.DOWN
    states, worst = {one["channel"]: one["state"] for one in channels_of(upstream, replica)}, worst_of(replica)
    verdict = worst and worst.verdict
    if states.get("media") == "refused" or (states["prefix"] == "refused" and verdict):
        return Condition.REFUSING
    if states["prefix"] == "dedicated":
        return Condition.DEDICATED
    if states["prefix"] == "unchecked":
        return Condition.UNCHECKED
    if replica.is_awaiting_proof:
        return Condition.VOUCHED
    if not verdict:
        return Condition.CHECKING
    if not verdict.is_proof:
        return Condition.UNPROVEN
    return Condition.EVICTABLE if states.get("eviction") == "shared" else Condition.PROVEN
