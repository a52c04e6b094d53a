"""Spares a conversation's earlier turns and its tools a second check.

A *slice* is one message, one tool, or one other long field, as the bytes that the client sent. A slice that has passed
is remembered for its scope by a keyed hash. When the same bytes come again:

- A *plain* slice is neither parsed nor checked. It holds nothing but text, and the walk left it exactly as it came.
- Any other slice in which the sanitizer found nothing is walked again, but its text is not scanned.

A plain slice is forwarded as the client's own bytes from the first time on, so the engine gets the same request whether
or not it was remembered. Everything else is forwarded as the walk has rebuilt it.
"""

import hashlib
import sys
from typing import Any, NamedTuple

import jiter
from msgspec import Raw, Struct, field

from kvfence.apis.base import Api
from kvfence.apis.bodies import BODY_COPIES, RawFields, body_cost, load_part, split_array
from kvfence.apis.content import FieldRef, Json, Passage, RequestContent, Slice, SliceFacts, TextSource, weight_of
from kvfence.apis.grammars import shapes_grammar
from kvfence.apis.jsontext import dump, is_array
from kvfence.apis.shapes import MAX_ITEMS
from kvfence.errors import KvfenceError

MAX_REMEMBERED = 2**17
_SLICE_MEMORY = 256
_LONG_FIELD_BYTES = 2**10
_LONGEST_LABEL = 32
_LARGEST_PLAIN_BYTES = 2**20
"""Telling whether a slice is plain takes a second parsed copy of it."""
# Work is counted in bytes of new text. A hash and a look-up cost about as much as this many, and a walk this part.
_WORK_PER_SLICE = 4
_WALKS_PER_SCAN = 8

SliceTable = dict[bytes, SliceFacts | None]
"""What a tenant's scopes remember. A slice that is clean but not plain has no facts."""


class TooMuchWorkError(KvfenceError):
    """The body has more that is new than the caller has allowed for."""


class SliceMemory(NamedTuple):
    """One scope's view of its tenant's table. Without `key`, another scope can neither match nor make an entry."""

    key: bytes
    table: SliceTable


class BodyMemory(Struct, frozen=True):
    """The bytes that a checked body holds until it has been sent upstream, and afterwards."""

    until_sent: int
    once_sent: int


class _Unchecked(Struct):
    """A slice that has to be walked."""

    raw: Raw
    digest: bytes
    was_clean: bool
    passages: list[Passage] = field(default_factory=list)
    has_more_than_text: bool = False


class SlicedBody:
    """Takes one body through its check: `read_slices`, the walk, `note_walk`, the scan, and `splice`."""

    def __init__(self, api: Api, fields: RawFields, most_work: float) -> None:
        """Parses the fields that are not sliced. Raises `TooMuchWorkError`, here or later, before it exceeds that."""
        self._api = api
        self._work_left = most_work
        self._sliced: RawFields = {}
        rest = {}
        for name, raw in fields.items():
            if name in api.itemised or (len(raw) > _LONG_FIELD_BYTES and api.may_slice(name)):
                self._sliced[name] = raw
            else:
                rest[name] = raw
        self._rest = dump(rest)
        self._spend(len(self._rest))
        self.body: Json = load_part(self._rest, depth=0)
        self._unchecked: dict[tuple[str, int | None], _Unchecked] = {}
        self._items: dict[str, list[Any]] = {}
        self._table: SliceTable = {}

    def read_slices(self, memory: SliceMemory | None) -> None:
        """Completes `body`, with a `Slice` for each plain slice that is remembered, and the rest parsed."""
        key, self._table = memory or (b"", {})
        for name, raw in self._sliced.items():
            hasher = hashlib.sha256(b"%b %b %b\n" % (key, self._api.route.encode(), name.encode()))
            if name in self._api.itemised and is_array(raw):
                self.body[name] = self._items[name] = self._read_items(name, split_array(raw), hasher)
            else:
                hasher.update(b"field ")
                hasher.update(raw)
                self.body[name] = self._parse(name, None, raw, hasher.digest())

    def _read_items(self, name: str, raws: list[Raw], hasher: "hashlib._Hash") -> list[Any]:
        if len(raws) > MAX_ITEMS:
            return raws  # The walk refuses the array by its length.
        self._spend(_WORK_PER_SLICE * len(raws))
        items: list[Any] = []
        for raw in raws:
            item_hasher = hasher.copy()
            item_hasher.update(raw)
            digest = item_hasher.digest()
            facts = self._table.get(digest)
            items.append(Slice(raw, facts) if facts else self._parse(name, len(items), raw, digest))
        return items

    def _parse(self, name: str, index: int | None, raw: Raw, digest: bytes) -> Any:
        was_clean = digest in self._table
        self._spend(len(raw) // _WALKS_PER_SCAN if was_clean else len(raw))
        self._unchecked[name, index] = _Unchecked(raw, digest, was_clean)
        return load_part(raw, depth=1 if index is None else 2)

    def _spend(self, work: int) -> None:
        self._work_left -= work
        if self._work_left < 0:
            raise TooMuchWorkError

    def note_walk(self, content: RequestContent) -> None:
        """Tells the sanitizer what it has passed before."""
        for passage in content.passages:
            if unchecked := self._slice_at(passage.refs[0]):
                unchecked.passages.append(passage)
                passage.is_clean = unchecked.was_clean and self._is_checked_as_usual(content)
        for ref in [*(media.source for media in content.media), *(passage.refs[0] for passage in content.system)]:
            if unchecked := self._slice_at(ref):
                unchecked.has_more_than_text = True

    def _is_checked_as_usual(self, content: RequestContent) -> bool:
        """A completion that is only scored is not searched for tokens, so it shares nothing with other completions."""
        return content.verbatim == self._api.verbatim

    def _slice_at(self, ref: FieldRef) -> _Unchecked | None:
        index: Any = None
        while ref.parent and ref.parent.parent:
            index, ref = ref.key, ref.parent
        name: Any = ref.key
        return self._unchecked.get((name, index if name in self._items else None))

    def splice(self, content: RequestContent, checked: Json, may_be_plain: bool) -> None:
        """Remembers the slices that have passed, and puts a `Slice` in `checked` for each that is plain."""
        if not (self._unchecked and self._is_checked_as_usual(content)):
            return
        # The walk leaves hosted tools out, and a pinned prompt comes in, so an item is found again by its identity.
        places = {
            id(item): index
            for name in self._items
            for index, item in enumerate(checked.get(name, ()))
            if type(item) is dict
        }
        for (name, index), unchecked in list(self._unchecked.items()):
            if unchecked.was_clean or not all(passage.is_clean for passage in unchecked.passages):
                continue
            item = self._items[name][index] if may_be_plain and index is not None else None
            facts = self._facts_if_plain(name, item, unchecked) if item and id(item) in places else None
            if len(self._table) < MAX_REMEMBERED:
                self._table[unchecked.digest] = facts
            if facts and index is not None:
                checked[name][places[id(item)]] = self._items[name][index] = plain = Slice(unchecked.raw, facts)
                content.slices.append(plain)
                del self._unchecked[name, index]
                for passage in unchecked.passages:
                    passage.refs.clear()
        content.passages = [passage for passage in content.passages if passage.refs]

    def _facts_if_plain(self, name: str, item: Json, unchecked: _Unchecked) -> SliceFacts | None:
        role, kind = item.get("role"), item.get("type")
        if unchecked.has_more_than_text or shapes_grammar(item) or not (_is_label(role) and _is_label(kind)):
            return None
        if len(unchecked.raw) > _LARGEST_PLAIN_BYTES or not _spells_exactly(unchecked.raw, item):
            return None
        texts = [ref.read() for passage in unchecked.passages for ref in passage.refs]
        has_tool_text = any(passage.text_source is TextSource.TOOL for passage in unchecked.passages)
        return SliceFacts(
            self._api.key_of(name, item), sum(map(len, texts)), weight_of(texts), role, kind, has_tool_text
        )

    def memory(self, content: RequestContent, size: int) -> BodyMemory:
        conversation = self._api.conversation
        total = kept = body_cost(self._rest)
        for name, raw in self._sliced.items():
            total += 2 * len(raw)  # A plain slice is in memory as it came, and again in the payload.
            kept += 0 if name in conversation else len(raw)
        for (name, _), unchecked in self._unchecked.items():
            cost = body_cost(unchecked.raw)
            total += cost - 2 * len(unchecked.raw)
            kept += 0 if name in conversation else cost
        if content.slices:  # They keep all of the body alive, with whatever stands between its fields.
            total += max(size - len(self._rest) - sum(map(len, self._sliced.values())), 0)
        total += _SLICE_MEMORY * len(content.slices) - (_overestimate(content) if content.passages else 0)
        return BodyMemory(total, min(kept, total))


def _is_label(value: object) -> bool:
    return value is None or (type(value) is str and 0 < len(value) <= _LONGEST_LABEL)


def _spells_exactly(raw: Raw, item: Json) -> bool:
    """Whether the text has no duplicate key, which parsers read differently, and nothing that the walk has changed."""
    try:
        return bool(jiter.from_json(bytes(raw), catch_duplicate_keys=True, cache_mode="none") == item)
    except ValueError:
        return False


def _overestimate(content: RequestContent) -> int:
    """`body_cost` takes each text at its widest. It needs its real size, the payload, and what slices keep alive."""
    texts = [ref.read() for passage in content.passages if not passage.escaped for ref in passage.refs]
    spare_copies = BODY_COPIES - 1 - bool(content.slices)
    return max(spare_copies * sum(map(len, texts)) - sum(map(sys.getsizeof, texts)), 0)
