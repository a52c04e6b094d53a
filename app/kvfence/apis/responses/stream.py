"""Assembles a Responses API stream into a response, and replays a response as a stream."""

from collections.abc import Iterator

from kvfence.apis.base import Fragment, Scrubber, StreamAssembler
from kvfence.apis.content import Json
from kvfence.apis.jsontext import load_reply
from kvfence.apis.padding import PADDING_FIELD
from kvfence.apis.sse import Event, encode_event

_ENDINGS = ("response.completed", "response.incomplete")
_PART_TEXTS = {"output_text": "text", "refusal": "refusal", "reasoning_text": "text"}
_CALL_TEXTS = {
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}

Step = tuple[str, Json]


class ResponseAssembler(StreamAssembler):
    """Merges no deltas, since the last event holds the whole response."""

    def __init__(self, scrub: Scrubber) -> None:
        self._scrub = scrub
        self._response: Json = {}

    def take(self, event: Event) -> bytes:
        if event.data is None or event.data.startswith(b"[DONE]"):
            return event.raw if event.data is None else b""
        payload = load_reply(event.data)
        kind, response = payload.get("type"), payload.get("response")
        if kind in ("error", "response.failed") or payload.get("error"):
            self.error = report = response or payload
            self.usage, self.usage_is_final = report.get("usage"), True
            return b""
        self._count(payload.get("delta"))
        if kind in _ENDINGS:
            self.ended = self.usage_is_final = True
            self._response, self.usage, self.size = response, response.get("usage"), len(event.data)
        was_padded = payload.pop(PADDING_FIELD, None) is not None
        return encode_event(payload, kind) if (response and self._scrub(response)) or was_padded else event.raw

    def answer(self) -> Json:
        return self._response


def fragments(event: Json) -> Iterator[Fragment]:
    if type(event.get("delta")) is str:
        key = tuple(event.get(name) for name in ("type", "content_index", "summary_index", "command_index"))
        bare = {**event, **({"logprobs": []} if "logprobs" in event else {})}
        in_json = event["type"].endswith("arguments.delta")
        yield Fragment(event.get("output_index"), key, event, "delta", lambda text: {**bare, "delta": text}, in_json)


def replay(response: Json) -> bytes:
    opening: Json = {**response, "status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    steps: list[Step] = [("created", {"response": opening}), ("in_progress", {"response": opening})]
    for index, item in enumerate(response["output"]):
        steps += [(kind, {"output_index": index, **fields}) for kind, fields in _item_steps(item)]
    # The SDKs' helpers wait for this event, so it is sent, as in vLLM, even for a response that ran out of tokens.
    steps.append(("completed", {"response": response}))
    return b"".join(
        encode_event({"type": f"response.{kind}", "sequence_number": number, **fields}, f"response.{kind}")
        for number, (kind, fields) in enumerate(steps)
    )


def _item_steps(item: Json) -> Iterator[Step]:
    texts = _CALL_TEXTS.get(item.get("type", ""), ())[1:]
    delta_field = {name: type(item[name])() for name in ("content", "summary", *texts) if item.get(name)}
    yield "output_item.added", {"item": {**item, **delta_field, "status": "in_progress"}}
    where = {"item_id": item.get("id")}
    for index, part in enumerate(item.get("summary") or ()):
        yield from _part_steps(
            "reasoning_summary_part", "reasoning_summary_text", "text", part, {**where, "summary_index": index}
        )
    for index, part in enumerate(item.get("content") or ()):
        if field := _PART_TEXTS.get(part.get("type")):
            yield from _part_steps("content_part", part["type"], field, part, {**where, "content_index": index})
    if item.get("type") in _CALL_TEXTS:
        kind, field = _CALL_TEXTS[item["type"]]
        yield from _text_steps(kind, field, item.get(field, ""), {**where, "name": item.get("name")})
    yield "output_item.done", {"item": item}


def _part_steps(kind: str, text_kind: str, field: str, part: Json, where: Json) -> Iterator[Step]:
    yield f"{kind}.added", {**where, "part": {**part, field: ""}}
    logprobs = {"logprobs": part.get("logprobs") or []} if text_kind == "output_text" else {}
    yield from _text_steps(text_kind, field, part.get(field, ""), {**where, **logprobs})
    yield f"{kind}.done", {**where, "part": part}


def _text_steps(kind: str, field: str, text: str, where: Json) -> Iterator[Step]:
    yield f"{kind}.delta", {**where, "delta": text}
    yield f"{kind}.done", {**where, field: text}
