"""The live state of every upstream, which outlasts policy reloads."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from kvfence.errors import RequestError
from kvfence.protocol.call import Call
from kvfence.telemetry.reporter import Reporter
from kvfence.upstream.client import Reply, UpstreamClient
from kvfence.upstream.fence import Fenced
from kvfence.upstream.routing import Router, Upstream
from kvfence.upstream.watch import Watch


class Fleet:
    def __init__(self, client: UpstreamClient, reporter: Reporter) -> None:
        self._client = client
        self._reporter = reporter
        self._watches: dict[tuple[str, str, str], Watch] = {}

    def adopt(self, router: Router) -> None:
        former, self._watches = self._watches, {}
        for upstream in router.upstreams:
            for url in upstream.policy.url if upstream.canary else ():
                key = (upstream.name, upstream.policy.engine, url)
                watch = former.pop(key, None) or Watch(self._client, upstream, url, self._reporter)
                watch.follow(upstream)
                self._watches[key] = watch
        for watch in former.values():
            watch.stop()

    def stop(self) -> None:
        for watch in self._watches.values():
            watch.stop()

    @asynccontextmanager
    async def open(self, upstream: Upstream, call: Call, fenced: Fenced) -> AsyncIterator[Reply]:
        url = await self._choose(upstream, call)
        async with self._client.open(
            upstream, url + fenced.route, fenced.payload, fenced.secrets, fenced.headers
        ) as reply:
            yield reply

    async def _choose(self, upstream: Upstream, call: Call) -> str:
        url = upstream.policy.url[0]
        if upstream.canary:
            watch = self._watches.get((upstream.name, upstream.policy.engine, url))
            if watch is None:
                raise RequestError(
                    503, "upstream_changed", "This upstream has just been changed. Send the request again."
                )
            await watch.first_verdict(call.model, call.api)
            if refusal := watch.refusal(call.model, call.api):
                raise refusal
        return url
