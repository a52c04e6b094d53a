"""The set of callers that may share cached data."""

import secrets

from kvfence.auth.keys import framed, mac
from kvfence.auth.salts import labelled_salt
from kvfence.auth.tenant import Tenant


class Scope:
    """A tenant, narrowed by an end user and by the client's own salts.

    Every entry id, sealing key and engine salt comes from here, and a store can be reached only with one of these.
    What the client supplies is mixed in beneath the tenant's keys, so it can narrow the scope and never widen it.
    """

    __slots__ = ("_keys", "_partition", "_scope_id", "is_unshared", "limits", "namespace", "offloader", "policy")

    def __init__(
        self, tenant: Tenant, user: str | None = None, client_salts: tuple[str, ...] = (), user_issuer: str = ""
    ) -> None:
        self._keys, self._partition = tenant.keys, tenant.partition
        self.namespace = tenant.keys.namespace
        self.policy = tenant.cache_policy
        self.limits = tenant.limit_policy
        self.offloader = tenant.offloader
        by_user = self.policy.scope == "user"
        # Under per-user scope, a request that names no user shares with nobody.
        self.is_unshared = by_user and not user
        owner = secrets.token_bytes(16) if self.is_unshared else (user or "").encode() if by_user else b""
        self._scope_id = framed(owner, *[salt.encode() for salt in client_salts])
        if by_user and user_issuer:
            self._scope_id = framed(self._scope_id, user_issuer.encode(), b"token", b"")

    def entry_id(self, *material: bytes) -> str:
        return mac(self._keys.lookup, self._scope_id, *material)[:20].hex()

    def sealing_key(self, generation: bytes, entry_id: str) -> bytes:
        """Derives a key for this entry alone, so that a copy in another entry or scope cannot be decrypted."""
        return mac(self._keys.sealing, self._scope_id, generation, entry_id.encode())

    def generation_mac(self, stamp: bytes) -> bytes:
        """Returns the MAC that proves that a gateway made a generation. All of the tenant's scopes share it."""
        return mac(self._keys.generation, stamp)

    def engine_salt(self, generation: bytes, now: float) -> str:
        """Returns the cache salt. It changes on an erase and once per TTL, so older KV blocks become unreachable."""
        if not self.policy.prefix_cache:
            return labelled_salt(secrets.token_bytes(32), self._partition, 0, self.limits.weight)
        ttl = self.policy.ttl_seconds
        period = (int(now) + self._keys.phase) // ttl
        secret = mac(self._keys.salt, self._scope_id, generation, b"%d/%d" % (period, ttl))
        expires = (period + 1) * ttl - self._keys.phase
        return labelled_salt(secret, self._partition, expires, self.limits.weight, self.policy.engine_tokens or 0)
