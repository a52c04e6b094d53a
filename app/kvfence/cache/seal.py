"""Encrypts an entry, and binds it to its place and its time of writing.

A value is a version byte, the write time in milliseconds (8 bytes, big-endian), a 12-byte nonce, then AES-256-GCM of
a line that says who stored it, a line feed and the payload. The first 9 bytes are the associated data. In format 2 the
line has the request's id and the digest of each end user that it named, with spaces between. In format 1 it has the id.
"""

import os
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_VERSIONS = (b"\x01", b"\x02")
_HEADER_END = 9
_NONCE_END = 21


class Entry(NamedTuple):
    payload: bytes
    written: float
    stored_by: str
    users: tuple[str, ...] = ()

    def age(self, now: float) -> float:
        return max(now - self.written, 0)


def seal(key: bytes, entry: Entry) -> bytes:
    header = _VERSIONS[-1] + int(entry.written * 1000).to_bytes(8)
    nonce, origin = os.urandom(_NONCE_END - _HEADER_END), " ".join((entry.stored_by, *entry.users)).encode()
    return header + nonce + AESGCM(key).encrypt(nonce, origin + b"\n" + entry.payload, header)


def unseal(key: bytes, sealed: bytes) -> Entry | None:
    """Returns None if the value was edited, forged, or copied from another place."""
    header, nonce = sealed[:_HEADER_END], sealed[_HEADER_END:_NONCE_END]
    if not header.startswith(_VERSIONS) or len(sealed) <= _NONCE_END:
        return None
    try:
        plain = AESGCM(key).decrypt(nonce, sealed[_NONCE_END:], header)
    except InvalidTag:
        return None
    origin, _, payload = plain.partition(b"\n")
    stored_by, *users = origin.decode().split(" ")
    return Entry(payload, int.from_bytes(header[1:]) / 1000, stored_by, tuple(users))
