"""Requests per second, by wrk; and the time of single requests on one connection."""

import http.client
import secrets
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path

from benchmarks.gateways.canned import SERIAL, request_body
from tests.support.gateway import CHAT

CONNECTIONS = 64
_NEVER_REPEATS = 2**40


def misses_per_second(contender, seconds):
    return _wrk(contender, seconds, secrets.token_hex(4), _NEVER_REPEATS, contender.on_miss)


def hits_per_second(contender, seconds, entries=100):
    """The requests go round `entries` prompts, which `store_entries` has stored."""
    return _wrk(contender, seconds, "stored", entries, contender.on_hit)


def store_entries(contender, entries=100):
    with closing(connect(contender)) as connection:
        for number in range(entries):
            body = request_body().replace(SERIAL, f"stored {number}")
            post(connection, contender, body, contender.keys[number % len(contender.keys)]).read()


def erase(contender):
    with closing(connect(contender)) as connection:
        connection.request("DELETE", "/v1/cache", headers={"authorization": f"Bearer {contender.keys[0]}"})
        if (status := connection.getresponse().status) != 200:
            raise SystemExit(f"{contender.url} refused to erase, with {status}.")


def _wrk(contender, seconds, run, period, expected):
    headers = {"content-type": "application/json", **contender.headers}
    command = ["wrk", "-t1", f"-c{CONNECTIONS}", f"-d{seconds}s", "--timeout=60s", contender.url + CHAT]
    command += ["-s", Path(__file__).with_name("load.lua"), *[f"-H{name}: {value}" for name, value in headers.items()]]
    with tempfile.NamedTemporaryFile("w") as keys:
        print(*contender.keys, sep="\n", file=keys, flush=True)
        arguments = [keys.name, request_body(), run, contender.cache_header, expected, str(period)]
        report = subprocess.run([*command, "--", *arguments], capture_output=True, text=True, check=True).stdout
    right, wrong, microseconds = map(int, report.splitlines()[-1].split())
    if wrong or not right:
        raise SystemExit(f"{contender.url} gave {right} right replies and {wrong} wrong ones:\n{report}")
    # It may still be working on the requests that wrk left, which must not count against the next contender.
    times_of(contender, 1)
    return right / microseconds * 10**6


def times_of(contender, count, **request):
    """Milliseconds to each miss's whole answer, or to a streamed one's first event."""
    times, template = [], request_body(**request)
    with closing(connect(contender)) as connection:
        for _ in range(count):
            body = template.replace(SERIAL, secrets.token_hex(4)).encode()
            began = time.perf_counter()
            reply = post(connection, contender, body, contender.keys[0])
            answer = reply.readline() if request.get("stream") else reply.read()
            times.append((time.perf_counter() - began) * 1000)
            reply.read()
            if b"choices" not in answer or reply.headers.get(contender.cache_header, "") != contender.on_miss:
                raise SystemExit(f"{contender.url} did not answer a miss: {reply.status} {reply.headers} {answer}")
    return times


def connect(contender):
    return http.client.HTTPConnection(contender.url.removeprefix("http://"), timeout=60)


def post(connection, contender, body, key, route=CHAT):
    headers = {"content-type": "application/json", "authorization": f"Bearer {key}", **contender.headers}
    connection.request("POST", route, body, headers)
    return connection.getresponse()
