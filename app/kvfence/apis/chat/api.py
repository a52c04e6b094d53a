"""OpenAI's chat completions."""

from collections.abc import Iterator
from types import MappingProxyType

from kvfence.apis.added_text import (
    REASONING,
    first_described_with,
    has_system_turn,
    mark_conversation,
    mark_description,
    refuse_around_added_text,
    refuse_around_marker,
    refuse_own_system_turns,
)
from kvfence.apis.base import FEWEST_REASONING_TOKENS, renew_call_ids
from kvfence.apis.chat.fields import BODY
from kvfence.apis.choices import ENDINGS, ChoicesApi, DeltaField
from kvfence.apis.content import Json, parsed
from kvfence.apis.outlines import has_text
from kvfence.apis.parts import final_question

_TEXTS = ("content", "refusal", *REASONING)
_DETAIL_TEXTS = ("text", "summary")
_DETAIL_LABELS = ("type", "index", "id", "format")
_CALL = MappingProxyType({"name": str, "arguments": str, "input": str})
_CALL_TEXTS = (("function", "name"), ("function", "arguments"), ("custom", "name"), ("custom", "input"))


class Chat(ChoicesApi):
    route = "/v1/chat/completions"
    summary = "Create a chat completion"
    chunk_object = "chat.completion.chunk"
    answer_object = "chat.completion"
    body = BODY
    itemised = ("messages", "tools")
    choice_outline = MappingProxyType(
        {
            "message": {
                **dict.fromkeys(_TEXTS, str),
                "function_call": {**_CALL},
                "tool_calls": [{"function": {**_CALL}, "custom": {**_CALL}}],
            }
        }
    )

    def has_system_text(self, body: Json) -> bool:
        return has_system_turn(body["messages"])

    def pin(self, body: Json, system_prompt: str) -> None:
        refuse_own_system_turns(body["messages"], "messages")
        refuse_around_added_text(body)
        body["messages"] = [{"role": "system", "content": system_prompt}, *body["messages"]]

    def mark(self, sent: Json, marker: str) -> None:
        refuse_around_marker(sent)
        mark_conversation(sent, marker, "messages")
        if tools := sent.get("tools"):
            first = parsed(tools[0])
            kind = "function" if "function" in first else "custom"
            sent["tools"] = [{**first, kind: mark_description(marker, first[kind])}, *tools[1:]]
        if functions := sent.get("functions"):
            sent["functions"] = first_described_with(marker, functions, "name")

    def question(self, body: Json) -> tuple[str, Json] | None:
        return final_question(body, "messages")

    def smallest_request(self, prompt: str) -> Json:
        return {"messages": [{"role": "user", "content": prompt}], "max_tokens": 1}

    def for_reasoning_model(self, smallest: Json) -> Json:
        rest = {name: value for name, value in smallest.items() if name != "max_tokens"}
        return {**rest, "max_completion_tokens": FEWEST_REASONING_TOKENS}

    def renew(self, answer: Json, body: Json, now: float) -> None:
        super().renew(answer, body, now)
        for choice in answer["choices"]:
            calls = choice["message"].get("tool_calls") or []
            # A detail of the reasoning may name the call that it belongs to.
            ids = [call.get("id") for call in calls]
            renew_call_ids([*calls, *(one for one in _details(choice["message"]) if one.get("id") in ids)], "id")

    def has_content(self, answer: Json) -> bool:
        fields = ("content", "refusal", "tool_calls", "function_call")
        return all(any(has_text(choice["message"].get(name)) for name in fields) for choice in answer["choices"])

    def generated_texts(self, answer: Json) -> list[str]:
        texts: list[str | None] = []
        for choice in answer["choices"]:
            message = choice["message"]
            calls = [call.get("function") or call.get("custom") for call in message.get("tool_calls") or ()]
            texts += map(message.get, _TEXTS)
            texts += [call.get(name) for call in (message.get("function_call"), *calls) if call for name in _CALL]
        return [text for text in texts if text]

    def delta_fields(self, choice: Json) -> list[DeltaField]:
        delta = choice.get("delta") or {}
        fields: list[DeltaField] = [(name, delta, name, _with_delta) for name in _TEXTS if name in delta]
        if called := delta.get("function_call"):
            fields.append(("call", called, "arguments", lambda text: _with_delta({"function_call": text})))
        for call in delta.get("tool_calls") or ():
            fields += [_growing_call(call, kind, field) for kind, field in _CALL_TEXTS if call.get(kind)]
        return fields

    def repeated_fields(self, choice: Json) -> list[DeltaField]:
        details = _details(choice.get("delta") or {})
        return [_growing_detail(detail, field) for detail in details for field in _DETAIL_TEXTS if field in detail]

    def whole_choice(self, summed: Json) -> Json:
        message = {"role": "assistant", "content": None, **(summed.pop("delta", None) or {})}
        for call in message.get("tool_calls") or ():
            call.pop("index", None)
            message["content"] = message["content"] or None
        return {"index": 0, "message": message, "logprobs": None, **summed}

    def chunks_of(self, choice: Json) -> Iterator[Json]:
        rest = {name: value for name, value in choice.items() if name not in ("message", *ENDINGS)}
        blank = {"index": choice.get("index", 0), "finish_reason": None}
        said = {name: value for name, value in choice["message"].items() if value not in (None, [])}
        calls = said.pop("tool_calls", None) or ()
        yield {**blank, "delta": {name: said.pop(name) for name in ("role", *REASONING) if name in said}}
        yield {**blank, **rest, "delta": said}
        for index, call in enumerate(calls):
            yield {**blank, "delta": {"tool_calls": [{**call, "index": index}]}}
        yield {**blank, "delta": {}, **{name: choice[name] for name in ENDINGS if name in choice}}


def _with_delta(delta: Json) -> Json:
    return {"delta": delta}


def _details(said: Json) -> list[Json]:
    details = said.get("reasoning_details")
    return [detail for detail in details if type(detail) is dict] if type(details) is list else []


def _growing_detail(detail: Json, field: str) -> DeltaField:
    labels = {name: detail[name] for name in _DETAIL_LABELS if name in detail}
    key = (detail.get("index"), "reasoning_details", field)
    return key, detail, field, lambda text: _with_delta({"reasoning_details": [{**labels, **text}]})


def _growing_call(call: Json, kind: str, field: str) -> DeltaField:
    index = call.get("index")
    return (
        (index, kind, field),
        call[kind],
        field,
        lambda text: _with_delta({"tool_calls": [{"index": index, kind: text}]}),
    )
