"""An engine that the canary can prove, and that answers the load at once.

nginx answers each request that holds `LOAD_TAG` with a canned reply. It passes the rest, which are a gateway's own
calls, to the simulated engine, whose prefix cache honours the salt.
"""

import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gateways.canned import LOAD_TAG
from benchmarks.gateways.machine import server
from tests.support.redis import free_port

MARKED = "This request has a marker, so its gateway has not proven the engine."
_SIMULATOR = "kvfence.cli.demo.engine:SimulatedEngine"
# `$request_body` is empty for a body that outgrows its buffer, so none may.
_MAX_BODY = "32m"


@dataclass(frozen=True)
class Engine:
    url: str
    folder: Path

    def answer(self, route, reply):
        """From now on, the load gets this reply on this route: a JSON object, or a stream of events."""
        folder = self.folder / f"replies{route}"
        folder.mkdir(parents=True, exist_ok=True)
        for former in folder.glob("reply.*"):
            former.unlink()
        (folder / ("reply.json" if reply.startswith("{") else "reply.sse")).write_text(reply, "utf-8")


@contextmanager
def running_engine(replies):
    """`replies` has the first reply of each route."""
    port, simulator_port = free_port(), free_port()
    simulator = [
        sys.executable,
        "-m",
        "uvicorn",
        "--factory",
        _SIMULATOR,
        f"--port={simulator_port}",
        "--no-access-log",
    ]
    with tempfile.TemporaryDirectory() as folder:
        engine = Engine(f"http://127.0.0.1:{port}", Path(folder))
        for route, reply in replies.items():
            engine.answer(route, reply)
        Path(folder, "nginx.conf").write_text(_configuration(port, simulator_port))
        with server(simulator, simulator_port), server(["nginx", "-p", folder, "-c", "nginx.conf"], port):
            yield engine


def _configuration(port, simulator_port):
    temporary = "".join(f"{name}_temp_path .;" for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    return rf"""
        daemon off; master_process off; pid nginx.pid; error_log stderr; pcre_jit on;
        events {{ worker_connections 4096; }}
        http {{
            {temporary}
            access_log off; keepalive_requests 100000000; keepalive_timeout 1h;
            client_max_body_size {_MAX_BODY}; client_body_buffer_size {_MAX_BODY};
            types {{ application/json json; text/event-stream sse; }}
            map $request_body $unread_length {{ "" $content_length; default ""; }}
            default_type application/json;
            server {{
                listen 127.0.0.1:{port};
                # A mirror makes nginx read the whole body. It then finds no file, and goes on to choose who answers.
                location / {{
                    mirror /read; root none; log_not_found off;
                    recursive_error_pages on; error_page 404 = @choose;
                }}
                location = /read {{ internal; return 204; }}
                location @choose {{
                    if ($unread_length) {{ return 500 "nginx has not read the body."; }}
                    if ($request_body !~ "{LOAD_TAG}") {{ proxy_pass http://127.0.0.1:{simulator_port}; break; }}
                    if ($request_body ~ "\[[0-9a-f]{{32}}\]") {{ return 422 '{{"error": {{"message": "{MARKED}"}}}}'; }}
                    # nginx serves a file only to a GET, and an error page turns the request into one.
                    error_page 418 =200 /replies$uri;
                    return 418;
                }}
                location /replies/ {{
                    internal; root .; etag off; max_ranges 0; add_header last-modified "";
                    try_files $uri/reply.json $uri/reply.sse =404;
                }}
            }}
        }}
    """
