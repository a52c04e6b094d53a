"""A reply as each API streams it, in fragments so short that every special token is split across events."""

import json
import secrets
from dataclasses import dataclass, field

from tests.support.upstream import DONE, USAGE, chunk, event

FRAGMENT_CHARS = 3
TOKENS = {"input_tokens": 9, "output_tokens": 4}


@dataclass(frozen=True)
class Call:
    """A reply is one of these, or else plain text."""

    name: str
    arguments: dict
    id: str = field(default_factory=lambda: "call_" + secrets.token_hex(8))

    @property
    def json(self):
        return json.dumps(self.arguments)


def fragments(text):
    return [text[start : start + FRAGMENT_CHARS] for start in range(0, len(text), FRAGMENT_CHARS)]


def named(events):
    return [f"event: {payload['type']}\n".encode() + event(payload) for payload in events]


def chat(reply, model):
    if isinstance(reply, Call):
        opening = {"id": reply.id, "type": "function", "function": {"name": reply.name, "arguments": ""}}
        parts = [opening, *({"function": {"arguments": piece}} for piece in fragments(reply.json))]
        deltas, reason = [{"tool_calls": [{"index": 0, **part}]} for part in parts], "tool_calls"
    else:
        deltas, reason = [{"content": piece} for piece in fragments(reply)], "stop"
    return [chunk({"role": "assistant"}), *map(chunk, deltas), chunk(finish_reason=reason), chunk(usage=USAGE), DONE]


def messages(reply, model):
    if isinstance(reply, Call):
        block, reason = {"type": "tool_use", "id": reply.id, "name": reply.name, "input": {}}, "tool_use"
        deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in fragments(reply.json)]
    else:
        block, reason = {"type": "text", "text": ""}, "end_turn"
        deltas = [{"type": "text_delta", "text": piece} for piece in fragments(reply)]
    head = {"id": "msg_" + secrets.token_hex(8), "type": "message", "role": "assistant", "model": model}
    events = [
        {"type": "message_start", "message": {**head, "content": [], "stop_reason": None, "usage": TOKENS}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": reason, "stop_sequence": None}, "usage": TOKENS},
        {"type": "message_stop"},
    ]
    return named(events)


def responses(reply, model):
    item_id = "item_" + secrets.token_hex(8)
    item, empty, filling = (_call_item if isinstance(reply, Call) else _text_item)(reply)
    item = {"id": item_id, "status": "completed", **item}
    head = {"id": "resp_" + secrets.token_hex(8), "object": "response", "created_at": 1, "model": model}
    end = {"status": "completed", "output": [item], "usage": {**TOKENS, "total_tokens": sum(TOKENS.values())}}
    events = [
        {"type": "response.created", "response": {**head, "status": "in_progress", "output": []}},
        {"type": "response.output_item.added", "output_index": 0, "item": {**item, **empty, "status": "in_progress"}},
        *({**payload, "item_id": item_id, "output_index": 0} for payload in filling),
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": head | end},
    ]
    return named({**payload, "sequence_number": number} for number, payload in enumerate(events))


def _call_item(call):
    """Returns the finished item, the fields that start out empty, and the events that fill them."""
    filling = [
        *({"type": "response.function_call_arguments.delta", "delta": piece} for piece in fragments(call.json)),
        {"type": "response.function_call_arguments.done", "name": call.name, "arguments": call.json},
    ]
    item = {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.json}
    return item, {"arguments": ""}, filling


def _text_item(text):
    part = {"type": "output_text", "text": text, "annotations": []}
    filling = [
        {"type": "response.content_part.added", "part": {**part, "text": ""}},
        *({"type": "response.output_text.delta", "delta": piece} for piece in fragments(text)),
        {"type": "response.output_text.done", "text": text},
        {"type": "response.content_part.done", "part": part},
    ]
    item = {"type": "message", "role": "assistant", "content": [part]}
    return item, {"content": []}, [{**payload, "content_index": 0} for payload in filling]
