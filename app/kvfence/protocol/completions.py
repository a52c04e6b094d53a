"""OpenAI's completions, whose prompt is the client's own template."""

from collections.abc import Iterator

from kvfence.protocol.api import Body
from kvfence.protocol.choices import MAX_CHOICES, SAMPLING, ChoicesApi
from kvfence.protocol.prompts import RawPrompts
from kvfence.protocol.reading import Json, Voice
from kvfence.protocol.shapes import Integer, Text


class Completions(ChoicesApi):
    route = "/v1/completions"
    summary = "Create a completion"
    chunk_object = answer_object = "text_completion"
    body = Body(
        {
            "prompt": RawPrompts(),
            "suffix": Text(Voice.RAW),
            "best_of": Integer(1, MAX_CHOICES),
            "logprobs": Integer(-1, 1024),
            **SAMPLING,
        },
        required=["prompt"],
        # To vLLM, null means no limit, and absent means 16.
        nullable=["max_tokens"],
    )

    def spoken(self, answer: Json) -> list[str]:
        return [str(choice["text"]) for choice in answer["choices"]]

    def whole_choice(self, summed: Json) -> Json:
        return {"index": 0, "text": "", "logprobs": None, **summed}

    def chunks_of(self, choice: Json) -> Iterator[Json]:
        yield choice
