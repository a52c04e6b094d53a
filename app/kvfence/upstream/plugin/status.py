"""What the plugin says of one replica, and what follows from that."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from kvfence.auth.tenant import Tenant
from kvfence.upstream.routing import Router, Upstream

UNSALTED_SECONDS = 300
"""For so long after a request with no salt, that is a problem."""
MEDIA, GRAMMARS, UNSALTED = "media", "grammars", "unsalted requests"
"""Parts that the plugin may list as unfenced."""
SALT_IGNORING_CONNECTORS = frozenset(
    {"LMCacheConnectorV1", "LMCacheConnectorV1Dynamic", "HF3FSKVConnector"}
    | {"ExampleConnector", "SharedStorageConnector"}
)
NOT_INSTALLED = "it is not installed, or is behind a router"
PODS_FIX = "List each replica's URL, or name the router's `pods`."
UPGRADE_FIX = "Upgrade the plugin."
_PUBLIC_FIX = "Install plugins/vllm beside vLLM, and list each replica's URL or set `pods`; or narrow its `models`."
_INSTALL_FIX = "Install plugins/vllm beside vLLM, restart it, and list each replica's URL; or remove engine_tokens."
_FIT_FIX = "Lower engine_tokens or vLLM's --max-model-len, or give its KV cache more memory."
_CONNECTOR_FIX = "Use LMCacheMPConnector or vLLM's native offload, or run without a connector."
_UNSALTED_FIX = (
    "A router drops cache_salt, or a client reaches the engine directly. Mend the one, or shut out the other."
)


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
    remedy: str = UPGRADE_FIX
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


def partitioned_on(upstream: Upstream, models: list[str], router: Router, tenants: Iterable[Tenant]) -> list[Tenant]:
    """Returns the tenants with `engine_tokens` that can reach this upstream. A provider's API has no pool to divide."""
    if upstream.engine.paid:
        return []
    names = [*upstream.policy.aliases, *models]

    def is_routed_here(tenant: Tenant, name: str) -> bool:
        return tenant.may_use(name) and (found := router.find(tenant, name)) is not None and found.name == upstream.name

    asking = (tenant for tenant in tenants if tenant.cache_policy.engine_tokens and tenant.cache_policy.prefix_cache)
    return [tenant for tenant in asking if not tenant.disabled and any(is_routed_here(tenant, name) for name in names)]
