"""What is stored, sealed, beside an entry so that any replica can index it.

Format 1, inside the seal: the context (8 bytes), the vector's length (4 bytes), both big-endian; the vector, as
little-endian 32-bit floats; the question, in UTF-8.
"""

import struct

import numpy

from kvfence.cache.seal import Entry, seal, unseal
from kvfence.cache.semantic.index import Row, Vector
from kvfence.store.contract import Note
from kvfence.tenancy.scope import Scope

_HEAD = struct.Struct(">QI")


def sealed_note(scope: Scope, generation: bytes, feed: str, row: Row, context: int, vector: Vector) -> Note:
    payload = _HEAD.pack(context, len(vector)) + vector.astype("<f4").tobytes() + row.question.encode()
    return Note(feed, seal(_key(scope, generation, feed, row.entry_id), Entry(payload, row.written, "")))


def opened_note(
    scope: Scope, generation: bytes, feed: str, entry_id: str, sealed: bytes
) -> tuple[Row, int, Vector] | None:
    entry = unseal(_key(scope, generation, feed, entry_id), sealed)
    if entry is None:
        return None
    context, length = _HEAD.unpack_from(entry.payload)
    vector = numpy.frombuffer(entry.payload, "<f4", length, _HEAD.size)
    return Row(entry_id, entry.payload[_HEAD.size + vector.nbytes :].decode(), entry.written), context, vector


def _key(scope: Scope, generation: bytes, feed: str, entry_id: str) -> bytes:
    return scope.sealing_key(generation, f"note {feed} {entry_id}")
