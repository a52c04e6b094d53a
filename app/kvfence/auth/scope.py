"""The set of callers that may share cached data."""

import secrets
from collections.abc import Sequence
from functools import cached_property

from kvfence.auth.erasures import ANY_USER, EVERYTHING, MAX_SKEW_MS, tag_of, user_target
from kvfence.auth.keys import framed, mac
from kvfence.auth.tenant import Tenant


def is_by_user(tenant: Tenant, names_person: bool) -> bool:
    """Whether end users are fenced apart. `names_person` is whether the credential, and not the body, names one."""
    return tenant.cache_policy.scope == "user" or (names_person and tenant.cache_policy.scope == "auto")


class Scope:
    """A tenant, narrowed by an end user and by the client's own salts.

    Every entry id, sealing key and engine salt comes from here, and a store can be reached only with one of these.
    What the client supplies is mixed in beneath the tenant's keys, so it can narrow the scope and never widen it.
    """

    def __init__(
        self,
        tenant: Tenant,
        user: str | None = None,
        client_salts: tuple[str, ...] = (),
        user_issuer: str = "",
        named_users: Sequence[str] = (),
    ) -> None:
        """`user_issuer` says who vouches for `user`, and is empty if only the body does.

        `named_users` are any other names that the request gives its user. An erase of any of them covers it.
        Each of `client_salts` keeps answers apart, and only the first also keeps the engine's prefixes apart.
        """
        self.tenant, self.erasures = tenant, tenant.erasures
        self._names = [name for name in dict.fromkeys((user, *named_users)) if name]
        self.users = tuple(user_target(tenant.subject, name) for name in self._names)
        self._keys, self._partition = tenant.keys, tenant.partition
        self.namespace = tenant.keys.namespace
        self.policy = tenant.cache_policy
        self.limits = tenant.limit_policy
        self.cpu = tenant.cpu
        self.by_user = by_user = is_by_user(tenant, bool(user and user_issuer))
        # Under per-user scope, a request that names no user shares with nobody.
        self.is_unshared = by_user and not user
        owner = secrets.token_bytes(16) if self.is_unshared else (user or "").encode() if by_user else b""
        issuer = user_issuer if by_user else ""
        self._scope_id = self._prefix_id = _scope_id(owner, issuer, client_salts)
        if any(client_salts[1:]):
            self._prefix_id = _scope_id(owner, issuer, [client_salts[0], *[""] * len(client_salts[1:])])

    @property
    def successor(self) -> "Scope":
        """The same tenant and users, as a gateway that has only the new secret has them. It reaches no entry."""
        assert self.tenant.successor is not None
        successor = Scope(self.tenant.successor, named_users=self._names)
        successor.policy = self.policy
        return successor

    @property
    def salt_erased_at(self) -> int:
        """The time of the last erase that changes this scope's salt.

        Under `auto` even a token's scope may hold any user's prompts, since its subject may be a service.
        A member's erase of itself changes only its own.
        """
        if self.policy.scope == "user":
            return self.erasures.last_of(self.users)
        return self.erasures.last_of((ANY_USER, self.users[0]) if self.by_user else (ANY_USER,))

    @cached_property
    def erase_tags(self) -> str:
        """The tags of the erases that can concern this scope, with commas between. `+` is the tenant's latest."""
        return ",".join(["+", EVERYTHING, ANY_USER, *map(self.tag_of, self.users)])

    def tag_of(self, target: str) -> str:
        """Returns the name that the store has for an erase's target, from which it can guess no user."""
        return target if target in (EVERYTHING, ANY_USER) else tag_of(self._keys, target)

    def entry_id(self, *material: bytes) -> str:
        return mac(self._keys.lookup, self._scope_id, *material)[:20].hex()

    @cached_property
    def slice_key(self) -> bytes:
        return mac(self._keys.lookup, self._prefix_id, b"slices")

    def sealing_key(self, generation: bytes, entry_id: str) -> bytes:
        """Derives a key for this entry alone, so that a copy in another entry or scope cannot be decrypted."""
        return mac(self._keys.sealing, self._scope_id, generation, entry_id.encode())

    def generation_mac(self, stamp: bytes) -> bytes:
        """Returns the MAC that proves that a gateway made a generation. All of the tenant's scopes share it."""
        return mac(self._keys.generation, stamp)

    def engine_salt(self, generation: bytes, now: float, erased_at: int = 0) -> str:
        """Returns the cache salt. It changes on an erase and once per TTL, so older KV blocks become unreachable."""
        if not self.policy.prefix_cache:
            return labelled_salt(secrets.token_bytes(32), self._partition, 0, self.limits.weight)
        ttl = self.policy.ttl_seconds
        period = (int(now) + self._keys.phase) // ttl
        expires, material = (period + 1) * ttl - self._keys.phase, [generation, b"%d/%d" % (period, ttl)]
        # An erase from before this period need not count, and not every gateway remembers it.
        if erased_at and erased_at >= (expires - ttl) * 1000 - MAX_SKEW_MS:
            material.append(b"%d" % erased_at)
        secret = mac(self._keys.salt, self._prefix_id, *material)
        return labelled_salt(secret, self._partition, expires, self.limits.weight, self.policy.engine_tokens or 0)


def labelled_salt(secret: bytes, partition: str, expires: int, weight: float = 1, engine_tokens: int = 0) -> str:
    """The label tells the vLLM plugin whose blocks these are, and any engine just hashes it.

    `secret` has 32 bytes, and `expires` is a Unix time. The result is within vLLM's limit of 128 characters.
    """
    return f"{secret.hex()}-kvf1-{partition}-{round(weight * 1000)}-{engine_tokens}-{expires}"


def _scope_id(owner: bytes, issuer: str, client_salts: Sequence[str]) -> bytes:
    scope_id = framed(owner, *[salt.encode() for salt in client_salts])
    return framed(scope_id, issuer.encode(), b"token", b"") if issuer else scope_id
