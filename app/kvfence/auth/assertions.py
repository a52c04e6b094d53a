"""Signs a short-lived statement of who is calling, for the next hop to verify as it would any JWT."""

import hashlib
import time
from collections.abc import Callable
from typing import Any

import jwt
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from jwt.algorithms import OKPAlgorithm

from kvfence.auth.identity import Identity
from kvfence.auth.keys import Keyring

ASSERTION_TYPE = "kvfence+jwt"
ASSERTION_HEADER = "x-kvfence-assertion"
GATEWAY_ISSUER = "kvfence"
LIFETIME_SECONDS = 300
HANDOVER_SECONDS = 3600


class Signer:
    """In a rotation it publishes both keys, and signs with the old one until every gateway publishes the new."""

    def __init__(self, keyring: Keyring, issuer: str = GATEWAY_ISSUER, clock: Callable[[], float] = time.time) -> None:
        self._issuer = issuer
        keys = map(Ed25519PrivateKey.from_private_bytes, keyring.derive_each("assertion"))
        self._keys = [(hashlib.sha256(key.public_key().public_bytes_raw()).hexdigest()[:16], key) for key in keys]
        self._clock, self._handover_at = clock, clock() + HANDOVER_SECONDS

    def jwks(self) -> dict[str, Any]:
        public = {key_id: OKPAlgorithm.to_jwk(key.public_key(), as_dict=True) for key_id, key in self._keys}
        return {"keys": [{**jwk, "kid": key_id, "alg": "EdDSA", "use": "sig"} for key_id, jwk in public.items()]}

    def sign(self, identity: Identity, audience: str, request_id: str, named_user: str | None = None) -> str:
        now, issuer = int(time.time()), identity.user_issuer
        claims = {
            "iss": self._issuer,
            "aud": audience,
            "iat": now,
            "exp": now + LIFETIME_SECONDS,
            "tenant": identity.tenant.id,
            "sub": identity.user if issuer else named_user,
            "user_issuer": issuer,
            "request_id": request_id,
        }
        present = {name: value for name, value in claims.items() if value}
        key_id, key = self._keys[-1 if self._clock() < self._handover_at else 0]
        return jwt.encode(present, key, "EdDSA", {"kid": key_id, "typ": ASSERTION_TYPE})
