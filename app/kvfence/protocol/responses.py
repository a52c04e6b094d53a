"""OpenAI's Responses API, without its server-side state."""

from collections.abc import Sequence

from kvfence.errors import BadRequestError, RequestError
from kvfence.protocol import responses_stream
from kvfence.protocol.added_text import PINNED, described_with, refuse_around_added_text, refuse_own_system_turns
from kvfence.protocol.api import Api, Scrubber, Transcript, Usage, count
from kvfence.protocol.reading import Json
from kvfence.protocol.responses_fields import BODY
from kvfence.protocol.sse import encode_event
from kvfence.protocol.turns import final_question

_PRIVATE = frozenset({"user", "safety_identifier", "input_messages", "output_messages"})


class Responses(Api):
    route = "/v1/responses"
    summary = "Create a response"
    body = BODY

    def pin(self, body: Json, system_prompt: str) -> None:
        if body.get("instructions"):
            raise BadRequestError("system_prompt_pinned", f"{PINNED}. Send no instructions.", "instructions")
        items = [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
        refuse_own_system_turns(items, "input")
        refuse_around_added_text(body)
        # Not in `instructions`, which every response repeats.
        body["input"] = [{"role": "system", "content": system_prompt}, *items]

    def mark(self, sent: Json, marker: str) -> None:
        refuse_around_added_text(sent)
        sent["instructions"] = marker + sent.get("instructions", "")
        if tools := sent.get("tools"):
            sent["tools"] = [described_with(marker, tools[0]), *tools[1:]]

    def smallest_request(self, prompt: str) -> Json:
        return {"input": prompt, "max_output_tokens": 1, "temperature": 0}

    def question(self, body: Json) -> tuple[str, Json] | None:
        if isinstance(body["input"], str):
            return body["input"], {**body, "input": None}
        return final_question(body, "input")

    def outbound(self, body: Json, wanted: Sequence[int]) -> Json:
        return {**body, "store": False}

    def scrubber(self, body: Json) -> Scrubber:
        """A response repeats its request: what the gateway added to it, and the user, who is not in the cache key."""
        hidden, own = (
            self.hidden_fields(body) | _PRIVATE,
            {"instructions": body.get("instructions"), "tools": body.get("tools", [])},
        )

        def scrub(response: Json) -> bool:
            for name in hidden.intersection(response):
                del response[name]
            response.update(own)
            return True

        return scrub

    def is_complete(self, answer: Json, sent: Json) -> bool:
        ran_out = (answer.get("incomplete_details") or {}).get("reason") == "max_output_tokens"
        return bool(answer["output"]) and (answer["status"] == "completed" or ran_out)

    def spoken(self, answer: Json) -> list[str]:
        parts = [
            part
            for item in answer["output"]
            for part in (item, *(item.get("content") or ()), *(item.get("summary") or ()))
        ]
        return [
            str(part[name])
            for part in parts
            for name in ("text", "refusal", "name", "arguments", "input")
            if part.get(name)
        ]

    def usage(self, answer: Json) -> Usage:
        usage = answer.get("usage") or {}
        cached = (usage.get("input_tokens_details") or {}).get("cached_tokens")
        return Usage(count(usage.get("input_tokens")), count(usage.get("output_tokens")), count(cached))

    def transcript(self, body: Json) -> Transcript:
        return responses_stream.ResponseTranscript(self.scrubber(body))

    def replay(self, answer: Json, body: Json) -> bytes:
        return responses_stream.replay(answer)

    def error_event(self, error: RequestError) -> bytes:
        """The flat fields are the API's; `error` is what makes the SDKs raise."""
        body = self.error_body(error)
        return encode_event({**body["error"], **body, "type": "error"}, "error")
