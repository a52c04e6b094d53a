"""The requests that every contender gets, and an nginx that answers them at once."""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

from benchmarks.gateways.machine import server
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


TOKEN_EVENT = _delta({"content": " ship"})
LAST_EVENTS = _delta({}, "stop") + _event(choices=[], usage=_USAGE) + "data: [DONE]\n\n"


def _answer():
    choice = {"index": 0, "message": {"role": "assistant", "content": _PROSE * 3}, "finish_reason": "stop"}
    return json.dumps({**_HEAD, "object": "chat.completion", "choices": [choice], "usage": _USAGE})


@contextmanager
def nginx(streams=False):
    """Yields its base URL."""
    port = free_port()
    kind, reply = ("text/event-stream", TOKEN_EVENT + LAST_EVENTS) if streams else ("application/json", _answer())
    with tempfile.TemporaryDirectory() as folder:
        temporary = "".join(f"{name}_temp_path .;" for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        Path(folder, "nginx.conf").write_text(f"""
            daemon off; master_process off; pid nginx.pid; error_log stderr;
            events {{ worker_connections 4096; }}
            http {{
                {temporary}
                access_log off; keepalive_requests 100000000; client_max_body_size 0; default_type {kind};
                server {{ listen 127.0.0.1:{port}; return 200 '{reply}'; }}
            }}
        """)
        with server(["nginx", "-p", folder, "-c", "nginx.conf"], port):
            yield f"http://127.0.0.1:{port}"
