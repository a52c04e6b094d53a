"""The live state of every upstream, which outlasts policy reloads."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from kvfence.errors import RequestError, UpstreamError
from kvfence.protocol.call import Call
from kvfence.telemetry.reporter import Reporter
from kvfence.upstream.client import Reply, UpstreamClient
from kvfence.upstream.fence import Fenced
from kvfence.upstream.replicas import Replica, Replicas
from kvfence.upstream.routing import Router, Upstream
from kvfence.upstream.survey import Survey
from kvfence.upstream.watch import Watch


class Fleet:
    def __init__(self, client: UpstreamClient, reporter: Reporter) -> None:
        self.by_upstream: dict[tuple[str, str], Replicas] = {}
        self._surveys: dict[str, Survey] = {}
        self._client = client
        self._reporter = reporter

    def adopt(self, router: Router) -> None:
        former, self.by_upstream = self.by_upstream, {}
        for upstream in router.upstreams:
            replicas = former.pop(_key(upstream), None) or Replicas(upstream, self._watch)
            replicas.follow(upstream)
            self.by_upstream[_key(upstream)] = replicas
        for replicas in former.values():
            replicas.stop()
        self._adopt_surveys(router)

    def stop(self) -> None:
        for replicas in self.by_upstream.values():
            replicas.stop()
        for survey in self._surveys.values():
            survey.stop()

    async def survey_of(self, upstream: Upstream) -> Survey:
        """Waits, within a bound, for its first round, so that a conversation's first turn is edited like the rest."""
        survey = self._surveys.get(upstream.name)
        if survey is None:
            raise _changed()
        await survey.ready()
        return survey

    @asynccontextmanager
    async def open(self, upstream: Upstream, call: Call, fenced: Fenced) -> AsyncIterator[Reply]:
        """Goes on to another replica only while the request cannot have begun."""
        replicas = await self._candidates(upstream, call, fenced)
        may_have_been_sent = False
        for replica in replicas:
            try:
                await _require_verdict(replica, call)
            except RequestError:
                if replica is replicas[-1]:
                    raise
                continue
            answering = False
            replica.in_flight += 1
            try:
                async with self._client.open(
                    upstream,
                    replica.url + fenced.route,
                    fenced.payload,
                    fenced.secrets,
                    fenced.headers,
                    may_have_been_sent,
                ) as reply:
                    answering = True
                    yield reply
                return
            except UpstreamError as error:
                if error.is_outage:
                    replica.note_down()
                if answering or not error.never_sent or replica is replicas[-1]:
                    raise
                may_have_been_sent = True
            finally:
                replica.in_flight -= 1
        raise UpstreamError(502, "upstream_unreachable", "The upstream's name has no address.")

    async def _candidates(self, upstream: Upstream, call: Call, fenced: Fenced) -> list[Replica]:
        replicas = self.by_upstream.get(_key(upstream))
        # A request that began before a reload is fenced for, and authorized for, the upstream as it was.
        if replicas is None or replicas.upstream.policy.dedicated_to != upstream.policy.dedicated_to:
            raise _changed()
        if not replicas.looked_up.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(replicas.looked_up.wait(), upstream.policy.timeouts.connect_seconds)
        return replicas.in_order_for(call, lambda: (fenced.secrets[0] + call.opening()).encode())

    def _adopt_surveys(self, router: Router) -> None:
        former, self._surveys = self._surveys, {}
        for upstream in router.upstreams:
            known = former.get(upstream.name)
            if known and known.holds_for(upstream):
                known.upstream, self._surveys[upstream.name] = upstream, former.pop(upstream.name)
            else:
                self._surveys[upstream.name] = Survey(self._client, upstream, self._reporter.log)
                self._surveys[upstream.name].start()
        for survey in former.values():
            survey.stop()

    def _watch(self, upstream: Upstream, url: str) -> Watch:
        return Watch(self._client, upstream, url, self._reporter)


def _changed() -> RequestError:
    return RequestError(503, "upstream_changed", "This upstream has just been changed. Send the request again.")


def _key(upstream: Upstream) -> tuple[str, str]:
    """Another engine is fenced another way, so its verdicts start anew."""
    return upstream.name, upstream.policy.engine


async def _require_verdict(replica: Replica, call: Call) -> None:
    """Raises unless the replica's canary allows the call."""
    if (watch := replica.watch) is None:
        return
    try:
        await watch.first_verdict(call.model, call.api)
    except UpstreamError:
        replica.note_down()
        raise
    watch.require_allowed(call.model, call.api)
