"""Talks to kvfence's vLLM plugin on one replica."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial
from typing import Any, NamedTuple

from kvfence.apis.content import Json
from kvfence.apis.jsontext import dump
from kvfence.auth.tenant import Tenant
from kvfence.errors import UpstreamError
from kvfence.resources.timeout import wait_at_most
from kvfence.upstream.client import JsonSource, ShapeChecked, UpstreamClient, invalid_reply
from kvfence.upstream.own_calls import despite_shedding
from kvfence.upstream.polls import SharedPoll
from kvfence.upstream.routing import Router, Upstream

PROTOCOL = 1
POLL_SECONDS, POLL_ABSENT_SECONDS = 5, 30
CALL_SECONDS = 20
UNSALTED_SECONDS = 300
"""For so long after a request with no salt, that is a problem."""
MEDIA, GRAMMARS, _UNSALTED = "media", "grammars", "unsalted requests"
"""Parts that the plugin may list as unfenced."""
SALT_IGNORING_CONNECTORS = frozenset(
    {"LMCacheConnectorV1", "LMCacheConnectorV1Dynamic", "HF3FSKVConnector"}
    | {"ExampleConnector", "SharedStorageConnector"}
)
_ROUTES = "/v1/kvfence"
_ONLY_VLLM = "it is only for vLLM"
_NOT_INSTALLED = "it is not installed, or is behind a router"
PODS_FIX = "List each replica's URL, or name the router's `pods`."
_UPGRADE_FIX = "Upgrade the plugin."
_PUBLIC_FIX = "Install plugins/vllm beside vLLM, and list each replica's URL or set `pods`; or narrow its `models`."
_INSTALL_FIX = "Install plugins/vllm beside vLLM, restart it, and list each replica's URL; or remove engine_tokens."
_FIT_FIX = "Lower engine_tokens or vLLM's --max-model-len, or give its KV cache more memory."
_CONNECTOR_FIX = "Use LMCacheMPConnector or vLLM's native offload, or run without a connector."
_UNSALTED_FIX = (
    "A router drops cache_salt, or a client reaches the engine directly. Mend the one, or shut out the other."
)
_MAX_CHARS, _MAX_NAMES = 300, 16
_HOLDING_STATES = ("no_room", "pending", "pinned")


class ProblemKind(StrEnum):
    INACTIVE = "inactive"
    UNFENCED = "unfenced"
    CONNECTOR = "connector"
    UNSALTED = "unsalted"
    PUBLIC_PREFIX = "public_prefix"


class PluginProblem(NamedTuple):
    kind: ProblemKind
    reason: str
    """A clause, with no capital and no full stop."""
    remedy: str


class Holding(NamedTuple):
    """One public prefix, over all ranks."""

    state: str = "pending"
    """That of the rank which is furthest behind."""
    tokens: int = 0
    pinned_tokens: int = 0
    """The most that any rank has pinned."""
    saved_tokens: int = 0
    error: str | None = None
    ranks_waiting: Sequence[int] = ()
    """Those that want a call from this process."""

    @property
    def is_readable(self) -> bool:
        return self.state == "pinned" and self.tokens > 0


@dataclass(frozen=True)
class PublicStatus:
    why_off: str | None = "this release of the plugin has no public prefixes"
    remedy: str = _UPGRADE_FIX
    room_tokens: int = 0
    prefixes: Mapping[str, Holding] = field(default_factory=dict)
    """By id, whichever gateway has announced them."""

    @property
    def is_active(self) -> bool:
        return self.why_off is None

    def why_no_room(self, needed: int) -> str:
        return f"the public prefixes need {needed:,} tokens, and the engine has room for {self.room_tokens:,}"


@dataclass(frozen=True)
class PluginStatus:
    why_off: str | None
    """Why it does not share out the KV cache. Its other parts work without that one."""
    remedy: str | None = None
    """None unless it is installed, is off, and would be of use to this engine."""
    ranks: int = 0
    """The number of engine cores that answered. It is zero where the plugin is not installed."""
    generates: bool = True
    block_tokens: int = 0
    pool_tokens: int = 0
    """Of the smallest rank."""
    max_request_tokens: int = 0
    partition_cost: float = 1
    """The tokens of the pool that one token of a hard partition takes."""
    resident_tokens: Mapping[str, int] = field(default_factory=dict)
    """By partition id, summed over the ranks."""
    connectors: Sequence[str] = ()
    unfenced: Mapping[str, str] = field(default_factory=dict)
    """The remedy for each part that it could not fence."""
    fails_closed: bool = False
    """Whether a request with no salt reuses nothing, once the engine has seen a gateway's salt."""
    misses_salts: bool = False
    """Whether such a request has come lately."""
    public: PublicStatus = field(default_factory=PublicStatus)

    @property
    def is_active(self) -> bool:
        return self.why_off is None

    @property
    def why_distrusted(self) -> str | None:
        """Why no canary's proof counts here. A connector may share only what has left the GPU, which none would see."""
        names = " and ".join(sorted(SALT_IGNORING_CONNECTORS.intersection(self.connectors)))
        return f"the KV connector {names} ignores the salt" if names else None

    @property
    def vouches(self) -> bool:
        """Whether it has passed its self-test, and would let a request that has lost its salt reuse nothing."""
        return self.is_active and self.fails_closed and not self.why_distrusted

    @property
    def problems(self) -> list[PluginProblem]:
        """All that the operator should hear of. Every command, page, metric and alert takes it from here."""
        return list(self._problems())

    @property
    def unmet_fix(self) -> str:
        """The remedy for `why_unmet`."""
        return _FIT_FIX if self.is_active else self.remedy or _INSTALL_FIX

    def fences(self, part: str) -> bool:
        return self.ranks > 0 and part not in self.unfenced

    def why_not_public(self, pods: int) -> tuple[str, str] | None:
        """Returns why no prefix is published here, and the remedy. `pods` is how many caches the canary saw."""
        if self.why_off:
            return f"the plugin is off: {self.why_off}", self.remedy or _PUBLIC_FIX
        if self.public.why_off:
            return self.public.why_off, self.public.remedy
        if pods > self.ranks:
            return f"the plugin answers for only some of about {pods} pods behind this URL", PODS_FIX
        return None

    def why_unmet(self, partitioned: Sequence[Tenant], public_tokens: int = 0) -> str | None:
        """Returns why these tenants do not get their `engine_tokens` here. A pooling model needs no partitions.

        `public_tokens` counts where it is more than the public prefixes have pinned so far.
        """
        if not (partitioned and self.generates):
            return None
        if self.why_off:
            return f"the plugin is off: {self.why_off}"
        block = max(self.block_tokens, 1)
        blocks = sum(math.ceil((tenant.cache_policy.engine_tokens or 0) / block) for tenant in partitioned)
        pinned = max(public_tokens, sum(one.pinned_tokens for one in self.public.prefixes.values()))
        needed = math.ceil((blocks * block + pinned) * self.partition_cost) + self.max_request_tokens
        if needed > self.pool_tokens:
            parts = "the partitions, the public prefixes" if pinned else "the partitions"
            return f"{parts} and one longest request need {needed:,} tokens, of a pool of {self.pool_tokens:,}"
        return None

    def _problems(self) -> Iterator[PluginProblem]:
        if reason := self.why_distrusted:
            yield PluginProblem(ProblemKind.CONNECTOR, reason, _CONNECTOR_FIX)
        if self.remedy:
            yield PluginProblem(ProblemKind.INACTIVE, f"the plugin is installed but off: {self.why_off}", self.remedy)
        for part, remedy in self.unfenced.items():
            yield PluginProblem(ProblemKind.UNFENCED, f"the plugin could not fence {part}", remedy)
        if self.misses_salts:
            reason = f"requests with no salt reached the engine in the last {UNSALTED_SECONDS // 60} minutes"
            yield PluginProblem(ProblemKind.UNSALTED, reason, _UNSALTED_FIX)


async def plugin_status(client: JsonSource, upstream: Upstream, url: str) -> PluginStatus:
    """Raises `UpstreamError` if the engine is down or busy."""
    if not upstream.engine.has_plugin:
        return PluginStatus(_ONLY_VLLM)
    if (ranks := await _ask(client, upstream, f"{url}{_ROUTES}/status")) is None:
        return PluginStatus(_NOT_INSTALLED)
    with ShapeChecked():
        return _status_of(ranks)


def _status_of(ranks: list[Any]) -> PluginStatus:
    """A rank that is off may give no figures. An older plugin gives nothing but its reason and its figures."""
    first, generates = ranks[0], bool(ranks[0].get("generates", True))
    off = next((rank for rank in ranks if not rank["active"]), None)
    remedy = off and off.get("remedy", _UPGRADE_FIX if generates else None)
    unfenced = {
        _text(part): _text(fix or _UPGRADE_FIX) for one in ranks for part, fix in one.get("unfenced", {}).items()
    }
    ages = [float(age) for rank in ranks if (age := rank.get("unsalted_seconds_ago")) is not None]
    resident: Counter[str] = Counter()
    for rank in ranks:
        resident.update({name: int(tokens) for name, tokens in rank.get("resident_tokens", {}).items()})
    return PluginStatus(
        why_off=off and _text(off["reason"]),
        remedy=_text(remedy) if remedy else None,
        ranks=len(ranks),
        generates=generates,
        block_tokens=int(first.get("block_tokens", 0)),
        pool_tokens=min(int(rank.get("pool_tokens", 0)) for rank in ranks),
        max_request_tokens=int(first.get("max_request_tokens", 0)),
        partition_cost=min(max(1, first.get("partition_cost", 1)), 10**6),
        resident_tokens=resident,
        connectors=_connectors_of(ranks),
        unfenced=dict(list(unfenced.items())[:_MAX_NAMES]),
        fails_closed=all("unsalted_requests" in rank for rank in ranks) and _UNSALTED not in unfenced,
        misses_salts=any(age < UNSALTED_SECONDS for age in ages),
        public=_public_of([rank.get("public") for rank in ranks]),
    )


def _public_of(ranks: list[Any]) -> PublicStatus:
    if not all(ranks):
        return PublicStatus()
    if off := next((rank for rank in ranks if not rank["active"]), None):
        return PublicStatus(_text(off["reason"]), _text(off.get("remedy") or _UPGRADE_FIX))
    ids = dict.fromkeys(prefix_id for rank in ranks for prefix_id in rank["prefixes"])
    prefixes = {_text(one): _holding_of([rank["prefixes"].get(one, {}) for rank in ranks]) for one in ids}
    return PublicStatus(None, room_tokens=min(int(rank["room_tokens"]) for rank in ranks), prefixes=prefixes)


def _holding_of(ranks: list[Any]) -> Holding:
    return Holding(
        state=min((rank.get("state", "pending") for rank in ranks), key=_HOLDING_STATES.index),
        tokens=max(int(rank.get("tokens", 0)) for rank in ranks),
        pinned_tokens=max(int(rank["tokens"]) if rank.get("state") == "pinned" else 0 for rank in ranks),
        saved_tokens=sum(int(rank.get("saved_tokens", 0)) for rank in ranks),
        error=next((_text(rank["error"]) for rank in ranks if rank.get("error")), None),
        ranks_waiting=[index for index, rank in enumerate(ranks) if rank.get("wants_call")],
    )


async def announce_prefixes(client: UpstreamClient, upstream: Upstream, url: str, offers: Json) -> PublicStatus:
    """`offers` has all that this process wants there. The plugin withdraws what no process has offered lately."""
    ranks = await _post(client, upstream, f"{url}{_ROUTES}/prefixes", {"prefixes": offers})
    with ShapeChecked():
        return _public_of(ranks)


async def public_reuse(
    client: UpstreamClient, upstream: Upstream, url: str, call_ids: Sequence[str]
) -> dict[str, tuple[str, int]]:
    """Returns the prefix's id and the tokens for each call that read any. The plugin tells of each call only once."""
    ranks = await _post(client, upstream, f"{url}{_ROUTES}/reuse", {"calls": call_ids})
    reused: dict[str, tuple[str, int]] = {}
    with ShapeChecked():
        # The prompts of one batch may go to several ranks.
        for call_id, one in (item for rank in ranks for item in rank.items()):
            reused[call_id] = str(one["prefix"]), reused.get(call_id, ("", 0))[1] + max(int(one["tokens"]), 0)
    return reused


def _connectors_of(ranks: list[Any]) -> list[str]:
    names = {_text(name) for rank in ranks for name in rank.get("connectors", ())}
    return sorted(names, key=lambda name: (name not in SALT_IGNORING_CONNECTORS, name))[:_MAX_NAMES]


def _text(value: object) -> str:
    """The plugin's words go to terminals and logs."""
    return "".join(char if char.isprintable() else " " for char in str(value)[:_MAX_CHARS])


async def erase_partition(client: UpstreamClient, upstream: Upstream, url: str, partition: str, pods: int) -> Json:
    """Returns this replica's part of an erase's receipt. `pods` is how many caches the canary saw behind the URL."""
    if not upstream.engine.has_plugin:
        return {"confirmed": False, "reason": f"The plugin is off: {_ONLY_VLLM}."}
    try:
        ranks = await _ask(client, upstream, f"{url}{_ROUTES}/partitions/{partition}/erase", b"{}")
        with ShapeChecked():
            return {**_confirmation(ranks, pods), "connectors": _connectors_of(ranks or [])}
    except UpstreamError as error:
        return {"confirmed": False, "reason": error.message}


def _confirmation(ranks: list[Any] | None, pods: int) -> Json:
    if ranks is None:
        return {"confirmed": False, "reason": f"The plugin is off: {_NOT_INSTALLED}."}
    if off := next((rank for rank in ranks if not rank["erased"]), None):
        reason = f"The plugin is installed but off: {_text(off['reason'])}. {_text(off.get('remedy') or '')}"
        return {"confirmed": False, "reason": reason.rstrip()}
    if pods > len(ranks):
        return {"confirmed": False, "reason": f"It reached one of about {pods} pods. {PODS_FIX}"}
    sums = {name: sum(int(rank[name]) for rank in ranks) for name in ("freed_tokens", "running_tokens")}
    return {"confirmed": True, "pods": pods or None, **sums, "zeroed": all(rank["zeroed"] for rank in ranks)}


async def _post(client: UpstreamClient, upstream: Upstream, url: str, body: Json) -> list[Any]:
    if (ranks := await _ask(client, upstream, url, dump(body))) is None:
        raise invalid_reply()
    return ranks


async def _ask(client: JsonSource, upstream: Upstream, url: str, payload: bytes | None = None) -> list[Any] | None:
    """Returns each rank's answer, or None if no plugin of this protocol is there."""
    call = partial(client.fetch, upstream, url, payload)
    try:
        async with asyncio.timeout(CALL_SECONDS):
            answer = await (call() if payload else despite_shedding(call))
    except TimeoutError:
        raise UpstreamError(504, "upstream_timeout", f"The plugin did not answer in {CALL_SECONDS} s.") from None
    except UpstreamError as error:
        if error.is_transient:
            raise
        return None
    with ShapeChecked():
        return list(answer["ranks"]) or None if answer.get("protocol") == PROTOCOL else None


def partitioned_on(upstream: Upstream, models: list[str], router: Router, tenants: Iterable[Tenant]) -> list[Tenant]:
    """Returns the tenants with `engine_tokens` that can reach this upstream. A provider's API has no pool to divide."""
    if upstream.engine.paid:
        return []
    names = [*upstream.policy.aliases, *models]

    def is_routed_here(tenant: Tenant, name: str) -> bool:
        return tenant.may_use(name) and (found := router.find(tenant, name)) is not None and found.name == upstream.name

    asking = (tenant for tenant in tenants if tenant.cache_policy.engine_tokens and tenant.cache_policy.prefix_cache)
    return [tenant for tenant in asking if not tenant.disabled and any(is_routed_here(tenant, name) for name in names)]


class PluginMonitor:
    def __init__(
        self, poll: SharedPoll, upstream: Callable[[], Upstream], url: str, on_asked: Callable[[], None]
    ) -> None:
        self.status: PluginStatus | None = None
        """What the replica last said. It is None until it has answered, and again once it may have been replaced."""
        self.last_known = PluginStatus(_NOT_INSTALLED)
        """The same, but kept through an outage."""
        self.was_asked = False
        self._poll, self._upstream, self._url, self._on_asked = poll, upstream, url, on_asked
        self._woken = asyncio.Event()

    def forget(self) -> None:
        self.status = None
        self._poll.distrust()
        self._woken.set()

    async def run(self) -> None:
        while True:
            self._woken.clear()
            with suppress(UpstreamError):
                self.status = self.last_known = await plugin_status(self._poll, self._upstream(), self._url)
            self.was_asked = True
            self._on_asked()
            is_absent = self.status and not self.status.ranks
            await wait_at_most(POLL_ABSENT_SECONDS if is_absent else POLL_SECONDS, self._woken)
