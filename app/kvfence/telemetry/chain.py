"""Chains one process's audit records, and signs checkpoints, so that a public key is enough to check them.

Each line gains the chain's id, its number in the chain, and the hash of the line before it. A checkpoint is such a line
with `signatures` added at its end, which are of the line as it was without them. Every write ends with one, so
that no record is ever unsigned. A write that comes after another chain's record names it, so that no chain can be
removed from a file unnoticed.
"""

import hashlib
import re
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import orjson
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

KEY_LABEL = "audit checkpoint"
HEARTBEAT_SECONDS = 60
"""An idle chain still gets a checkpoint this often, so that a silence can be told from a missing end."""
_TAIL_BYTES = 2**12, 2**22
"""How much of a file's end is searched for its last record: at first, and at most."""
_CHAINED = re.compile(rb'"chain":"[0-9a-f]{16}","seq":').search


def hash_of(line: bytes) -> str:
    return hashlib.sha256(line).hexdigest()[:32]


def public_key_of(seed: bytes) -> str:
    return "ed25519:" + Ed25519PrivateKey.from_private_bytes(seed).public_key().public_bytes_raw().hex()


def with_signatures(line: bytes, signatures: object) -> bytes:
    return b'%s,"signatures":%s}' % (line[:-1], orjson.dumps(signatures))


def last_record(read_tail: Callable[[int], bytes]) -> dict[str, object] | None:
    """Identifies the last whole record of any chain in a file."""
    for size in _TAIL_BYTES:
        for line in filter(_CHAINED, reversed(read_tail(size).split(b"\n")[:-1])):
            with suppress(ValueError, LookupError, TypeError):
                record = orjson.loads(line)
                return {name: record[name] for name in ("chain", "seq", "time")}
    return None


class AuditChain:
    def __init__(self, seeds: Sequence[bytes], event_line: Callable[..., bytes]) -> None:
        """`event_line` takes an event's name and fields."""
        self._keys = {public_key_of(seed): Ed25519PrivateKey.from_private_bytes(seed) for seed in seeds}
        self._event_line = event_line
        self._id = secrets.token_hex(8)
        self._link = b'%%s,"chain":"%s","seq":%%d,"prev":"%%s"}' % self._id.encode()
        self._count = self._dropped = 0
        self._last_hash = ""
        self._signed_at = 0.0

    def is_due(self, dropped: int) -> bool:
        """Whether there is something to write even with no new record."""
        return not self._count or dropped > self._dropped or time.monotonic() - self._signed_at >= HEARTBEAT_SECONDS

    def extend(self, lines: Sequence[bytes], dropped: int, is_last: bool, follows: dict[str, object] | None) -> bytes:
        """Returns what to write for these lines, after the record `follows`.

        `dropped` counts all the records that have not reached the chain.
        """
        link = {"follows": follows} if follows and follows["chain"] != self._id else {}
        records = list(lines)
        if dropped > self._dropped:
            records.append(self._event_line("gap", dropped=dropped - self._dropped))
            self._dropped = dropped
        written = [] if self._count else [self._checkpoint(final=False, records=0, **link)]
        written += map(self._add, map(self._linked, records))
        if records or is_last or not written:
            written.append(self._checkpoint(final=is_last, records=len(records), **link))
        return b"\n".join([*written, b""])

    def _checkpoint(self, **fields: object) -> bytes:
        line = self._linked(self._event_line("checkpoint", **fields))
        self._signed_at = time.monotonic()
        return self._add(with_signatures(line, {name: key.sign(line).hex() for name, key in self._keys.items()}))

    def _linked(self, line: bytes) -> bytes:
        """Takes a line with its line end, and returns it without."""
        return self._link % (line[:-2], self._count, self._last_hash.encode())

    def _add(self, line: bytes) -> bytes:
        self._count += 1
        self._last_hash = hash_of(line)
        return line
