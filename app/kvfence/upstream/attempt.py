"""One try of a request on one replica, and the rule for going on to the next."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TypeVar

from kvfence.errors import RequestError, UpstreamError
from kvfence.upstream.client import UpstreamClient, UpstreamReply
from kvfence.upstream.fence import IsolatedRequest
from kvfence.upstream.replica import Replica
from kvfence.upstream.routing import Upstream
from kvfence.upstream.transport import Delivery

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

    def open(
        self, request: IsolatedRequest, delivery: Delivery | None = None
    ) -> AbstractAsyncContextManager[UpstreamReply]:
        self.was_opened = True
        url = self.replica.url + request.route
        return self.client.open(
            self.upstream, url, request.payload, request.secrets, request.headers, self._is_repeat, delivery
        )

    def may_go_on_after(self, error: RequestError) -> bool:
        """Whether another replica is left, and this one cannot have begun work."""
        if self.is_last:
            return False
        return isinstance(error, UpstreamError) and error.never_sent if self.was_opened else error.status >= 500


async def try_in_turn(
    client: UpstreamClient,
    upstream: Upstream,
    replicas: Sequence[Replica],
    tenant: str,
    send: Callable[[Attempt], Awaitable[Result]],
) -> Result:
    is_repeat = False
    for replica in replicas:
        attempt = Attempt(client, upstream, replica, replica is replicas[-1], is_repeat)
        replica.in_flight += 1
        try:
            result = await send(attempt)
        except RequestError as error:
            if isinstance(error, UpstreamError) and error.status >= 500:
                replica.heartbeat.on_failed_request(error, tenant)
            if not attempt.may_go_on_after(error):
                raise
        else:
            replica.heartbeat.on_answer()
            return result
        finally:
            replica.in_flight -= 1
        is_repeat |= attempt.was_opened
    raise UpstreamError(502, "upstream_unreachable", "The upstream's name has no address.")
