"""The vector index of one scope, in write order. It is only a hint: the store decides what is served."""

from dataclasses import dataclass

import numpy
from numpy.typing import NDArray

Vector = NDArray[numpy.float32]

MAX_CANDIDATES = 8
_ROW_OVERHEAD = 300
_NO_CONTEXT = 0


@dataclass(frozen=True, slots=True)
class IndexRow:
    entry_id: str
    question: str
    written: float


@dataclass(frozen=True, slots=True)
class IndexView:
    """A view that another thread can search safely, since the index only appends rows past its end or blanks them."""

    vectors: Vector
    contexts: NDArray[numpy.uint64]
    rows: list[IndexRow | None]
    first: int

    def nearest(self, vector: Vector, context: int, threshold: float) -> list[tuple[IndexRow, float]]:
        """Returns the matching rows with their cosine similarities, nearest first."""
        if self.vectors.shape[1:] != vector.shape:
            return []
        scores = self.vectors @ vector
        (near,) = ((scores >= threshold) & (self.contexts == numpy.uint64(context))).nonzero()
        best = near[numpy.argsort(-scores[near])[:MAX_CANDIDATES]]
        return [(row, float(scores[position])) for position in best if (row := self.rows[self.first + position])]


class VectorIndex:
    def __init__(self) -> None:
        self._vectors: Vector = numpy.zeros((0, 0), numpy.float32)
        self._contexts = numpy.zeros(0, numpy.uint64)
        self._rows: list[IndexRow | None] = []
        self._positions: dict[str, int] = {}
        self._first = 0
        self._text_bytes = 0

    def __len__(self) -> int:
        return len(self._positions)

    @property
    def size(self) -> int:
        return self._vectors.nbytes + self._contexts.nbytes + self._text_bytes + len(self) * _ROW_OVERHEAD

    def view(self) -> IndexView:
        live = slice(self._first, len(self._rows))
        return IndexView(self._vectors[live], self._contexts[live], self._rows, self._first)

    def add(self, row: IndexRow, context: int, vector: Vector) -> None:
        self.remove(row.entry_id)
        if len(vector) != self._vectors.shape[1]:
            # Either this is the first vector, or the upstream's model has changed size under the same name.
            self.trim(float("inf"), 0)
            self._vectors = numpy.zeros((0, len(vector)), numpy.float32)
        if len(self._rows) >= len(self._vectors):
            self._compact()
        position = self._positions[row.entry_id] = len(self._rows)
        self._vectors[position], self._contexts[position] = vector, context
        self._rows.append(row)
        self._text_bytes += len(row.question)

    def remove(self, entry_id: str) -> None:
        position = self._positions.pop(entry_id, None)
        if position is not None and (row := self._rows[position]):
            self._vectors[position], self._contexts[position], self._rows[position] = 0, _NO_CONTEXT, None
            self._text_bytes -= len(row.question)

    def trim(self, written_before: float, most: int) -> None:
        """Drops rows written at or before `written_before`, and the oldest rows in excess of `most`."""
        while self._first < len(self._rows):
            if row := self._rows[self._first]:
                if row.written > written_before and len(self) <= most:
                    break
                self.remove(row.entry_id)
            self._first += 1
        if len(self) < len(self._vectors) // 4:
            self._compact()

    def _compact(self) -> None:
        """Moves to new arrays, so that a view in use is not disturbed."""
        kept = list(self._positions.values())
        capacity = len(kept) * 3 // 2 + 1
        vectors = numpy.zeros((capacity, self._vectors.shape[1]), numpy.float32)
        contexts = numpy.zeros(capacity, numpy.uint64)
        if kept:
            vectors[: len(kept)], contexts[: len(kept)] = self._vectors[kept], self._contexts[kept]
        self._vectors, self._contexts, self._first = vectors, contexts, 0
        self._rows = [self._rows[position] for position in kept]
        self._positions = {entry_id: position for position, entry_id in enumerate(self._positions)}
