"""OpenAI's embeddings, cached input by input."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import orjson

from kvfence.protocol.api import Api, Body, Usage
from kvfence.protocol.prompts import RawPrompts, is_batch
from kvfence.protocol.reading import Json
from kvfence.protocol.shapes import Integer, Label, OneOf


def _inputs(body: Json) -> list[Any]:
    return body["input"] if is_batch(body["input"]) else [body["input"]]


class Embeddings(Api):
    route = "/v1/embeddings"
    summary = "Create embeddings"
    generates = False
    body = Body(
        {
            "input": RawPrompts(),
            "encoding_format": OneOf("float", "base64"),
            "dimensions": Integer(1),
            "user": Label(),
            "safety_identifier": Label(),
        },
        required=["input"],
    )

    def pin(self, body: Json, system_prompt: str) -> None:
        """An embedding follows no instructions."""

    def mark(self, sent: Json, marker: str) -> None:
        """A marker would change the vector, so an engine with no salt gets embeddings unfenced."""

    def smallest_request(self, prompt: str) -> Json:
        return {"input": prompt}

    def units(self, body: Json) -> list[Json]:
        return [{**body, "input": one} for one in _inputs(body)]

    def outbound(self, body: Json, wanted: Sequence[int]) -> Json:
        inputs = _inputs(body)
        return dict(body) if len(wanted) == len(inputs) else {**body, "input": [inputs[index] for index in wanted]}

    def split(self, answer: Json, sent: Json) -> list[Json]:
        inputs, data = _inputs(sent), sorted(answer["data"], key=lambda item: item["index"])
        if [item["index"] for item in data] != list(range(len(inputs))):
            raise ValueError("not one embedding for each input")
        shares = _apportion(self.usage(answer).prompt_tokens or 0, [len(one) or 1 for one in inputs])
        return [
            {**answer, "data": [item], "usage": {"prompt_tokens": share}}
            for item, share in zip(data, shares, strict=True)
        ]

    def join(self, answers: Sequence[bytes]) -> tuple[bytes, Usage]:
        # Input by input, so that a large batch never holds the interpreter for long.
        tokens, data = 0, []
        for index, answer in enumerate(map(orjson.loads, answers)):
            tokens += answer["usage"]["prompt_tokens"]
            data.append(orjson.Fragment(orjson.dumps({**answer["data"][0], "index": index})))
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return orjson.dumps({**orjson.loads(answers[0]), "data": data, "usage": usage}), Usage(tokens)

    def is_complete(self, answer: Json, sent: Json) -> bool:
        return all(item.get("embedding") for item in answer["data"])


def _apportion(total: int, weights: list[int]) -> list[int]:
    """The engine counts tokens for the whole batch only. The shares add up to its count exactly."""
    whole = sum(weights)
    marks = [total * reached // whole for reached in accumulate(weights, initial=0)]
    return [end - start for start, end in pairwise(marks)]
