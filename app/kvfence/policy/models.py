"""The policy as frozen objects. The loader reads its sections and fields from here, and names none itself."""

import hashlib
import json
import re
from collections.abc import Iterator
from fnmatch import translate
from functools import cached_property
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PrivateAttr,
    field_validator,
    model_validator,
)

from kvfence.apis.engines import AUTO
from kvfence.policy import DEFAULT_ENTAILMENT_MODEL, DEFAULT_MODEL
from kvfence.policy.money import Budget, PerMillion, TokenPrice, millionths
from kvfence.policy.values import (
    AnyCase,
    BaseUrl,
    Digest,
    EngineName,
    Expiry,
    ExtraField,
    HostPattern,
    Many,
    ModelName,
    ModelPattern,
    Name,
    OperatorName,
    ProxyUrl,
    RuleId,
    Seconds,
    Size,
    Switch,
    TenantName,
    VariableName,
    WebUrl,
    Whole,
    expiry_text,
    matches_any,
)
from kvfence.sanitize.sanitizer import Mode, UserMode

Section = TypeVar("Section", bound="Frozen")

Algorithm = Literal["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"]
OperatorRole = Literal["viewer", "manager", "admin"]
ROLES: tuple[OperatorRole, ...] = ("viewer", "manager", "admin")
"""Each may do all that those before it may."""

KeyRole = Literal["owner", "member"]
Limit = Annotated[Whole, Field(ge=1, le=10**12)]
_TEN_YEARS = 3650 * 86_400
MAX_PUBLIC_PREFIXES = 64
SECTIONS = ("cache_policy", "sanitize_policy", "limit_policy")


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _may_be_left_empty(cls, value: object) -> object:
        return {} if value is None else value


class Timeouts(Frozen):
    connect_seconds: Seconds = 5
    first_byte_seconds: Seconds = 600
    idle_seconds: Seconds = 600


class CanaryPolicy(Frozen):
    interval_seconds: Seconds = 300
    require_verified: bool = False


class TlsPolicy(Frozen):
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None


class UpstreamPolicy(Frozen):
    url: Many[BaseUrl]
    """The base URL of each replica, without `/v1` or a trailing slash."""
    pods: Many[BaseUrl] = ()
    """With these, `url` is a router. Each address of a plain `http` name is one engine behind it."""
    router: Annotated[Literal["llm-d", "vllm-router", "smg", "aibrix"], AnyCase] | None = None
    proxy: ProxyUrl | None = None
    proxy_auth_env: VariableName | None = None
    engine: EngineName = AUTO
    api_key_env: VariableName | None = None
    models: Many[ModelPattern] = ("*",)
    aliases: Annotated[dict[ModelName, ModelName], BeforeValidator(lambda value: value or {})] = {}
    """Maps each model name that tenants send to the engine's name for the model."""
    revision: Annotated[str, BeforeValidator(lambda value: value or "")] = ""
    tokenizer: str | None = None
    dedicated_to: TenantName | None = None
    max_concurrency: Limit = 256
    expand_addresses: bool = False
    tls: TlsPolicy | None = None
    assert_tenant: bool = False
    timeouts: Timeouts = Timeouts()
    canary: Annotated[CanaryPolicy | None, Switch] = CanaryPolicy()

    @property
    def engines(self) -> tuple[str, ...]:
        """Whom to ask what the engine is. A router may hide that, or answer for itself."""
        return self.pods or self.url

    @field_validator("url")
    @classmethod
    def _has_a_replica(cls, urls: tuple[str, ...]) -> tuple[str, ...]:
        if not urls:
            raise ValueError("is empty; give a URL such as http://127.0.0.1:8000")
        return urls

    @model_validator(mode="after")
    def _expands_only_plain_http(self) -> Self:
        if self.expand_addresses and any(url.startswith("https:") for url in self.url):
            raise ValueError("cannot expand an https URL, whose certificate names no address; list the replicas")
        if self.proxy and (self.expand_addresses or self.pods):
            raise ValueError(
                "cannot have a proxy beside pods or expand_addresses, which are reached by their addresses"
            )
        if self.proxy_auth_env and not self.proxy:
            raise ValueError("has a proxy_auth_env and no proxy")
        return self


class Limits(Frozen):
    requests_per_minute: Limit | None = None
    tokens_per_minute: Limit | None = None
    tokens_per_month: Annotated[Whole, Field(ge=1, le=10**14)] | None = None
    cost_per_month: Budget | None = None
    max_concurrency: Limit | None = None


class KeyLabel(Frozen):
    name: Name | None = None
    expires: Expiry | None = None
    """The first moment, with a time zone, at which the key no longer works."""


class KeySettings(KeyLabel):
    """All that can be said of a tenant's key. Its models and limits apply beside the tenant's, so they only narrow."""

    models: Many[ModelPattern] | None = None
    limit_policy: Limits = Limits()
    user: Name | None = None
    role: Annotated[KeyRole, AnyCase] | None = None

    @property
    def role_in_force(self) -> str:
        return self.role or ("member" if self.user else "owner")

    def described(self) -> dict[str, Any]:
        """Returns the key as the admin API and the commands show it."""
        return {
            "name": self.name,
            "expires": self.expires and expiry_text(self.expires),
            "models": None if self.models is None else list(self.models),
            "limit_policy": self.limit_policy.model_dump(mode="json", exclude_none=True),
            "user": self.user,
            "role": self.role_in_force,
        }


class KeyDigest(KeyLabel):
    digest: Digest
    """`sha256:` and 64 lower-case hex digits."""

    @model_validator(mode="before")
    @classmethod
    def _may_be_a_bare_digest(cls, value: object) -> object:
        return {"digest": value} if isinstance(value, str) else value

    @property
    def id(self) -> str:
        return self.digest.removeprefix("sha256:")[:12]


class ApiKey(KeySettings, KeyDigest):
    pass


class TenantPolicy(Frozen):
    keys: Many[ApiKey] = ()
    plan: Name | None = None
    models: Many[ModelPattern] = ("*",)
    disabled: bool = False


class SemanticPolicy(Frozen):
    threshold: Annotated[float, Field(gt=0, le=1)] | None = None


class EmbedderPolicy(Frozen):
    model: str = DEFAULT_MODEL
    upstream: Name | None = None
    entailment_model: str | None = DEFAULT_ENTAILMENT_MODEL
    weights: str | None = None


class CachePolicy(Frozen):
    max_entries: Annotated[Whole, Field(ge=0, le=10**9)] = 10_000
    max_bytes: Size = ByteSize(256 * 2**20)
    ttl_seconds: Annotated[Whole, Field(ge=1, le=_TEN_YEARS)] = 3600
    eviction: Annotated[Literal["lru", "lfu", "fifo"], AnyCase] = "lru"
    # By default an answer is reused only where the engine would have repeated it.
    mode: Annotated[Literal["unsampled", "deterministic", "all"], AnyCase] = "deterministic"
    scope: Annotated[Literal["auto", "tenant", "user"], AnyCase] = "auto"
    prefix_cache: bool = True
    engine_tokens: Annotated[Whole, Field(ge=1, le=10**9)] | None = None
    semantic: Annotated[SemanticPolicy | None, Switch] = None


class SanitizePolicy(Frozen):
    max_prompt_chars: Annotated[Whole, Field(ge=1, le=10**9)] = 2_000_000
    max_prompt_tokens: Annotated[Whole, Field(ge=1, le=10**9)] | None = None
    on_injection: Annotated[UserMode, AnyCase] = "auto"
    # An agent works on what it reads, so a tool's result is not edited by default.
    on_tool_injection: Annotated[Mode, AnyCase] = "log"
    disabled_rules: Many[RuleId] = ()
    system_prompt: str | None = None
    unknown_fields: Annotated[Literal["drop", "reject"], AnyCase] = "drop"
    extra_fields: Many[ExtraField] = ()
    media_hosts: Many[HostPattern] = ()


class LimitPolicy(Limits):
    weight: Annotated[float, Field(ge=0.001, le=1000)] = 1


class Price(Frozen):
    """For a million tokens. What is left out costs as much as the prompt, so that nothing is free by oversight."""

    prompt: PerMillion
    cached: PerMillion | None = None
    completion: PerMillion | None = None

    @cached_property
    def per_token(self) -> TokenPrice:
        prices = self.prompt, self.cached, self.completion
        return TokenPrice(*(millionths(self.prompt if price is None else price) for price in prices))


class Plan(Frozen):
    models: Many[ModelPattern] = ("*",)
    cache_policy: CachePolicy = CachePolicy()
    sanitize_policy: SanitizePolicy = SanitizePolicy()
    limit_policy: LimitPolicy = LimitPolicy()


class TenantSettings(Plan):
    """All that the files could say of one tenant, but for its keys. The database holds one for each of its tenants."""

    plan: Name | None = None
    disabled: bool = False


class Issuer(Frozen):
    issuer: str
    audience: Annotated[Many[str], Field(min_length=1)]
    jwks_url: WebUrl | None = None
    jwks_file: str | None = None
    tenant_claim: str = "tenant"
    algorithms: Many[Algorithm] = ("RS256", "PS256", "ES256", "EdDSA")

    @model_validator(mode="after")
    def _has_one_source_of_keys(self) -> Self:
        if (self.jwks_url is None) == (self.jwks_file is None):
            raise ValueError("needs either jwks_url or jwks_file, and not both")
        return self


class CustomSignature(Frozen):
    id: RuleId
    pattern: str
    description: str = "One of the policy's signatures"


class AlertPolicy(Frozen):
    webhook_url: WebUrl | None = None


class PublicPrefix(Frozen):
    route: Literal["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"] = "/v1/chat/completions"
    request: Annotated[str, Field(min_length=1)] | None = None
    models: Many[ModelPattern] = ()
    sanitize_policy: Name | None = None
    plan: Name | None = None
    _body: dict[str, Any] = PrivateAttr(default_factory=dict)

    @model_validator(mode="after")
    def _has_one_meaning(self) -> Self:
        if self.sanitize_policy and self.plan:
            raise ValueError("takes its rules from either sanitize_policy or plan, and not both")
        if self.request is None and not (self.models and (self.sanitize_policy or self.plan)):
            raise ValueError(
                "needs `request`; or, for a pinned system prompt, `models` and `sanitize_policy` or `plan`"
            )
        return self

    @property
    def body(self) -> dict[str, Any]:
        """The request, which asks for one token. The loader reads it."""
        return self._body

    def load(self, body: dict[str, Any]) -> None:
        self._body = body


class OperatorPolicy(Frozen):
    role: Annotated[OperatorRole, AnyCase]
    keys: Many[KeyDigest] = ()
    groups: Many[Name] = ()
    tenants: Many[TenantName] = ()
    """Left out, the role holds for the whole gateway."""

    @field_validator("tenants")
    @classmethod
    def _names_a_tenant(cls, patterns: tuple[str, ...]) -> tuple[str, ...]:
        if not patterns:
            raise ValueError("is empty; name some tenants, or remove it to give the role over the whole gateway")
        return patterns

    @model_validator(mode="after")
    def _confines_no_admin(self) -> Self:
        if self.tenants and self.role == "admin":
            raise ValueError("is an admin, whom `tenants` cannot confine; make it a manager, or remove `tenants`")
        return self

    @cached_property
    def _covered(self) -> re.Pattern[str]:
        """Only `*` is a wildcard, so that the name `team[12]` does not also stand for `team1`."""
        patterns = (re.sub(r"[\[?]", r"[\g<0>]", pattern) for pattern in self.tenants)
        return re.compile("|".join(map(translate, patterns)))

    def described(self) -> dict[str, Any]:
        key_ids = [key.id for key in self.keys]
        return {"role": self.role, "tenants": self.tenants or None, "groups": self.groups, "key_ids": key_ids}

    def covers(self, tenant: str) -> bool:
        return not self.tenants or bool(self._covered.match(tenant))


class Policy(Frozen):
    """A section whose name ends in `_policy` is keyed by tenant, or by `default`."""

    version: Annotated[Literal[1], BeforeValidator(lambda value: 1 if value in ("1", "1.0") else value)] = 1
    upstreams: dict[Name, UpstreamPolicy] = {}
    plans: dict[Name, Plan] = {}
    tenants: dict[TenantName, TenantPolicy] = {}
    jwt: Many[Issuer] = ()
    cache_policy: dict[str, CachePolicy] = {}
    sanitize_policy: dict[str, SanitizePolicy] = {}
    limit_policy: dict[str, LimitPolicy] = {}
    prices: dict[ModelPattern, Price] = {}
    signatures: Many[CustomSignature] = ()
    embedder: EmbedderPolicy = EmbedderPolicy()
    alerts: AlertPolicy = AlertPolicy()
    public_prefixes: dict[Name, PublicPrefix] = {}
    operators: dict[OperatorName, OperatorPolicy] = {}
    _had_confined_operator: bool = PrivateAttr(default=False)

    @property
    def confines_operators(self) -> bool:
        """It stays true of what a rejected edit leaves of the policy, even if that took the last one's access."""
        return self._had_confined_operator or any(entry.tenants for entry in self.operators.values())

    @field_validator("public_prefixes")
    @classmethod
    def _has_few_prefixes(cls, entries: dict[str, PublicPrefix]) -> dict[str, PublicPrefix]:
        if len(entries) > MAX_PUBLIC_PREFIXES:
            raise ValueError(f"has {len(entries)} entries; keep at most {MAX_PUBLIC_PREFIXES}")
        return entries

    @cached_property
    def fingerprint(self) -> str:
        """Names this policy in the audit record. Comments, layout and the split into files do not count."""
        # A field set to its built-in value still overrides `default`, and the upstreams' order decides the routing.
        content = [self.model_dump(mode="json", exclude_unset=True), list(self.upstreams)]
        # The order of a request's keys can change its prompt.
        content += [json.dumps(entry.body) for _, entry in sorted(self.public_prefixes.items())]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]

    def placed_keys(self) -> Iterator[tuple[tuple[str, str, str, int], KeyDigest]]:
        """Yields every tenant's and operator's key, with its path in the files."""
        for section in ("tenants", "operators"):
            for name, entry in getattr(self, section).items():
                for index, key in enumerate(entry.keys):
                    yield (section, name, "keys", index), key

    def cache_policy_of(self, tenant: str) -> CachePolicy:
        return self._layered(CachePolicy, "cache_policy", tenant)

    def limit_policy_of(self, tenant: str) -> LimitPolicy:
        return self._layered(LimitPolicy, "limit_policy", tenant)

    def sanitize_policy_of(self, tenant: str) -> SanitizePolicy:
        return self._layered(SanitizePolicy, "sanitize_policy", tenant)

    def models_of(self, tenant: str) -> tuple[str, ...]:
        account = self.tenants[tenant]
        plan = self.plans.get(account.plan or "")
        return account.models if "models" in account.model_fields_set or plan is None else plan.models

    def price_of(self, *names: str) -> TokenPrice | None:
        """Takes a model's names, with any alias first. An exact entry beats a pattern, and a longer one a shorter."""
        entry = next((name for name in names if name in self.prices), None)
        if entry is None:
            patterns = [pattern for pattern in self.prices if any(matches_any(name, (pattern,)) for name in names)]
            entry = max(patterns, key=lambda pattern: (len(pattern), pattern), default=None)
        return None if entry is None else self.prices[entry].per_token

    def rules_for(self, prefix: PublicPrefix) -> SanitizePolicy:
        """A pinned system prompt becomes public only where the entry names its rules."""
        if prefix.plan:
            return self.with_only("", TenantSettings(plan=prefix.plan)).sanitize_policy_of("")
        rules = self.sanitize_policy_of(prefix.sanitize_policy or "default")
        return rules if prefix.sanitize_policy else rules.model_copy(update={"system_prompt": None})

    def layers_of(self, section: str, tenant: str) -> dict[str, Any]:
        """Returns those of `default`, the plan and the tenant's own entry that exist. A later one overrides."""
        entries, account = getattr(self, section), self.tenants.get(tenant)
        plan = self.plans.get(account.plan) if account and account.plan else None
        layers = {
            "default": entries.get("default"),
            "plan": plan and getattr(plan, section),
            "tenant": entries.get(tenant),
        }
        return {origin: layer for origin, layer in layers.items() if layer is not None}

    def with_only(self, tenant: str, settings: TenantSettings) -> Self:
        """Returns the policy as it would be if this were the one tenant in its files."""
        own = {name: getattr(settings, name) for name in settings.model_fields_set & TenantPolicy.model_fields.keys()}
        changes: dict[str, Any] = {"tenants": {tenant: TenantPolicy(**own)}}
        for section in SECTIONS:
            changes[section] = {"default": getattr(self, section).get("default"), tenant: getattr(settings, section)}
        return self.model_copy(update=changes)

    @property
    def uses_semantic_cache(self) -> bool:
        sections = (*self.cache_policy.values(), *(plan.cache_policy for plan in self.plans.values()))
        return any(section.semantic for section in sections)

    def _layered(self, kind: type[Section], section: str, tenant: str) -> Section:
        layers = self.layers_of(section, tenant)
        base: Section = layers.pop("default", None) or kind()
        changes = {name: getattr(layer, name) for layer in layers.values() for name in layer.model_fields_set}
        return base.model_copy(update=changes) if changes else base
