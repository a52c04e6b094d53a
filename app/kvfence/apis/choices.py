"""What chat completions and completions have in common: sampling fields, and answers made of `choices`."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import ClassVar

from kvfence.apis.base import Api, Fragment, Scrubber, StreamAssembler
from kvfence.apis.content import Json, TextSource
from kvfence.apis.deltas import DeltaMerger
from kvfence.apis.grammars import grammar_request
from kvfence.apis.jsontext import load_reply
from kvfence.apis.outlines import Outline, conforms
from kvfence.apis.padding import PADDING_OPTION
from kvfence.apis.prompts import Stops, TokenBias, TokenIds, is_batch
from kvfence.apis.shapes import (
    Flag,
    FreeForm,
    Integer,
    Label,
    ListOf,
    Number,
    Record,
    Shape,
    Text,
    tagged,
    typed,
)
from kvfence.apis.sse import Event, encode_event
from kvfence.apis.template_fields import TRUNCATION

MAX_CHOICES = 128
_IN_EVERY_CHUNK = ("id", "object", "created", "model", "system_fingerprint", "service_tier")
DONE = b"data: [DONE]\n\n"
ENDINGS = ("finish_reason", "stop_reason", "matched_stop", "weight_versions")
JSON_FORMATS = ("json_object", "json_schema")
_FAILED_ENDINGS = (None, "", "abort", "error", "content_filter")

OWN_TEXT = Text(TextSource.OWN)
NAMED_SCHEMA: Mapping[str, Shape] = MappingProxyType(
    {"name": OWN_TEXT, "description": OWN_TEXT, "schema": FreeForm(TextSource.OWN), "strict": Flag()}
)

SAMPLING: Mapping[str, Shape] = MappingProxyType(
    {
        "max_tokens": Integer(0),
        "n": Integer(1, MAX_CHOICES),
        "temperature": Number(0, 100),
        "top_p": Number(0, 1),
        "seed": Integer(),
        "stop": Stops(),
        "frequency_penalty": Number(-2, 2),
        "presence_penalty": Number(-2, 2),
        "logit_bias": TokenBias(),
        "response_format": tagged(
            "type",
            typed("text", {}),
            typed("json_object", {}),
            typed("json_schema", {"json_schema": Record(NAMED_SCHEMA)}, required=["json_schema"]),
            typed("structural_tag", dict.fromkeys(["structures", "triggers", "format"], FreeForm())),
        ),
        "stream": Flag(),
        "stream_options": Record(dict.fromkeys(["include_usage", "continuous_usage_stats", PADDING_OPTION], Flag())),
        "user": Label(),
        "safety_identifier": Label(),
        "echo": Flag(),
        # vLLM's extensions that act on this request alone.
        "top_k": Integer(-1),
        "min_p": Number(0, 1),
        "repetition_penalty": Number(0, 100),
        "min_tokens": Integer(0),
        "ignore_eos": Flag(),
        "stop_token_ids": TokenIds(),
        "allowed_token_ids": TokenIds(),
        "bad_words": ListOf(Label()),
        "include_stop_str_in_output": Flag(),
        "skip_special_tokens": Flag(),
        "spaces_between_special_tokens": Flag(),
        "include_reasoning": Flag(),
        "thinking_token_budget": Integer(-1),
        "prompt_logprobs": Integer(-1, 1024),
        "return_token_ids": Flag(),
        "return_tokens_as_token_ids": Flag(),
        "return_prompt_text": Flag(),
        "return_token_offsets": Flag(),
        "return_weight_versions": Flag(),
        "logprob_token_ids": TokenIds(),
        "length_penalty": Number(-100, 100),
        "watermarking": Flag(),
        "stream_interval": Integer(1),
        "repetition_detection": FreeForm(),
        **TRUNCATION,
        **dict.fromkeys(
            ["structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"], FreeForm()
        ),
    }
)


def _wants_usage(body: Json) -> bool:
    return bool(body.get("stream_options", {}).get("include_usage"))


def _choices_asked(body: Json) -> int:
    choices: int = body.get("n", 1)
    return choices * (len(body["prompt"]) if is_batch(body.get("prompt")) else 1)


def asks_for_json_grammar(body: Json) -> bool:
    """Whether the request asks for JSON through one of vLLM's own fields."""
    grammar = body.get("structured_outputs")
    return "guided_json" in body or (type(grammar) is dict and bool(grammar.get("json") or grammar.get("json_object")))


DeltaField = tuple[Hashable, Json, str, Callable[[Json], Json]]
"""A field of a streamed choice that may hold the next fragment of a text.

It is the text's key, the field's holder and name, and a function that builds a choice around such a holder.
"""


class ChoicesApi(Api):
    chunk_object: ClassVar[str]
    answer_object: ClassVar[str]
    choice_outline: ClassVar[Mapping[str, Outline]]

    @abstractmethod
    def delta_fields(self, choice: Json) -> list[DeltaField]: ...

    def repeated_fields(self, choice: Json) -> list[DeltaField]:
        """The fields that repeat the text of a delta field. They are restored too, but not counted as tokens."""
        return []

    @abstractmethod
    def whole_choice(self, summed: Json) -> Json:
        """Converts a choice's merged chunks into the form that a non-streamed reply has."""

    @abstractmethod
    def chunks_of(self, choice: Json) -> Iterator[Json]:
        """Splits a complete choice into streamed chunks."""

    def grammar_request(self, body: Json) -> Json | None:
        has_schema = body.get("response_format", {}).get("type") in ("json_schema", "structural_tag")
        return grammar_request(self, body, has_schema)

    def outbound(self, body: Json, wanted: Sequence[int]) -> Json:
        sent = dict(body)
        options = sent.pop("stream_options", {})
        if body.get("stream"):
            # The cache and the audit record need the usage, whether or not the client does.
            sent["stream_options"] = {**options, "include_usage": True}
        return sent

    def is_complete(self, answer: Json, sent: Json) -> bool:
        endings = [choice.get("finish_reason") for choice in answer["choices"]]
        return len(endings) >= _choices_asked(sent) and not any(end in _FAILED_ENDINGS for end in endings)

    def is_well_formed(self, answer: Json) -> bool:
        return conforms(answer, {"choices": [{"index": int, **self.choice_outline}]})

    def answers_in_json(self, body: Json) -> bool:
        return body.get("response_format", {}).get("type") in JSON_FORMATS or asks_for_json_grammar(body)

    def assembler(self, body: Json, scrub: Scrubber) -> StreamAssembler:
        return ChoicesAssembler(self, body, scrub)

    def fragments(self, event: Json) -> Iterator[Fragment]:
        for choice in event.get("choices") or ():
            index = choice.get("index", 0)
            for key, holder, field, choice_with in self.delta_fields(choice) + self.repeated_fields(choice):
                if type(holder.get(field)) is str:
                    yield Fragment(index, key, holder, field, partial(_chunk_with, event, index, field, choice_with))

    def groups_ended(self, event: Json) -> list[Hashable]:
        return [choice.get("index", 0) for choice in event.get("choices") or () if choice.get("finish_reason")]

    def replay(self, answer: Json, body: Json) -> bytes:
        head = {name: value for name, value in answer.items() if name not in ("choices", "usage")}
        head["object"] = self.chunk_object
        # The prompt's text or token ids are sent once, as the engine sends them.
        later = {name: head[name] for name in _IN_EVERY_CHUNK if name in head}
        parts = [part for choice in answer["choices"] for part in self.chunks_of(choice)]
        chunks = [{**(later if index else head), "choices": [part]} for index, part in enumerate(parts)]
        if _wants_usage(body) and answer.get("usage"):
            chunks.append({**later, "choices": [], "usage": answer["usage"]})
        return b"".join(map(encode_event, chunks)) + DONE


def _chunk_with(model_chunk: Json, index: int, field: str, choice_with: Callable[[Json], Json], text: str) -> Json:
    head: Json = {name: model_chunk[name] for name in ("id", "object", "created", "model") if name in model_chunk}
    return {
        **head,
        "choices": [{"index": index, **choice_with({field: text}), "finish_reason": None}],
    }


class ChoicesAssembler(StreamAssembler):
    def __init__(self, api: ChoicesApi, body: Json, scrub: Scrubber) -> None:
        self._api = api
        self._scrub = scrub
        self._unfinished = set[Hashable](range(_choices_asked(body)))
        self._wants_usage = _wants_usage(body)
        self._sum = DeltaMerger()

    def take(self, event: Event) -> bytes:
        if event.data is None:
            return event.raw
        if event.data.startswith(b"[DONE]"):
            self.ended = True
            return DONE
        chunk = load_reply(event.data)
        if chunk.get("error") or chunk.get("object") == "error" or event.name == b"error":
            self.error = chunk
            if chunk.get("usage"):
                self._note_usage(chunk["usage"], is_final=True)
            return b""
        changed = self._scrub(chunk)
        usage = chunk.pop("usage", None)
        for choice in chunk.get("choices") or ():
            if choice.get("finish_reason"):
                self._unfinished.discard(choice.get("index", 0))
            for _, holder, field, _ in self._api.delta_fields(choice):
                self._count(holder.get(field))
        self._assemble(chunk)
        if usage:
            self._note_usage(usage, is_final=not self._unfinished or not chunk.get("choices"))
            if self._wants_usage:
                chunk["usage"] = usage
            else:
                return encode_event(chunk) if chunk.get("choices") else b""
        return encode_event(chunk) if changed else event.raw

    def _note_usage(self, usage: Json, is_final: bool) -> None:
        """Some engines write zeros for counts that they gave before."""
        if not self.usage or usage.get("prompt_tokens") or usage.get("completion_tokens"):
            self.usage, self.usage_is_final = usage, is_final

    def last_event(self) -> Event | None:
        return None if self._unfinished else Event(DONE, b"[DONE]")

    def answer(self) -> Json:
        answer = self._sum.result()
        answer["object"] = self._api.answer_object
        answer["choices"] = [self._api.whole_choice(choice) for choice in answer.get("choices") or ()]
        if self.usage:
            answer["usage"] = self.usage
        return answer
