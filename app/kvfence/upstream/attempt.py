"""One try of a request on one replica, and the rule for going on to the next."""

import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TypeVar

from kvfence.errors import RequestError, UpstreamError
from kvfence.upstream.client import UpstreamClient, UpstreamReply
from kvfence.upstream.fence import IsolatedRequest
from kvfence.upstream.replica import Replica
from kvfence.upstream.routing import Upstream
from kvfence.upstream.transport import Delivery

ROUTER_REPEATS = 3
"""Enough for a router to give up on a pod, with its circuit breaker set as the docs advise."""

Result = TypeVar("Result")


class Attempt:
    def __init__(
        self, client: UpstreamClient, upstream: Upstream, replica: Replica, is_last: bool, is_repeat: bool
    ) -> None:
        """`is_repeat` says that the request may have been sent before."""
        self.client = client
        self.upstream = upstream
        self.replica = replica
        self.is_last = is_last
        self.was_opened = False
        self._is_repeat = is_repeat
        self._opened_at = 0.0

    def open(
        self, request: IsolatedRequest, delivery: Delivery | None = None
    ) -> AbstractAsyncContextManager[UpstreamReply]:
        self.was_opened, self._opened_at = True, time.monotonic()
        url = self.replica.url + request.route
        return self.client.open(
            self.upstream, url, request.payload, request.secrets, request.headers, self._is_repeat, delivery
        )

    def may_go_on_after(self, error: RequestError) -> bool:
        """Whether this replica cannot have begun work."""
        return isinstance(error, UpstreamError) and error.never_sent if self.was_opened else error.status >= 500

    def found_no_pod(self, error: RequestError) -> bool:
        """Whether a router said that it could not reach a pod, and so soon that little work can have been lost."""
        is_prompt = time.monotonic() < self._opened_at + self.upstream.policy.timeouts.connect_seconds
        return isinstance(error, UpstreamError) and error.upstream_status == 502 and is_prompt


async def try_in_turn(
    client: UpstreamClient,
    upstream: Upstream,
    replicas: Sequence[Replica],
    tenant: str,
    send: Callable[[Attempt], Awaitable[Result]],
) -> Result:
    untried, repeats, is_repeat = deque(replicas), 0, False
    while untried:
        replica = untried.popleft()
        may_repeat = replica.is_router and repeats < ROUTER_REPEATS
        attempt = Attempt(client, upstream, replica, not (untried or may_repeat), is_repeat)
        replica.in_flight += 1
        try:
            result = await send(attempt)
        except RequestError as error:
            is_repeat |= attempt.was_opened
            if may_repeat and attempt.found_no_pod(error):
                untried.appendleft(replica)
                repeats += 1
                continue
            if isinstance(error, UpstreamError) and error.status >= 500:
                replica.heartbeat.on_failed_request(error, tenant)
            if not (untried and attempt.may_go_on_after(error)):
                raise
        else:
            replica.heartbeat.on_answer()
            return result
        finally:
            replica.in_flight -= 1
    raise UpstreamError(502, "upstream_unreachable", "The upstream's name has no address.")
