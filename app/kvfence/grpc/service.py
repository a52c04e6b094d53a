"""What the threaded and asyncio interceptors share: the policy, the audit log, and the methods' descriptions."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import grpc

from kvfence.auth.assertions import GATEWAY_ISSUER, Signer
from kvfence.auth.directory import DirectoryBuilder, TenantDirectory
from kvfence.auth.keys import Keyring
from kvfence.auth.roster import Roster
from kvfence.grpc.limiter import Limiter
from kvfence.grpc.methods import Method, reply_class_of
from kvfence.policy.live import LivePolicy, Rejection
from kvfence.policy.models import Policy
from kvfence.policy.sanitizers import SanitizerFactory
from kvfence.policy.values import matches_any
from kvfence.sanitize.vocabulary import Vocabulary
from kvfence.settings import Settings, load_settings
from kvfence.telemetry.chain import KEY_LABEL
from kvfence.telemetry.logs import Log, open_log
from kvfence.telemetry.reporter import Reporter

if TYPE_CHECKING:
    from kvfence.registry.follower import RosterFollower
    from kvfence.registry.ledger import Ledger

_HEALTH = "/grpc.health.v1.Health/*"
_SHAPES = {
    (False, False): "unary_unary",
    (False, True): "unary_stream",
    (True, False): "stream_unary",
    (True, True): "stream_stream",
}


@dataclass(frozen=True, slots=True)
class ServiceSnapshot:
    policy: Policy
    directory: TenantDirectory
    sanitizers: SanitizerFactory

    def with_tenants_of(self, policy: Policy) -> "ServiceSnapshot":
        return replace(self, policy=policy, directory=self.directory.with_tenants_of(policy))


class Service:
    def __init__(self, settings: Settings, methods: Mapping[str, Method], exempt: Sequence[str], issuer: str) -> None:
        self.settings = settings
        self.methods = dict(methods)
        self.reply_classes = {name: reply_class_of(name, method) for name, method in methods.items()}
        self.vocabulary = Vocabulary()
        self._exempt = (_HEALTH, *([exempt] if isinstance(exempt, str) else exempt))
        keyring, roster, log = Keyring.of(settings), Roster(), open_log()
        self.signer, directory_of = Signer(keyring, issuer), DirectoryBuilder(keyring, roster)
        self.snapshot = LivePolicy(
            settings.policy,
            lambda policy: ServiceSnapshot(policy, directory_of(policy), SanitizerFactory(policy)),
            log,
            narrow=ServiceSnapshot.with_tenants_of,
        )
        self._follower: RosterFollower | None = None
        self.ledger: Ledger | None = None
        if settings.database_url:
            self._follower, self.ledger = _open_database(settings.database_url, roster, keyring, log)
        self.limiter = Limiter(settings, log)
        seeds = keyring.derive_each(KEY_LABEL)
        self.reporter = Reporter(
            log, settings.audit_log, lambda: self.snapshot.current.policy.alerts.webhook_url, seeds
        )
        self.snapshot.on_replaced = self.reporter.access_changed
        self.on_reload: Callable[[ServiceSnapshot], object] | None = None
        self.snapshot.start(self._reloaded, self._rejected)

    def is_exempt(self, method: str) -> bool:
        return matches_any(method, self._exempt)

    def close(self) -> None:
        self.snapshot.stop()
        if self.ledger:
            self.reporter.usage_unsaved(self.ledger.close())
        if self._follower:
            self._follower.stop()
        self.limiter.close()
        self.reporter.close()

    def _reloaded(self, snapshot: ServiceSnapshot) -> None:
        self.reporter.policy_reload(snapshot.policy.fingerprint)
        if self.on_reload:
            self.on_reload(snapshot)

    def _rejected(self, rejection: Rejection) -> None:
        self.reporter.policy_rejected(self.snapshot.current.policy.fingerprint, rejection)


def _open_database(url: str, roster: Roster, keyring: Keyring, log: Log) -> tuple["RosterFollower", "Ledger"]:
    from kvfence.registry.database import Database
    from kvfence.registry.follower import RosterFollower
    from kvfence.registry.ledger import Ledger

    follower = RosterFollower(database := Database(url), roster, keyring, log, time.time)
    follower.start()
    return follower, Ledger(database, keyring, log)


class Interceptor:
    def __init__(self, service: Service) -> None:
        self._service = service

    @classmethod
    def from_env(
        cls, *, methods: Mapping[str, Method] | None = None, exempt: Sequence[str] = (), issuer: str = GATEWAY_ISSUER
    ) -> Self:
        """`methods` and `exempt` go by full name, `/package.Service/Method`; in `exempt`, `*` is a wildcard."""
        return cls(Service(load_settings(), methods or {}, exempt, issuer))

    def jwks(self) -> dict[str, Any]:
        """The public key with which this service signs identities for the next hop."""
        return self._service.signer.jwks()


def behaviour_of(handler: Any) -> Any:
    return getattr(handler, _SHAPES[handler.request_streaming, handler.response_streaming])


def with_behaviour(handler: Any, behaviour: Any) -> Any:
    make = getattr(grpc, _SHAPES[handler.request_streaming, handler.response_streaming] + "_rpc_method_handler")
    return make(behaviour, handler.request_deserializer, handler.response_serializer)
