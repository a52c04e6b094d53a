"""Makes API keys, and derives every other key from the secret. A changed label turns every entry into a miss."""

import base64
import hashlib
import hmac
import secrets
from dataclasses import dataclass, field
from typing import Self

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from kvfence.settings import Settings


def framed(*parts: bytes) -> bytes:
    """Prefixes each part with its length, so that no two lists of parts give the same bytes."""
    pieces: list[bytes] = []
    for part in parts:
        pieces += len(part).to_bytes(8), part
    return b"".join(pieces)


def mac(key: bytes, *parts: bytes) -> bytes:
    return hmac.digest(key, framed(*parts), _sha256)


def _sha256(data: bytes = b"") -> "hashlib._Hash":
    """With this, `hmac` avoids OpenSSL's one-shot call, which lets a busy thread take the interpreter."""
    return hashlib.sha256(data)


@dataclass(frozen=True, slots=True)
class TenantKeys:
    namespace: str
    lookup: bytes = field(repr=False)
    sealing: bytes = field(repr=False)
    salt: bytes = field(repr=False)
    generation: bytes = field(repr=False)
    tagging: bytes = field(repr=False)
    phase: int = field(repr=False)
    """A time offset, so that tenants' engine salts do not all rotate at once."""


class Keyring:
    def __init__(self, secret: str, previous: str | None = None) -> None:
        self._secret = secret.encode()
        self.previous = Keyring(previous) if previous and previous != secret else None
        self.newest = Keyring(secret) if self.previous else self
        self.oldest = self.previous or self

    @classmethod
    def of(cls, settings: Settings) -> Self:
        previous = settings.previous_secret
        return cls(settings.secret.get_secret_value(), previous.get_secret_value() if previous else None)

    def derive(self, label: str, subject: str = "") -> bytes:
        info = framed(b"kvfence 1", label.encode(), subject.encode())
        return HKDF(SHA256(), length=32, salt=None, info=info).derive(self._secret)

    def derive_each(self, label: str) -> list[bytes]:
        """Returns the secret's key, and then the previous secret's, if there is one."""
        return [self.derive(label), *([self.previous.derive(label)] if self.previous else [])]

    def keys_of(self, tenant: str) -> TenantKeys:
        """In a rotation, the previous secret still says where things are kept, and the new one protects them."""
        return TenantKeys(
            namespace=self.oldest.derive("namespace", tenant)[:16].hex(),
            lookup=self.derive("lookup", tenant),
            sealing=self.derive("sealing", tenant),
            salt=self.derive("engine salt", tenant),
            generation=self.oldest.derive("generation", tenant),
            tagging=self.oldest.derive("erasure tag", tenant),
            phase=int.from_bytes(self.derive("salt phase", tenant)[:4]),
        )


def new_api_key() -> str:
    return api_key_from(secrets.token_bytes(32))


def api_key_from(material: bytes) -> str:
    return "kvf_" + base64.urlsafe_b64encode(material).decode().rstrip("=")


def digest_of(api_key: str) -> str:
    return "sha256:" + hashlib.sha256(api_key.encode()).hexdigest()
