"""Anthropic's Messages API, and its count of tokens."""

from types import MappingProxyType

import orjson

from kvfence.errors import BadRequestError, RequestError
from kvfence.protocol import messages_stream
from kvfence.protocol.added_text import (
    PINNED,
    described_with,
    prefixed,
    refuse_around_added_text,
    refuse_own_system_turns,
)
from kvfence.protocol.api import Api, Transcript, Usage, count, error_type
from kvfence.protocol.messages_fields import BODY, COUNT_BODY
from kvfence.protocol.reading import Json
from kvfence.protocol.sse import encode_event
from kvfence.protocol.turns import final_question

_ERROR_TYPES = MappingProxyType({413: "request_too_large", 503: "overloaded_error", 504: "timeout_error"})
_FAILED_ENDINGS = (None, "", "refusal", "pause_turn", "abort", "error")


class _AnthropicApi(Api):
    unkeyed = frozenset({"stream", "metadata"})
    headers = MappingProxyType({"anthropic-version": "2023-06-01", "anthropic-beta": ""})

    def end_user(self, body: Json) -> str | None:
        user: str | None = body.get("metadata", {}).get("user_id")
        return user

    def pin(self, body: Json, system_prompt: str) -> None:
        if body.get("system"):
            raise BadRequestError("system_prompt_pinned", f"{PINNED}. Send no 'system'.", "system")
        refuse_own_system_turns(body["messages"], "messages")
        refuse_around_added_text(body)
        body["system"] = system_prompt

    def mark(self, sent: Json, marker: str) -> None:
        refuse_around_added_text(sent)
        sent["system"] = prefixed(sent.get("system", ""), marker)
        if tools := sent.get("tools"):
            sent["tools"] = [described_with(marker, tools[0]), *tools[1:]]

    def smallest_request(self, prompt: str) -> Json:
        return {"messages": [{"role": "user", "content": prompt}], "max_tokens": 1, "temperature": 0}

    def error_body(self, error: RequestError) -> Json:
        kind = _ERROR_TYPES.get(error.status) or error_type(error.status)
        return {"type": "error", "error": {"type": kind, "message": error.message}}


class Messages(_AnthropicApi):
    route = "/v1/messages"
    summary = "Create a message"
    body = BODY

    def question(self, body: Json) -> tuple[str, Json] | None:
        return final_question(body, "messages")

    def is_complete(self, answer: Json, sent: Json) -> bool:
        return answer.get("stop_reason") not in _FAILED_ENDINGS

    def spoken(self, answer: Json) -> list[str]:
        said = [
            block[name]
            for block in answer["content"]
            for name in ("text", "thinking", "name", "input")
            if block.get(name)
        ]
        return [text if type(text) is str else orjson.dumps(text).decode() for text in said]

    def usage(self, answer: Json) -> Usage:
        """Here `input_tokens` leaves out those that were read from a cache, or written to one."""
        usage = answer.get("usage") or {}
        fresh, cached = count(usage.get("input_tokens")), count(usage.get("cache_read_input_tokens"))
        prompt = (
            None if fresh is None else fresh + (cached or 0) + (count(usage.get("cache_creation_input_tokens")) or 0)
        )
        return Usage(prompt, count(usage.get("output_tokens")), cached)

    def transcript(self, body: Json) -> Transcript:
        return messages_stream.MessageTranscript(self.scrubber(body))

    def replay(self, answer: Json, body: Json) -> bytes:
        return messages_stream.replay(answer)

    def error_event(self, error: RequestError) -> bytes:
        return encode_event(self.error_body(error), "error")


class CountTokens(_AnthropicApi):
    route = "/v1/messages/count_tokens"
    summary = "Count the tokens of a message"
    body = COUNT_BODY
    generates = False

    @property
    def fenced_as(self) -> str:
        return Messages.route

    def is_complete(self, answer: Json, sent: Json) -> bool:
        return count(answer["input_tokens"]) is not None

    def usage(self, answer: Json) -> Usage:
        return Usage(0, 0)
