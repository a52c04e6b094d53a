"""OpenAI's embeddings, cached input by input."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate, pairwise
from types import MappingProxyType
from typing import Any

from kvfence.apis.base import Body, VerbatimApi
from kvfence.apis.chat.fields import MESSAGES
from kvfence.apis.content import FieldRef, Json, RequestContent
from kvfence.apis.jsontext import dump, load_reply
from kvfence.apis.prompts import MAX_BATCH, RawPrompts, is_batch
from kvfence.apis.shapes import Flag, Integer, Label, ListOf, OneOf, Shape, missing
from kvfence.apis.template_fields import TEMPLATE, TRUNCATION

POOLING: Mapping[str, Shape] = MappingProxyType(
    {**TRUNCATION, "padding": Label(16), "use_activation": Flag(), "user": Label(), "safety_identifier": Label()}
)


def _turn_depth(value: object) -> int:
    """1 for a conversation, 2 for a batch of them, and 0 for anything else."""
    for depth in (1, 2):
        value = value[0] if type(value) is list and value else None
        if type(value) is dict:
            return depth
    return 0


class _Conversations(Shape):
    """A conversation, a batch of them, or else what `otherwise` takes."""

    def __init__(self, otherwise: Shape) -> None:
        self.by_depth = (otherwise, MESSAGES, ListOf(MESSAGES, most=MAX_BATCH))

    def visit(self, ref: FieldRef, content: RequestContent) -> None:
        self.by_depth[_turn_depth(ref.holder[ref.key])].visit(ref, content)

    def schema(self) -> Json:
        return {"anyOf": [shape.schema() for shape in dict.fromkeys(self.by_depth)]}


class _EmbeddingsBody(Body):
    def visit(self, ref: FieldRef, content: RequestContent) -> None:
        super().visit(ref, content)
        if ref.holder[ref.key].keys().isdisjoint(("input", "messages")):
            missing("input")


def _is_conversation(body: Json) -> bool:
    """Whether the input is one or more conversations, which are cached whole, as one unit."""
    return "messages" in body or _turn_depth(body["input"]) > 0


def _inputs(body: Json) -> list[Any]:
    return body["input"] if is_batch(body["input"]) else [body["input"]]


class Embeddings(VerbatimApi):
    route = "/v1/embeddings"
    summary = "Create embeddings"
    has_units = True
    body = _EmbeddingsBody(
        {
            "input": _Conversations(RawPrompts()),
            "messages": _Conversations(MESSAGES),
            # vLLM's `bytes` formats are not JSON, so they could be neither split nor stored.
            "encoding_format": OneOf("float", "base64"),
            "embed_dtype": Label(16),
            "endianness": Label(16),
            "dimensions": Integer(1),
            **TEMPLATE,
            **POOLING,
        },
        required=[],
    )

    def smallest_request(self, prompt: str) -> Json:
        return {"input": prompt}

    def units(self, body: Json) -> list[Json]:
        if _is_conversation(body):
            return [body]
        # The other fields may be large, so each unit has their digest in place of a copy.
        shared = hashlib.sha256(dump({**body, "input": None})).hexdigest()
        return [{"shared": shared, "input": one} for one in _inputs(body)]

    def outbound(self, body: Json, wanted: Sequence[int]) -> Json:
        if _is_conversation(body) or len(wanted) == len(inputs := _inputs(body)):
            return dict(body)
        return {**body, "input": [inputs[index] for index in wanted]}

    def bulk_fields(self, body: Json) -> Collection[str]:
        return ("embedding",)

    def split(self, answer: Json, sent: Json) -> list[Json]:
        if _is_conversation(sent):
            return [{**answer, "usage": {"prompt_tokens": self.usage(answer).prompt_tokens or 0}}]
        inputs, data = _inputs(sent), sorted(answer["data"], key=lambda item: item["index"])
        if [item["index"] for item in data] != list(range(len(inputs))):
            raise ValueError("not one embedding for each input")
        shares = _apportion(self.usage(answer).prompt_tokens or 0, [len(one) or 1 for one in inputs])
        return [
            {**answer, "data": [item], "usage": {"prompt_tokens": share}}
            for item, share in zip(data, shares, strict=True)
        ]

    def join(self, answers: Sequence[bytes], body: Json) -> Json:
        units = [load_reply(answer, self.bulk_fields(body)) for answer in answers]
        tokens = sum(unit["usage"]["prompt_tokens"] for unit in units)
        items = [item for unit in units for item in unit["data"]]
        data = [{**item, "index": index} for index, item in enumerate(items)]
        return {**units[0], "data": data, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}

    def is_complete(self, answer: Json, sent: Json) -> bool:
        return all(item.get("embedding") for item in answer["data"])


def _apportion(total: int, weights: list[int]) -> list[int]:
    """Splits a batch's token count, the only count that the engine gives, into shares that add up to it exactly."""
    whole = sum(weights)
    marks = [total * reached // whole for reached in accumulate(weights, initial=0)]
    return [end - start for start, end in pairwise(marks)]
