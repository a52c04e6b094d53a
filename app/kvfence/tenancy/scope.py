"""The circle within which anything cached is shared."""

import secrets

from kvfence.tenancy.keys import framed, mac
from kvfence.tenancy.tenant import Tenant


class Scope:
    """A tenant, narrowed by an end user and by the client's own salts.

    Every entry id, sealing key and engine salt comes from here, and a store can be reached only with one of these.
    What the client supplies is mixed in beneath the tenant's keys, so it can narrow the circle and never widen it.
    """

    __slots__ = ("_circle", "_keys", "limits", "namespace", "offloader", "policy", "solitary")

    def __init__(
        self, tenant: Tenant, user: str | None = None, client_salts: tuple[str, ...] = (), user_issuer: str = ""
    ) -> None:
        self._keys = tenant.keys
        self.namespace = tenant.keys.namespace
        self.policy = tenant.cache_policy
        self.limits = tenant.limit_policy
        self.offloader = tenant.offloader
        by_user = self.policy.scope == "user"
        # Fenced by user, but naming none: it shares with nobody.
        self.solitary = by_user and not user
        owner = secrets.token_bytes(16) if self.solitary else (user or "").encode() if by_user else b""
        self._circle = framed(owner, *[salt.encode() for salt in client_salts])
        if by_user and user_issuer:
            self._circle = framed(self._circle, user_issuer.encode(), b"token", b"")

    def entry_id(self, *material: bytes) -> str:
        return mac(self._keys.lookup, self._circle, *material)[:20].hex()

    def sealing_key(self, generation: bytes, entry_id: str) -> bytes:
        """Each entry has a key of its own, so it opens nowhere but where it was written."""
        return mac(self._keys.sealing, self._circle, generation, entry_id.encode())

    def generation_mac(self, stamp: bytes) -> bytes:
        """Proves that a gateway made the generation. It is the same in all of the tenant's scopes."""
        return mac(self._keys.generation, stamp)

    def engine_salt(self, generation: bytes, now: float) -> str:
        """Changes with an erase and once per TTL, which puts the older blocks in the engine out of reach."""
        if not self.policy.prefix_cache:
            return secrets.token_hex(32)
        ttl = self.policy.ttl_seconds
        period = (int(now) + self._keys.phase) // ttl
        return mac(self._keys.salt, self._circle, generation, b"%d/%d" % (period, ttl)).hex()
