"""Talks to kvfence's vLLM plugin on one replica."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from kvfence.apis.content import Json
from kvfence.auth.tenant import Tenant
from kvfence.errors import UpstreamError
from kvfence.upstream.client import ShapeChecked, UpstreamClient
from kvfence.upstream.own_calls import despite_shedding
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
_UPGRADE_FIX = "Upgrade the plugin."
_CONNECTOR_FIX = "Use LMCacheMPConnector or vLLM's native offload, or run without a connector."
_UNSALTED_FIX = (
    "A router drops cache_salt, or a client reaches the engine directly. Mend the one, or shut out the other."
)
_MAX_CHARS, _MAX_NAMES = 300, 16


class ProblemKind(StrEnum):
    INACTIVE = "inactive"
    UNFENCED = "unfenced"
    CONNECTOR = "connector"
    UNSALTED = "unsalted"


class PluginProblem(NamedTuple):
    kind: ProblemKind
    reason: str
    """A clause, with no capital and no full stop."""
    remedy: str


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

    @property
    def is_active(self) -> bool:
        return self.why_off is None

    @property
    def why_distrusted(self) -> str | None:
        """Why no canary's proof counts here. A connector may share only what has left the GPU, which none would see."""
        names = " and ".join(sorted(SALT_IGNORING_CONNECTORS.intersection(self.connectors)))
        return f"the KV connector {names} ignores the salt" if names else None

    @property
    def problems(self) -> list[PluginProblem]:
        """All that the operator should hear of. Every command, page, metric and alert takes it from here."""
        return list(self._problems())

    def fences(self, part: str) -> bool:
        return self.ranks > 0 and part not in self.unfenced

    def why_unmet(self, partitioned: Sequence[Tenant]) -> str | None:
        """Returns why these tenants do not get their `engine_tokens` here. A pooling model needs no partitions."""
        if not (partitioned and self.generates):
            return None
        if self.why_off:
            return f"the plugin is off: {self.why_off}"
        block = max(self.block_tokens, 1)
        blocks = sum(math.ceil((tenant.cache_policy.engine_tokens or 0) / block) for tenant in partitioned)
        if (needed := math.ceil(blocks * block * self.partition_cost) + self.max_request_tokens) > self.pool_tokens:
            return f"the partitions and one longest request need {needed:,} tokens, of a pool of {self.pool_tokens:,}"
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


async def plugin_status(client: UpstreamClient, upstream: Upstream, url: str) -> PluginStatus:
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
    )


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
        return {"confirmed": False, "reason": f"It reached one of about {pods} pods. List each replica's URL."}
    sums = {name: sum(int(rank[name]) for rank in ranks) for name in ("freed_tokens", "running_tokens")}
    return {"confirmed": True, "pods": pods or None, **sums, "zeroed": all(rank["zeroed"] for rank in ranks)}


async def _ask(client: UpstreamClient, upstream: Upstream, url: str, payload: bytes | None = None) -> list[Any] | None:
    """Returns each rank's answer, or None if no plugin of this protocol is there."""

    async def call() -> Json:
        async with client.open(upstream, url, payload) as reply:
            return await reply.json()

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
        self, client: UpstreamClient, upstream: Callable[[], Upstream], url: str, on_asked: Callable[[], None]
    ) -> None:
        self.status: PluginStatus | None = None
        """What the replica last said. It is None until it has answered, and again once it may have been replaced."""
        self.last_known = PluginStatus(_NOT_INSTALLED)
        """The same, but kept through an outage."""
        self.was_asked = False
        self._client, self._upstream, self._url, self._on_asked = client, upstream, url, on_asked
        self._woken = asyncio.Event()

    def forget(self) -> None:
        self.status = None
        self._woken.set()

    async def run(self) -> None:
        while True:
            self._woken.clear()
            with suppress(UpstreamError):
                self.status = self.last_known = await plugin_status(self._client, self._upstream(), self._url)
            self.was_asked = True
            self._on_asked()
            with suppress(TimeoutError):
                is_absent = self.status and not self.status.ranks
                await asyncio.wait_for(self._woken.wait(), POLL_ABSENT_SECONDS if is_absent else POLL_SECONDS)
