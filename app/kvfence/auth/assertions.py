"""Signs a short-lived statement of who is calling, for the next hop to verify as it would any JWT."""

import hashlib
import time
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


class Signer:
    def __init__(self, keyring: Keyring, issuer: str = GATEWAY_ISSUER) -> None:
        self._issuer = issuer
        self._key = Ed25519PrivateKey.from_private_bytes(keyring.derive("assertion"))
        self._key_id = hashlib.sha256(self._key.public_key().public_bytes_raw()).hexdigest()[:16]

    def jwks(self) -> dict[str, Any]:
        public = OKPAlgorithm.to_jwk(self._key.public_key(), as_dict=True)
        return {"keys": [{**public, "kid": self._key_id, "alg": "EdDSA", "use": "sig"}]}

    def sign(self, identity: Identity, audience: str, request_id: str, named_user: str | None = None) -> str:
        now, token = int(time.time()), identity.token
        claims = {
            "iss": self._issuer,
            "aud": audience,
            "iat": now,
            "exp": now + LIFETIME_SECONDS,
            "tenant": identity.tenant.id,
            "sub": token.subject if token else named_user,
            "user_issuer": token and token.user_issuer,
            "request_id": request_id,
        }
        present = {name: value for name, value in claims.items() if value}
        return jwt.encode(present, self._key, "EdDSA", {"kid": self._key_id, "typ": ASSERTION_TYPE})
