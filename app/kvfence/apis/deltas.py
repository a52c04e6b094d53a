"""Merges the deltas of a stream into one answer."""

from typing import Any

from msgspec import Raw

from kvfence.apis.content import Json
from kvfence.apis.jsontext import dump, load

_GROWING_TEXT = frozenset(
    {"content", "text", "reasoning", "reasoning_content", "refusal", "arguments", "name", "thinking", "partial_json"}
)
_GROWING_LISTS = frozenset({"annotations", "citations"})
_REPEATED = frozenset({"role", "id", "type", "index"})
_FRAGMENT_OVERHEAD = 16


class _GrowingText(list[str]):
    """Fragments, joined once at the end: joining as they come would take quadratic time."""


class _Items(list[bytes]):
    """Arrays, held serialised: logprobs as objects take many times the memory."""


class _Indexed(dict[Any, Json]):
    """Objects that grow separately, by their `index`."""


class DeltaMerger:
    def __init__(self) -> None:
        self._total: Json = {}
        self.size = 0
        self.lossy = False
        """A field of a delta came in several pieces, and nothing says how they join."""

    def add(self, delta: Json) -> None:
        self._merge(self._total, delta, in_delta=False)

    def result(self) -> Json:
        total: Json = _materialised(self._total)
        return total

    def _merge(self, total: Json, delta: Json, in_delta: bool) -> None:
        for name, value in delta.items():
            kind = type(value)
            if kind is str and name in _GROWING_TEXT:
                self._add_text(self._slot(total, name, _GrowingText), name, value)
            elif kind is dict:
                self._merge(self._slot(total, name, dict), value, in_delta or name == "delta")
            elif kind is list and name in ("choices", "tool_calls", "blocks"):
                self._add_indexed(self._slot(total, name, _Indexed), value, in_delta or name == "blocks")
            elif kind is list:
                self._add_items(self._slot(total, name, _Items), value, in_delta and name not in _GROWING_LISTS)
            elif name not in total:
                total[name] = value
                self.size += len(name) + _FRAGMENT_OVERHEAD
            elif value is not None and value != "":
                is_repeat = name in _REPEATED and total[name] == value
                self.lossy |= in_delta and not is_repeat and total[name] not in (None, "")
                total[name] = value

    def _add_text(self, text: _GrowingText, name: str, fragment: str) -> None:
        # Some engines repeat a tool's whole name with each fragment of its arguments.
        if name != "name" or fragment != "".join(text):
            text.append(fragment)
            self.size += len(fragment) + _FRAGMENT_OVERHEAD

    def _add_items(self, arrays: _Items, items: list[Any], comes_whole: bool) -> None:
        if items:
            self.lossy |= comes_whole and bool(arrays)
            arrays.append(dump(items))
            self.size += len(arrays[-1]) + _FRAGMENT_OVERHEAD

    def _add_indexed(self, indexed: _Indexed, items: list[Json], in_delta: bool) -> None:
        for item in items:
            index = item.get("index")
            if index is None:
                # Without an index, an id marks the start of the next item.
                index = len(indexed) if item.get("id") else max(len(indexed) - 1, 0)
            self._merge(indexed.setdefault(index, {}), item, in_delta)

    def _slot(self, total: Json, name: str, kind: type) -> Any:
        slot = total.get(name)
        if type(slot) is not kind:
            self.lossy |= bool(_materialised(slot))
            slot = total[name] = kind()
        return slot


def _materialised(value: Any, is_bulk: bool = False) -> Any:
    """Log probabilities are only ever copied, so they are joined without being parsed again."""
    if isinstance(value, _GrowingText):
        return "".join(value)
    if isinstance(value, _Items):
        joined = b"[%b]" % b",".join([items[1:-1] for items in value])
        return Raw(joined) if is_bulk and value else load(joined)
    if isinstance(value, _Indexed):
        return [_materialised(value[index]) for index in sorted(value)]
    if isinstance(value, dict):
        return {name: _materialised(child, is_bulk or name == "logprobs") for name, child in value.items()}
    return value
