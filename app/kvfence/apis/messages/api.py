"""Anthropic's Messages API, and its token counting route."""

from collections.abc import Hashable, Iterator
from types import MappingProxyType

from kvfence.apis.added_text import (
    PINNED,
    first_described_with,
    has_system_turn,
    mark_conversation,
    refuse_around_added_text,
    refuse_around_marker,
    refuse_own_system_turns,
    says_something,
)
from kvfence.apis.base import (
    CLIENT_SALTS,
    Api,
    Fragment,
    Scrubber,
    StreamAssembler,
    Usage,
    count,
    error_type,
    renew_call_ids,
)
from kvfence.apis.content import Json
from kvfence.apis.grammars import grammar_request
from kvfence.apis.jsontext import dump
from kvfence.apis.messages import stream
from kvfence.apis.messages.fields import BODY, COUNT_BODY
from kvfence.apis.messages.users import names_in
from kvfence.apis.outlines import conforms, has_text
from kvfence.apis.parts import final_question
from kvfence.apis.sse import encode_event
from kvfence.errors import BadRequestError, RequestError

_ERROR_TYPES = MappingProxyType({413: "request_too_large", 503: "overloaded_error", 504: "timeout_error"})
_FAILED_ENDINGS = (None, "", "refusal", "pause_turn", "abort", "error")


class _AnthropicApi(Api):
    unkeyed = frozenset({"stream", "stream_options", "metadata"})
    itemised = ("messages", "tools")
    naming = ("metadata", *CLIENT_SALTS)
    headers = MappingProxyType({"anthropic-version": "2023-06-01", "anthropic-beta": ""})

    def end_users(self, body: Json) -> list[str]:
        return names_in(name) if (name := body.get("metadata", {}).get("user_id")) else []

    def has_system_text(self, body: Json) -> bool:
        return says_something(body.get("system")) or has_system_turn(body["messages"])

    def pin(self, body: Json, system_prompt: str) -> None:
        if body.get("system"):
            raise BadRequestError("system_prompt_pinned", f"{PINNED}. Send no 'system'.", "system")
        refuse_own_system_turns(body["messages"], "messages")
        refuse_around_added_text(body)
        body["system"] = system_prompt

    def mark(self, sent: Json, marker: str) -> None:
        refuse_around_marker(sent)
        mark_conversation(sent, marker, "messages", "system")
        if tools := sent.get("tools"):
            sent["tools"] = first_described_with(marker, tools, "input_schema")

    def smallest_request(self, prompt: str) -> Json:
        return {"messages": [{"role": "user", "content": prompt}], "max_tokens": 1}

    def error_body(self, error: RequestError) -> Json:
        kind = _ERROR_TYPES.get(error.status) or error_type(error.status)
        return {"type": "error", "error": {"type": kind, "message": error.message}}


class Messages(_AnthropicApi):
    route = "/v1/messages"
    summary = "Create a message"
    body = BODY

    def question(self, body: Json) -> tuple[str, Json] | None:
        return final_question(body, "messages")

    def grammar_request(self, body: Json) -> Json | None:
        turns = [turn["content"] for turn in body["messages"] if type(turn) is dict and type(turn["content"]) is list]
        changes = [block.get("tool", {}) for blocks in turns for block in blocks if block["type"] == "tool_addition"]
        added = [change["definition"] for change in changes if "definition" in change]
        tools = {"tools": [*body.get("tools", ()), *added]} if added else {}
        return grammar_request(self, {**body, **tools}, has_schema=self.answers_in_json(body))

    def renew(self, answer: Json, body: Json, now: float) -> None:
        super().renew(answer, body, now)
        renew_call_ids([block for block in answer["content"] if block.get("type") == "tool_use"], "id")

    def is_complete(self, answer: Json, sent: Json) -> bool:
        return answer.get("stop_reason") not in _FAILED_ENDINGS

    def has_content(self, answer: Json) -> bool:
        return any(block.get("type") == "tool_use" or has_text(block.get("text")) for block in answer["content"])

    def is_well_formed(self, answer: Json) -> bool:
        block = {**dict.fromkeys(["text", "thinking", "signature", "name"], str), "input": dict}
        return conforms(answer, {"content": [block], "usage": dict})

    def generated_texts(self, answer: Json) -> list[str]:
        texts = [block.get(name) for block in answer["content"] for name in ("text", "thinking", "name")]
        inputs = [dump(block["input"]).decode() for block in answer["content"] if block.get("input")]
        return [text for text in (*texts, *inputs) if text]

    def answers_in_json(self, body: Json) -> bool:
        return "output_format" in body or "format" in body.get("output_config", ())

    def usage(self, answer: Json) -> Usage:
        """Adds cache reads and writes to the prompt tokens, since this API leaves them out of `input_tokens`."""
        usage = answer.get("usage") or {}
        fresh, cached = count(usage.get("input_tokens")), count(usage.get("cache_read_input_tokens"))
        prompt = (
            None if fresh is None else fresh + (cached or 0) + (count(usage.get("cache_creation_input_tokens")) or 0)
        )
        return Usage(prompt, count(usage.get("output_tokens")), cached)

    def assembler(self, body: Json, scrub: Scrubber) -> StreamAssembler:
        return stream.MessageAssembler(scrub)

    def fragments(self, event: Json) -> Iterator[Fragment]:
        return stream.fragments(event)

    def groups_ended(self, event: Json) -> list[Hashable]:
        is_signed = (event.get("delta") or {}).get("type") == "signature_delta"
        return [event["index"]] if is_signed or event.get("type") == "content_block_stop" else []

    def replay(self, answer: Json, body: Json) -> bytes:
        return stream.replay(answer)

    def error_event(self, error: RequestError) -> bytes:
        return encode_event(self.error_body(error), "error")


class CountTokens(_AnthropicApi):
    route = "/v1/messages/count_tokens"
    summary = "Count the tokens of a message"
    body = COUNT_BODY
    generates = fills_cache = False

    @property
    def fenced_as(self) -> str:
        return Messages.route

    def is_complete(self, answer: Json, sent: Json) -> bool:
        return count(answer["input_tokens"]) is not None

    def usage(self, answer: Json) -> Usage:
        return Usage(0, 0)
