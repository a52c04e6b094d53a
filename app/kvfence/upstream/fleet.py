"""The live state of every upstream, which outlasts policy reloads."""

from kvfence.protocol.call import Call
from kvfence.telemetry.reporter import Reporter
from kvfence.upstream.client import UpstreamClient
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

    async def choose(self, upstream: Upstream, call: Call) -> str:
        url = upstream.policy.url[0]
        if watch := self._watches.get((upstream.name, upstream.policy.engine, url)):
            await watch.first_verdict(call.model, call.api)
            if refusal := watch.refusal(call.model, call.api):
                raise refusal
        return url
