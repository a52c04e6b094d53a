"""The tenant of the call that is being handled."""

import time
from contextvars import ContextVar

from kvfence.tenancy.assertions import Signer
from kvfence.tenancy.identity import Identity

# A threaded service has no store, so its salts turn over with the TTL alone.
_GENERATION = b"grpc"


class CurrentTenant:
    def __init__(self, identity: Identity, request_id: str, signer: Signer) -> None:
        self.id = identity.tenant.id
        self.user = identity.token.subject if identity.token else None
        self.request_id = request_id
        """The first hop's."""
        self.cache_policy = identity.tenant.cache_policy
        self.sanitize_policy = identity.tenant.sanitize_policy
        self._identity = identity
        self._signer = signer

    @property
    def cache_salt(self) -> str:
        return salt_of(self._identity)

    def cache_key(self, model: str, prompt: str | bytes) -> str:
        """For a cache of the service's own. It is the same for nobody outside this tenant's scope."""
        material = prompt if isinstance(prompt, bytes) else prompt.encode()
        return self._identity.scope().entry_id(b"service key", model.encode(), material)

    def metadata_for(self, audience: str) -> tuple[tuple[str, str], ...]:
        """Passes the identity on, as gRPC metadata or HTTP headers. Only the first hop signs."""
        token = self._identity.token
        assertion = (token and token.assertion) or self._signer.sign(self._identity, audience, self.request_id)
        return ("authorization", f"Bearer {assertion}"), ("x-request-id", self.request_id)


def salt_of(identity: Identity, client_salt: str = "") -> str:
    return identity.scope(None, (client_salt,)).engine_salt(_GENERATION, time.time())


CURRENT: ContextVar[CurrentTenant] = ContextVar("kvfence_tenant")


def current_tenant() -> CurrentTenant:
    try:
        return CURRENT.get()
    except LookupError:
        raise RuntimeError("current_tenant() was called outside a call that a tenant interceptor admitted.") from None
