"""The policy as frozen objects."""

from datetime import datetime
from functools import cached_property
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, ByteSize, ConfigDict, Field

Section = TypeVar("Section", bound="Frozen")


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Timeouts(Frozen):
    connect_seconds: Annotated[float, Field(gt=0)] = 5
    first_byte_seconds: Annotated[float, Field(gt=0)] = 600
    idle_seconds: Annotated[float, Field(gt=0)] = 120


class UpstreamPolicy(Frozen):
    url: tuple[str, ...]
    """The base URL of each replica, without `/v1` or a trailing slash."""
    engine: Literal["vllm"] = "vllm"
    api_key_env: str | None = None
    models: tuple[str, ...] = ("*",)
    revision: str = ""
    timeouts: Timeouts = Timeouts()


class ApiKey(Frozen):
    digest: str
    """`sha256:` and 64 lower-case hex digits."""
    name: str | None = None
    expires: datetime | None = None
    """The first moment, with a time zone, at which the key no longer works."""

    @property
    def id(self) -> str:
        return self.digest.removeprefix("sha256:")[:12]


class TenantPolicy(Frozen):
    keys: tuple[ApiKey, ...] = ()
    models: tuple[str, ...] = ("*",)
    disabled: bool = False


class CachePolicy(Frozen):
    max_entries: Annotated[int, Field(ge=0)] = 10_000
    max_bytes: ByteSize = ByteSize(256 * 2**20)
    ttl_seconds: Annotated[int, Field(ge=1)] = 3600
    eviction: Literal["lru", "lfu", "fifo"] = "lru"
    mode: Literal["unsampled", "deterministic", "all"] = "unsampled"
    scope: Literal["tenant", "user"] = "tenant"
    prefix_cache: bool = True


class SanitizePolicy(Frozen):
    max_prompt_chars: Annotated[int, Field(ge=1)] = 2_000_000
    unknown_fields: Literal["drop", "reject"] = "drop"
    extra_fields: tuple[str, ...] = ()
    media_hosts: tuple[str, ...] = ()


class Policy(Frozen):
    version: Literal[1] = 1
    upstreams: dict[str, UpstreamPolicy] = {}
    tenants: dict[str, TenantPolicy] = {}
    cache_policy: dict[str, CachePolicy] = {}
    sanitize_policy: dict[str, SanitizePolicy] = {}

    @cached_property
    def fingerprint(self) -> str:
        """Names this policy in the audit record."""
        raise NotImplementedError

    def cache_policy_of(self, tenant: str) -> CachePolicy:
        return _layered(CachePolicy, self.cache_policy, tenant)

    def sanitize_policy_of(self, tenant: str) -> SanitizePolicy:
        return _layered(SanitizePolicy, self.sanitize_policy, tenant)


def _layered(kind: type[Section], section: dict[str, Section], tenant: str) -> Section:
    """The tenant's entry over `default`, field by field."""
    base = section.get("default") or kind()
    own = section.get(tenant)
    return base.model_copy(update={name: getattr(own, name) for name in own.model_fields_set}) if own else base
