"""The requests that every contender gets, and an nginx that answers them at once."""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

from benchmarks.gateways.machine import server
from tests.support.gateway import CHAT
from tests.support.redis import free_port

MODEL = "canned"
SERIAL = "@serial@"
"""Stands where a request gets a number of its own."""

_PROSE = "The harbour office records each ship, its cargo and the hour at which it leaves, and files a weekly report. "
_HEAD = {"id": "chatcmpl-0123456789abcdef", "created": 1790000000, "model": MODEL}
_USAGE = {"prompt_tokens": 230, "completion_tokens": 70, "total_tokens": 300}


def request_body(prompt_bytes=1000, **fields):
    prompt = (f"{SERIAL} " + _PROSE * (prompt_bytes // len(_PROSE) + 1))[:prompt_bytes]
    return json.dumps({"model": MODEL, "messages": [{"role": "user", "content": prompt}], "temperature": 0, **fields})


def _event(**fields):
    return f"data: {json.dumps({**_HEAD, 'object': 'chat.completion.chunk', **fields})}\n\n"


def _delta(delta, finish_reason=None):
    return _event(choices=[{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}])


TOKEN = " ship"
TOKEN_EVENT = _delta({"content": TOKEN})
LAST_EVENTS = _delta({}, "stop") + _event(choices=[], usage=_USAGE) + "data: [DONE]\n\n"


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


def _answer():
    choice = {"index": 0, "message": {"role": "assistant", "content": _PROSE * 3}, "finish_reason": "stop"}
    return json.dumps({**_HEAD, "object": "chat.completion", "choices": [choice], "usage": _USAGE})


def _locations(replies, kind):
    return "".join(
        f"location = {path} {{ default_type {kind}; return 200 '{text}'; }}" for path, text in replies.items()
    )


@contextmanager
def nginx(streams=False, reads_body=False):
    """Yields its base URL. nginx answers before a large body has come, unless it passes the request on to itself."""
    port, inner = free_port(), free_port()
    about = {"/health": "{}", "/v1/models": json.dumps({"object": "list", "data": [{"id": MODEL}]})}
    answers = _locations(about, "application/json") + "location / { return 404; }"
    replies = streams_by_route() if streams else {CHAT: _answer()}
    answers += _locations(replies, "text/event-stream" if streams else "application/json")
    passing = """location / {
        client_body_buffer_size 4m; proxy_pass http://inner; proxy_http_version 1.1; proxy_pass_request_body off;
        proxy_set_header content-length ""; proxy_set_header connection "";
    }"""
    with tempfile.TemporaryDirectory() as folder:
        temporary = "".join(f"{name}_temp_path .;" for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        Path(folder, "nginx.conf").write_text(f"""
            daemon off; master_process off; pid nginx.pid; error_log stderr;
            events {{ worker_connections 4096; }}
            http {{
                {temporary}
                access_log off; keepalive_requests 100000000; client_max_body_size 0;
                upstream inner {{ server 127.0.0.1:{inner}; keepalive 64; }}
                server {{ listen 127.0.0.1:{inner}; {answers} }}
                server {{ listen 127.0.0.1:{port}; {passing if reads_body else answers} }}
            }}
        """)
        with server(["nginx", "-p", folder, "-c", "nginx.conf"], port):
            yield f"http://127.0.0.1:{port}"
