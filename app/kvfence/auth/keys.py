"""Makes API keys, and derives every other key from the secret. A changed label turns every entry into a miss."""

import hashlib
import hmac
import secrets
from dataclasses import dataclass, field

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF


def framed(*parts: bytes) -> bytes:
    """Prefixes each part with its length, so that no two lists of parts give the same bytes."""
    pieces: list[bytes] = []
    for part in parts:
        pieces += len(part).to_bytes(8), part
    return b"".join(pieces)


def mac(key: bytes, *parts: bytes) -> bytes:
    return hmac.digest(key, framed(*parts), "sha256")


@dataclass(frozen=True, slots=True)
class TenantKeys:
    namespace: str
    lookup: bytes = field(repr=False)
    sealing: bytes = field(repr=False)
    salt: bytes = field(repr=False)
    generation: bytes = field(repr=False)
    phase: int = field(repr=False)
    """A time offset, so that tenants' engine salts do not all rotate at once."""


class Keyring:
    def __init__(self, secret: str) -> None:
        self._secret = secret.encode()

    def derive(self, label: str, subject: str = "") -> bytes:
        info = framed(b"kvfence 1", label.encode(), subject.encode())
        return HKDF(SHA256(), length=32, salt=None, info=info).derive(self._secret)

    def keys_of(self, tenant: str) -> TenantKeys:
        return TenantKeys(
            namespace=self.derive("namespace", tenant)[:16].hex(),
            lookup=self.derive("lookup", tenant),
            sealing=self.derive("sealing", tenant),
            salt=self.derive("engine salt", tenant),
            generation=self.derive("generation", tenant),
            phase=int.from_bytes(self.derive("salt phase", tenant)[:4]),
        )


def new_api_key() -> str:
    return "kvf_" + secrets.token_urlsafe(32)


def digest_of(api_key: str) -> str:
    return "sha256:" + hashlib.sha256(api_key.encode()).hexdigest()
