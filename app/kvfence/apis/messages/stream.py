"""Assembles a Messages API stream into a message, and replays a message as a stream."""

from collections.abc import Iterator
from functools import partial
from types import MappingProxyType

from kvfence.apis.base import Fragment, Scrubber, StreamAssembler
from kvfence.apis.content import Json
from kvfence.apis.deltas import DeltaMerger
from kvfence.apis.jsontext import dump, load, load_reply
from kvfence.apis.sse import Event, encode_event

_ENDING = ("stop_reason", "stop_sequence")
_PROMPT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_DELTA_TYPES = MappingProxyType(
    {"text": "text_delta", "thinking": "thinking_delta", "partial_json": "input_json_delta"}
)


class MessageAssembler(StreamAssembler):
    def __init__(self, scrub: Scrubber) -> None:
        self._scrub = scrub
        self._message: Json = {}
        self._sum = DeltaMerger()

    def take(self, event: Event) -> bytes:
        if event.data is None or event.data.startswith(b"[DONE]"):
            return event.raw if event.data is None else b""
        payload = load_reply(event.data)
        kind = payload.get("type")
        if kind == "error" or payload.get("error"):
            self.error = payload
            return b""
        changed = self._scrub(payload) | self._scrub(payload.get("message") or {})
        self._follow(kind, payload)
        return encode_event(payload, kind) if changed else event.raw

    def answer(self) -> Json:
        blocks = [_finished(block) for block in self._sum.result().get("blocks", ())]
        # A truncated tool input is not valid JSON, so the message must not be cached.
        cut_short = {"stop_reason": None} if any("partial_json" in block for block in blocks) else {}
        return {**self._message, "content": blocks, "usage": self.usage or {}, **cut_short}

    def _follow(self, kind: str, payload: Json) -> None:
        if kind in ("message_start", "message_delta"):
            fields = payload.get("message") or payload.get("delta") or {}
            self._message.update(fields)
            usage = fields.get("usage") or payload.get("usage") or {}
            self.usage = _updated(self.usage or {}, usage)
            output = usage.get("output_tokens")
            if kind == "message_delta" and (output or (output == 0 and not self.tokens_seen)):
                self.usage_is_final = True
        elif kind == "content_block_start":
            self._add(payload["index"], payload["content_block"])
        elif kind == "content_block_delta":
            for field in _DELTA_TYPES:
                self._count(payload["delta"].get(field))
            delta = {name: value for name, value in payload["delta"].items() if name != "type"}
            self._add(payload["index"], {"citations": [delta["citation"]]} if "citation" in delta else delta)
        self.ended = kind == "message_stop"

    def _add(self, index: int, fields: Json) -> None:
        # An input is the tool's own JSON, which must not be merged field by field.
        given = {"partial_json": dump(fields["input"]).decode()} if fields.get("input") else {}
        self._assemble({"blocks": [{**fields, **({"input": {}} if given else {}), **given, "index": index}]})


def _updated(known: Json, reported: Json) -> Json:
    """Some engines write zeros for counts that they gave before. A zero beside other parts of the prompt is real."""
    given = {name: value for name, value in reported.items() if value is not None}
    real_zeros = _PROMPT_COUNTS if any(map(given.get, _PROMPT_COUNTS)) else ()
    return given | known | {name: value for name, value in given.items() if value != 0 or name in real_zeros}


def _finished(block: Json) -> Json:
    del block["index"]
    try:
        if text := block.get("partial_json"):
            block["input"] = load(text)
        block.pop("partial_json", None)
    except (ValueError, RecursionError):
        pass
    return block


def fragments(event: Json) -> Iterator[Fragment]:
    holder = event.get("delta") or event.get("content_block") or {}
    for field in _DELTA_TYPES:
        if type(holder.get(field)) is str:
            yield Fragment(event["index"], field, holder, field, partial(_delta_event, event["index"], field))


def _delta_event(index: int, field: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": index, "delta": {"type": _DELTA_TYPES[field], field: text}}


def replay(message: Json) -> bytes:
    usage = message.get("usage") or {}
    opening = {**message, "content": [], **dict.fromkeys(_ENDING), "usage": {**usage, "output_tokens": 0}}
    events: list[Json] = [{"type": "message_start", "message": opening}]
    for index, block in enumerate(message["content"]):
        events += [{**event, "index": index} for event in _block_events(block)]
    events.append({"type": "message_delta", "delta": {name: message.get(name) for name in _ENDING}, "usage": usage})
    return b"".join(encode_event(event, event["type"]) for event in [*events, {"type": "message_stop"}])


def _block_events(block: Json) -> Iterator[Json]:
    texts = [name for name in ("text", "thinking", "signature") if type(block.get(name)) is str]
    opening = {**block, **dict.fromkeys(texts, ""), **({"input": {}} if "input" in block else {})}
    yield {"type": "content_block_start", "content_block": opening}
    deltas = [{"type": f"{name}_delta", name: block[name]} for name in texts]
    if "input" in block:
        deltas.append({"type": "input_json_delta", "partial_json": dump(block["input"]).decode()})
    yield from ({"type": "content_block_delta", "delta": delta} for delta in deltas)
    yield {"type": "content_block_stop"}
