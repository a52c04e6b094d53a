"""Which upstream serves a model."""

import asyncio
import os
import re
import socket
from collections.abc import Iterable
from dataclasses import dataclass, field
from urllib.parse import quote, urlsplit

from kvfence.apis.engines import AUTO, ENGINES, Engine, is_openai_host
from kvfence.auth.tenant import Tenant
from kvfence.errors import ConfigError, RequestError
from kvfence.policy.models import CanaryPolicy, Policy, UpstreamPolicy
from kvfence.policy.values import matches_any
from kvfence.sanitize.vocabulary import Vocabulary
from kvfence.upstream.commands import Commands
from kvfence.upstream.tls import Tls, load_tls
from kvfence.upstream.vocabularies import Vocabularies

_NO_SUCH_NAME = (socket.EAI_NONAME, socket.EAI_NODATA)
_ADDRESS = re.compile(r"[0-9.]+|.*:.*")


@dataclass(frozen=True, slots=True)
class Upstream:
    name: str
    policy: UpstreamPolicy
    vocabulary: Vocabulary
    tls: Tls | None
    api_key: str | None = field(default=None, repr=False)
    found_engine: str = "generic"
    """The engine that discovery has detected."""
    shares_address: bool = False
    """Whether it is dedicated to a tenant, and yet another tenant's requests can reach its address."""
    commands: Commands = field(default_factory=Commands)
    proxy: str | None = field(default=None, repr=False)
    """Its URL, with any credentials."""

    @property
    def is_dedicated(self) -> bool:
        return self.policy.dedicated_to is not None and not self.shares_address

    @property
    def identity(self) -> tuple[bytes, ...]:
        """The upstream's part of a cache key."""
        return self.name.encode(), self.policy.revision.encode()

    @property
    def engine_name(self) -> str:
        if self.policy.engine != AUTO:
            return self.policy.engine
        return "openai" if is_openai_host(urlsplit(self.policy.url[0]).hostname or "") else self.found_engine

    @property
    def engine(self) -> Engine:
        return ENGINES[self.engine_name]

    @property
    def canary(self) -> CanaryPolicy | None:
        """The canary is off by default where it would cost money, or where the upstream serves only one tenant."""
        if "canary" not in self.policy.model_fields_set and (self.engine.paid or self.is_dedicated):
            return None
        return self.policy.canary

    def serves(self, engine_model: str) -> bool:
        return bool(self.match_rank(engine_model)) or engine_model in self.policy.aliases.values()

    def match_rank(self, model: str) -> int:
        """Returns 3 for an exact name or alias, 2 for a pattern, 1 for `*`, and 0 if the model is not served here."""
        patterns = self.policy.models
        if model in patterns or model in self.policy.aliases:
            return 3
        if patterns != ("*",) and matches_any(model, [pattern for pattern in patterns if pattern != "*"]):
            return 2
        return int("*" in patterns)


async def engine_urls(upstream: Upstream, known: dict[str, list[str]] | None = None) -> list[str]:
    """Returns the URL of each replica, or of each pod. While DNS fails, a name has what `known` last had."""
    policy, known = upstream.policy, {} if known is None else known
    if not (policy.pods or policy.expand_addresses):
        return list(policy.url)
    for url in policy.engines:
        try:
            known[url] = await _addresses_of(url, one_family=bool(policy.pods))
        except OSError as error:
            if policy.pods and error.errno in _NO_SUCH_NAME:
                known[url] = []
    return list(dict.fromkeys(found for urls in known.values() for found in urls))


async def _addresses_of(text: str, one_family: bool) -> list[str]:
    """With `one_family`, a pod that has both an IPv4 and an IPv6 address counts once."""
    url = urlsplit(text)
    if url.scheme == "https" or _ADDRESS.fullmatch(url.hostname or ""):
        return [text]
    found = await asyncio.get_running_loop().getaddrinfo(url.hostname, url.port or 80, type=socket.SOCK_STREAM)
    old = [f"{address!s}:{port!s}" for family, *_, (address, port, *_) in found if family == socket.AF_INET]
    new = [f"[{address!s}]:{port!s}" for family, *_, (address, port, *_) in found if family == socket.AF_INET6]
    return [f"http://{host}{url.path}" for host in (old if old and one_family else old + new)]


def require_upstreams(policy: Policy) -> None:
    if not policy.upstreams:
        raise ConfigError("The policy has no upstreams. Add 'upstreams: {main: {url: http://HOST:8000}}'.")


class Router:
    def __init__(self, policy: Policy, vocabularies: Vocabularies, commands: Commands) -> None:
        require_upstreams(policy)
        self.commands = commands
        self.upstreams = [
            Upstream(
                name,
                spec,
                vocabularies.of(name, spec.tokenizer),
                load_tls(name, spec.tls),
                _api_key(name, spec),
                commands=commands,
                proxy=_proxy(name, spec),
            )
            for name, spec in policy.upstreams.items()
        ]
        self._dedicated: dict[str | None, list[Upstream]] = {}
        for upstream in self.upstreams:
            self._dedicated.setdefault(upstream.policy.dedicated_to, []).append(upstream)

    def open_to(self, tenant: Tenant) -> list[Upstream]:
        return [*self._dedicated_to(tenant), *self._dedicated.get(None, ())]

    def find(self, tenant: Tenant, model: str) -> Upstream | None:
        """An upstream that is dedicated to the tenant beats any shared upstream."""
        own, shared = self._dedicated_to(tenant), self._dedicated.get(None, ())
        return _best_match(own, model) or _best_match(shared, model)

    def _dedicated_to(self, tenant: Tenant) -> list[Upstream]:
        """`dedicated_to` means the files' tenant, and never one of the database that has its name."""
        return [] if tenant.registration else self._dedicated.get(tenant.id, [])

    def route(self, tenant: Tenant, model: str) -> Upstream:
        tenant.require_model(model)
        upstream = self.find(tenant, model)
        if upstream is None:
            raise model_not_found()
        return upstream


def _best_match(upstreams: Iterable[Upstream], model: str) -> Upstream | None:
    best, best_rank = None, 0
    for upstream in upstreams:
        if (rank := upstream.match_rank(model)) > best_rank:
            best, best_rank = upstream, rank
    return best


def model_not_found() -> RequestError:
    return RequestError(404, "model_not_found", "No upstream serves that model. GET /v1/models lists them.", "model")


def _proxy(name: str, spec: UpstreamPolicy) -> str | None:
    if not (spec.proxy and spec.proxy_auth_env):
        return spec.proxy
    user, colon, password = os.environ.get(spec.proxy_auth_env, "").strip().partition(":")
    if not colon:
        raise ConfigError(f"upstreams.{name}.proxy_auth_env names a variable that holds no USER:PASSWORD. Set it.")
    return spec.proxy.replace("://", f"://{quote(user, safe='')}:{quote(password, safe='')}@", 1)


def _api_key(name: str, spec: UpstreamPolicy) -> str | None:
    if spec.api_key_env is None:
        return None
    key = os.environ.get(spec.api_key_env, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise ConfigError(f"upstreams.{name}.api_key_env names a variable that holds no key. Set that variable.")
    return key
