"""The shapes of raw prompts, token ids and stop strings."""

from typing import Any

from kvfence.protocol.reading import Json, Reading, Spot, Voice
from kvfence.protocol.shapes import Either, Label, ListOf, Shape, Text, invalid

MAX_BATCH = 2048


class TokenIds(Shape):
    def __init__(self, in_prompt: bool = False) -> None:
        self.in_prompt = in_prompt

    def visit(self, spot: Spot, reading: Reading) -> None:
        ids = spot.holder[spot.key]
        if type(ids) is not list or not all(type(token) is int and 0 <= token < 2**32 for token in ids):
            invalid(spot, "an array of token ids")
        if self.in_prompt:
            reading.token_ids += len(ids)

    def schema(self) -> Json:
        return {"type": "array", "items": {"type": "integer", "minimum": 0}}


class RawPrompts(Shape):
    """A text, a list of token ids, or a batch of either."""

    def __init__(self) -> None:
        self._one = Either({str: Text(Voice.RAW), list: TokenIds(in_prompt=True)})
        self._batch = ListOf(self._one, fewest=1, most=MAX_BATCH)

    def visit(self, spot: Spot, reading: Reading) -> None:
        (self._batch if is_batch(spot.holder[spot.key]) else self._one).visit(spot, reading)

    def schema(self) -> Json:
        return {"anyOf": [self._one.schema(), self._batch.schema()]}


def is_batch(prompt: Any) -> bool:
    return type(prompt) is list and not (prompt and type(prompt[0]) is int)


class Stops(Either):
    def __init__(self) -> None:
        super().__init__({str: Label(), list: ListOf(Label(), most=1024)})

    def visit(self, spot: Spot, reading: Reading) -> None:
        super().visit(spot, reading)
        reading.stops.append(spot)


class TokenBias(Shape):
    def visit(self, spot: Spot, reading: Reading) -> None:
        bias = spot.holder[spot.key]
        if type(bias) is not dict or not all(k.isdecimal() and type(v) in (int, float) for k, v in bias.items()):
            invalid(spot, "an object that maps token ids to numbers")
        spot.holder[spot.key] = dict(sorted(bias.items()))

    def schema(self) -> Json:
        return {"type": "object", "additionalProperties": {"type": "number"}}
