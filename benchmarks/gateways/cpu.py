"""The CPU time that a gateway's process spends on one case of the `routes` trial."""

import secrets
import time
from contextlib import closing

from benchmarks.gateways.canned import SERIAL, STREAM_ENDING
from benchmarks.gateways.load import connect, post
from benchmarks.gateways.machine import cpu_seconds
from tests.support.gateway import HIT, MISS
from tests.support.observer import unpadded


class CpuMeter:
    """Each reading counts from the last, so that work which a gateway puts off until after its reply is counted too."""

    def __init__(self, contender):
        self._contender = contender
        self._spent = cpu_seconds(contender.pid)

    def microseconds(self, case, serial, seconds):
        """Sends requests one after another, at least one, and returns the cost of each of the case's units.

        A hit repeats the request that `store` sent with this `serial`.
        """
        requests = 0
        deadline = time.monotonic() + seconds
        with closing(connect(self._contender)) as connection:
            while not requests or time.monotonic() < deadline:
                self._send(connection, case, serial if case.cache_status == HIT else new_serial(), case.cache_status)
                requests += 1
        before = self._spent
        self._spent = cpu_seconds(self._contender.pid)
        return (self._spent - before) * 10**6 / requests / case.units

    def store(self, case, serial):
        """Stops the run unless the answer is stored, since a miss that stores nothing is cheaper."""
        with closing(connect(self._contender)) as connection:
            for cache_status in (MISS, HIT):
                self._send(connection, case, serial, cache_status)

    def _send(self, connection, case, serial, cache_status):
        body = case.body.replace(SERIAL, serial).encode()
        reply = post(connection, self._contender, body, self._contender.keys[0], case.route)
        answer = reply.read()
        if reply.status != 200 or reply.headers["cache-status"] != cache_status or not _is_whole(answer, case.reply):
            found = f"{reply.status} {reply.headers}{answer[-500:]}"
            raise SystemExit(f"{self._contender.url}{case.route} did not answer with '{cache_status}': {found}")


def _is_whole(answer, reply):
    """A gateway may drop spaces and the engine's own fields, and replays a stored stream in fewer events."""
    answer = unpadded(answer)
    has_ended = reply.startswith("{") or STREAM_ENDING.search(answer[-1000:])
    return has_ended and len(answer) > len(reply) / 4


def new_serial():
    """A number that can stand as a token id too."""
    return str(secrets.randbits(32))
