"""The shapes of raw prompts, token ids and stop strings."""

from typing import Any

from kvfence.apis.content import FieldRef, Json, RequestContent, TextSource
from kvfence.apis.shapes import Either, Label, ListOf, Shape, Text, invalid

MAX_BATCH = 2048


class TokenIds(Shape):
    def __init__(self, in_prompt: bool = False) -> None:
        self.in_prompt = in_prompt

    def visit(self, ref: FieldRef, content: RequestContent) -> None:
        ids = ref.holder[ref.key]
        if type(ids) is not list or not _are_token_ids(ids):
            invalid(ref, "an array of token ids")
        if self.in_prompt:
            content.token_ids += len(ids)

    def schema(self) -> Json:
        return {"type": "array", "items": {"type": "integer", "minimum": 0}}


def _are_token_ids(ids: list[Any]) -> bool:
    return not ids or (set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < 2**32)


class RawPrompts(Shape):
    """A text, a list of token ids, or a batch of either."""

    def __init__(self) -> None:
        self._one = Either({str: Text(TextSource.RAW), list: TokenIds(in_prompt=True)})
        self._batch = ListOf(self._one, fewest=1, most=MAX_BATCH)

    def visit(self, ref: FieldRef, content: RequestContent) -> None:
        (self._batch if is_batch(ref.holder[ref.key]) else self._one).visit(ref, content)

    def schema(self) -> Json:
        return {"anyOf": [self._one.schema(), self._batch.schema()]}


def is_batch(prompt: Any) -> bool:
    return type(prompt) is list and not (prompt and type(prompt[0]) is int)


class Stops(Either):
    def __init__(self) -> None:
        super().__init__({str: Label(), list: ListOf(Label(), most=1024)})

    def visit(self, ref: FieldRef, content: RequestContent) -> None:
        super().visit(ref, content)
        content.stops.append(ref)


class TokenBias(Shape):
    def visit(self, ref: FieldRef, content: RequestContent) -> None:
        bias = ref.holder[ref.key]
        if type(bias) is not dict or not all(k.isdecimal() and type(v) in (int, float) for k, v in bias.items()):
            invalid(ref, "an object that maps token ids to numbers")
        ref.holder[ref.key] = dict(sorted(bias.items()))

    def schema(self) -> Json:
        return {"type": "object", "additionalProperties": {"type": "number"}}
