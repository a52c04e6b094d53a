"""Chains one process's audit records, and signs checkpoints, so that a public key is enough to check them.

Each line gains the chain's id, its number in the chain, and the hash of the line before it. A checkpoint is such a line
with `signatures` added at its end, which are of the line as it was without them.
"""

import hashlib
import secrets
import time
from collections.abc import Callable, Sequence

import orjson
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

KEY_LABEL = "audit checkpoint"
CHECKPOINT_SECONDS = 1
HEARTBEAT_SECONDS = 60
"""An idle chain still gets a checkpoint this often, so that a silence can be told from a missing end."""


def hash_of(line: bytes) -> str:
    return hashlib.sha256(line).hexdigest()[:32]


def public_key_of(seed: bytes) -> str:
    return "ed25519:" + Ed25519PrivateKey.from_private_bytes(seed).public_key().public_bytes_raw().hex()


def with_signatures(line: bytes, signatures: object) -> bytes:
    return b'%s,"signatures":%s}' % (line[:-1], orjson.dumps(signatures))


class AuditChain:
    def __init__(self, seeds: Sequence[bytes], event_line: Callable[..., bytes]) -> None:
        """`event_line` takes an event's name and fields."""
        self._keys = {public_key_of(seed): Ed25519PrivateKey.from_private_bytes(seed) for seed in seeds}
        self._event_line = event_line
        self._link = b'%%s,"chain":"%s","seq":%%d,"prev":"%%s"}' % secrets.token_hex(8).encode()
        self._count = self._signed_count = self._dropped = 0
        self._last_hash = ""
        self._signed_at = 0.0

    def extend(self, lines: bytes, dropped: int, is_last: bool) -> bytes:
        """Returns what to write for these lines. `dropped` counts all the records that have not reached the chain."""
        written = [] if self._count else [self._checkpoint(False)]
        written += [self._add(self._linked(line)) for line in lines.splitlines()]
        if dropped > self._dropped:
            written.append(self._add(self._linked(self._event_line("gap", dropped=dropped - self._dropped))))
            self._dropped = dropped
        pause = CHECKPOINT_SECONDS if self._count > self._signed_count else HEARTBEAT_SECONDS
        if is_last or time.monotonic() - self._signed_at >= pause:
            written.append(self._checkpoint(is_last))
        return b"\n".join([*written, b""])

    def _checkpoint(self, is_last: bool) -> bytes:
        line = self._linked(self._event_line("checkpoint", final=is_last))
        self._signed_count, self._signed_at = self._count + 1, time.monotonic()
        return self._add(with_signatures(line, {name: key.sign(line).hex() for name, key in self._keys.items()}))

    def _linked(self, line: bytes) -> bytes:
        return self._link % (line[:-1], self._count, self._last_hash.encode())

    def _add(self, line: bytes) -> bytes:
        self._count, self._last_hash = self._count + 1, hash_of(line)
        return line
