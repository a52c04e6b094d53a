"""Encrypts an entry, and binds it to its place and its time of writing.

Format 1: a version byte, the write time in milliseconds (8 bytes, big-endian), a 12-byte nonce, then AES-256-GCM of the
writing request's id, a line feed and the payload. The first 9 bytes are the associated data.
"""

import os
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_VERSION = b"\x01"
_HEADER_END = 9
_NONCE_END = 21


class Entry(NamedTuple):
    payload: bytes
    written: float
    stored_by: str

    def age(self, now: float) -> float:
        return max(now - self.written, 0)


def seal(key: bytes, entry: Entry) -> bytes:
    header = _VERSION + int(entry.written * 1000).to_bytes(8)
    nonce = os.urandom(_NONCE_END - _HEADER_END)
    return header + nonce + AESGCM(key).encrypt(nonce, entry.stored_by.encode() + b"\n" + entry.payload, header)


def unseal(key: bytes, sealed: bytes) -> Entry | None:
    """Returns None if the value was edited, forged, or copied from another place."""
    header, nonce = sealed[:_HEADER_END], sealed[_HEADER_END:_NONCE_END]
    if not header.startswith(_VERSION) or len(sealed) <= _NONCE_END:
        return None
    try:
        plain = AESGCM(key).decrypt(nonce, sealed[_NONCE_END:], header)
    except InvalidTag:
        return None
    stored_by, _, payload = plain.partition(b"\n")
    return Entry(payload, int.from_bytes(header[1:]) / 1000, stored_by.decode())
