"""OpenAI's Responses API, without its server-side state."""

from collections.abc import Hashable, Iterator, Sequence

from kvfence.apis.added_text import (
    PINNED,
    first_described_with,
    has_system_turn,
    mark_conversation,
    refuse_around_added_text,
    refuse_around_marker,
    refuse_open_last_item,
    refuse_own_system_turns,
    says_something,
)
from kvfence.apis.base import (
    FEWEST_REASONING_TOKENS,
    Api,
    Fragment,
    Scrubber,
    StreamAssembler,
    Usage,
    count,
    renew_call_ids,
)
from kvfence.apis.choices import JSON_FORMATS, asks_for_json_grammar
from kvfence.apis.content import Json
from kvfence.apis.grammars import grammar_request
from kvfence.apis.jsontext import dump
from kvfence.apis.outlines import conforms, has_text
from kvfence.apis.parts import final_question
from kvfence.apis.responses import stream
from kvfence.apis.responses.fields import BODY
from kvfence.apis.sse import encode_event
from kvfence.errors import BadRequestError, RequestError

_GENERATED_FIELDS = ("text", "refusal", "name", "arguments", "input", "action", "actions", "operation")
_PRIVATE = frozenset({"user", "safety_identifier"})


class Responses(Api):
    route = "/v1/responses"
    summary = "Create a response"
    body = BODY
    itemised = ("input", "tools")
    unkeyed = Api.unkeyed | {"metadata"}

    def key_of(self, field: str, item: Json) -> bytes:
        return super().key_of(field, _without_own_id(item) if field == "input" else item)

    def has_system_text(self, body: Json) -> bool:
        return says_something(body.get("instructions")) or has_system_turn(body["input"])

    def pin(self, body: Json, system_prompt: str) -> None:
        if body.get("instructions"):
            raise BadRequestError("system_prompt_pinned", f"{PINNED}. Send no instructions.", "instructions")
        items = [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
        refuse_own_system_turns(items, "input")
        refuse_around_added_text(body)
        refuse_open_last_item(items)
        # The prompt does not go in `instructions`, which every response echoes.
        body["input"] = [{"role": "system", "content": system_prompt}, *items]

    def mark(self, sent: Json, marker: str) -> None:
        refuse_around_marker(sent)
        refuse_open_last_item(sent["input"])
        mark_conversation(sent, marker, "input", "instructions", _text_part)
        if tools := sent.get("tools"):
            sent["tools"] = first_described_with(marker, tools, "name")

    def smallest_request(self, prompt: str) -> Json:
        return {"input": prompt, "max_output_tokens": 1}

    def for_reasoning_model(self, smallest: Json) -> Json:
        return {**smallest, "max_output_tokens": FEWEST_REASONING_TOKENS}

    def question(self, body: Json) -> tuple[str, Json] | None:
        if isinstance(body["input"], str):
            return body["input"], {**body, "input": None}
        return final_question(body, "input")

    def grammar_request(self, body: Json) -> Json | None:
        return grammar_request(self, body, body.get("text", {}).get("format", {}).get("type") == "json_schema")

    def outbound(self, body: Json, wanted: Sequence[int]) -> Json:
        return {**body, "store": False}

    def scrubber(self, body: Json) -> Scrubber:
        """A response echoes its request, so this hides the gateway's additions and resets the unkeyed fields."""
        hidden = self.hidden_fields(body) | _PRIVATE
        own = {"instructions": body.get("instructions"), "tools": body.get("tools", [])}
        own |= {"metadata": body["metadata"]} if "metadata" in body else {}

        def scrub(response: Json) -> bool:
            for name in hidden.intersection(response):
                del response[name]
            response.update(own)
            return True

        return scrub

    def renew(self, answer: Json, body: Json, now: float) -> None:
        super().renew(answer, body, now)
        for item in answer["output"]:
            super().renew(item, body, now)
        renew_call_ids(answer["output"], "call_id")
        self.scrubber(body)(answer)

    def is_complete(self, answer: Json, sent: Json) -> bool:
        ran_out = (answer.get("incomplete_details") or {}).get("reason") == "max_output_tokens"
        return bool(answer["output"]) and (answer["status"] == "completed" or ran_out)

    def has_content(self, answer: Json) -> bool:
        parts = [
            part for item in answer["output"] if item.get("type") == "message" for part in item.get("content") or ()
        ]
        has_call = any(item.get("call_id") for item in answer["output"])
        return has_call or any(has_text(part.get("text") or part.get("refusal")) for part in parts)

    def is_well_formed(self, answer: Json) -> bool:
        part = {"type": str, "text": str, "refusal": str}
        item = {"type": str, "name": str, "input": str, "content": [part], "summary": [part]}
        calls = [one for one in answer["output"] if one.get("type") == "function_call"]
        return conforms(answer, {"output": [item]}) and conforms(calls, [{"arguments": str}])

    def generated_texts(self, answer: Json) -> list[str]:
        parts = [
            part
            for item in answer["output"]
            for part in (item, *(item.get("content") or ()), *(item.get("summary") or ()))
        ]
        generated = [part[name] for part in parts for name in _GENERATED_FIELDS if part.get(name)]
        return [text if type(text) is str else dump(text).decode() for text in generated]

    def answers_in_json(self, body: Json) -> bool:
        return body.get("text", {}).get("format", {}).get("type") in JSON_FORMATS or asks_for_json_grammar(body)

    def usage(self, answer: Json) -> Usage:
        usage = answer.get("usage") or {}
        cached = (usage.get("input_tokens_details") or {}).get("cached_tokens")
        return Usage(count(usage.get("input_tokens")), count(usage.get("output_tokens")), count(cached))

    def assembler(self, body: Json, scrub: Scrubber) -> StreamAssembler:
        return stream.ResponseAssembler(scrub)

    def fragments(self, event: Json) -> Iterator[Fragment]:
        return stream.fragments(event)

    def groups_ended(self, event: Json) -> list[Hashable]:
        return [event.get("output_index")] if event.get("type", "").endswith(".done") else []

    def replay(self, answer: Json, body: Json) -> bytes:
        return stream.replay(answer)

    def error_event(self, error: RequestError) -> bytes:
        """Has both the flat fields that the API defines and the `error` object that makes the SDKs raise."""
        body = self.error_body(error)
        return encode_event({**body["error"], **body, "type": "error"}, "error")


def _text_part(role: str, text: str) -> Json:
    if role == "assistant":
        return {"type": "output_text", "text": text, "annotations": []}
    return {"type": "input_text", "text": text}


def _without_own_id(item: Json) -> Json:
    """Drops an item's id, which is new in every cache hit. A tool output keeps its id, which may name its call."""
    if "id" not in item or item.get("type", "").endswith("_output"):
        return item
    return {name: value for name, value in item.items() if name != "id"}
