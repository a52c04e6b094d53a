"""The requests that every contender gets, and the engine's replies to them."""

import json
import re

from kvfence.cli.demo.engine import MODEL
from tests.support.gateway import CHAT

SERIAL = "@serial@"
"""Stands where a request gets a number of its own."""
LOAD_TAG = "2718281828"
"""Every request of the load holds this, in a text or as a token id, and no call of a gateway's own does."""
STREAM_ENDING = re.compile(rb"\[DONE\]|response\.completed|message_stop")

_PROSE = "The harbour office records each ship, its cargo and the hour at which it leaves, and files a weekly report. "
_HEAD = {"id": "chatcmpl-0123456789abcdef", "created": 1790000000, "model": MODEL}
_USAGE = {"prompt_tokens": 230, "completion_tokens": 70, "total_tokens": 300}


def request_body(prompt_bytes=1000, **fields):
    prompt = (f"{LOAD_TAG} {SERIAL} " + _PROSE * (prompt_bytes // len(_PROSE) + 1))[:prompt_bytes]
    return json.dumps({"model": MODEL, "messages": [{"role": "user", "content": prompt}], "temperature": 0, **fields})


def _event(**fields):
    return f"data: {json.dumps({**_HEAD, 'object': 'chat.completion.chunk', **fields})}\n\n"


def delta_event(delta, finish_reason=None, logprobs=None):
    return _event(choices=[{"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}])


TOKEN = " ship"
TOKEN_EVENT = delta_event({"content": TOKEN})
LAST_EVENTS = delta_event({}, "stop") + _event(choices=[], usage=_USAGE) + "data: [DONE]\n\n"


def _named_events(*events):
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)


def streams_by_route():
    usage, item = {"input_tokens": 230, "output_tokens": 1}, {"type": "message", "role": "assistant", "content": []}
    response = {"id": "resp_1", "object": "response", "status": "completed", "output": [item], "usage": usage}
    return {
        CHAT: TOKEN_EVENT + LAST_EVENTS,
        "/v1/responses": _named_events(
            {"type": "response.output_text.delta", "output_index": 0, "content_index": 0, "delta": TOKEN},
            {"type": "response.completed", "response": response},
        ),
        "/v1/messages": _named_events(
            {"type": "message_start", "message": {"id": "msg_1", "model": MODEL, **item, "usage": usage}},
            {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
            {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": TOKEN}},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage},
            {"type": "message_stop"},
        ),
    }


def chat_answer(text=_PROSE * 3, **fields):
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop", **fields}
    return json.dumps({**_HEAD, "object": "chat.completion", "choices": [choice], "usage": _USAGE})


def answers_by_route():
    text = _PROSE * 3
    message = {"id": "msg_1", "type": "message", "role": "assistant"}
    usage = {"input_tokens": 230, "output_tokens": 70}
    output = [{**message, "status": "completed", "content": [{"type": "output_text", "text": text, "annotations": []}]}]
    choice = {"index": 0, "text": text, "finish_reason": "stop"}
    answers = {
        "/v1/completions": {**_HEAD, "object": "text_completion", "choices": [choice], "usage": _USAGE},
        "/v1/responses": {
            "id": "resp_1",
            "object": "response",
            "status": "completed",
            "output": output,
            "usage": usage,
        },
        "/v1/messages": {
            **message,
            "content": [{"type": "text", "text": text}],
            "stop_reason": "end_turn",
            "usage": usage,
        },
    }
    return {CHAT: chat_answer(), **{route: json.dumps({"model": MODEL, **one}) for route, one in answers.items()}}
