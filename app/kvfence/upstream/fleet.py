"""The live state of every upstream, which outlasts policy reloads."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing, suppress

from kvfence.errors import RequestError, UpstreamError
from kvfence.telemetry.reporter import Reporter
from kvfence.upstream.client import Reply, UpstreamClient
from kvfence.upstream.fence import Fenced
from kvfence.upstream.isolation import Outbound, isolate
from kvfence.upstream.replicas import Replica, Replicas
from kvfence.upstream.routing import Router, Upstream
from kvfence.upstream.survey import Survey
from kvfence.upstream.transport import CLOSING_RACE_SECONDS
from kvfence.upstream.watch import Watch

TakeTurn = Callable[[Upstream, int], AbstractAsyncContextManager[object]]
"""Waits in an upstream's queue, on one tenant's behalf, for a call of so many tokens."""


class _Sending:
    """Frees a request's parsed body as soon as no other replica could need it, and its payload once a reply begins."""

    def __init__(self, upstream: Upstream, outbound: Outbound, fenced: Fenced, is_last_try: bool) -> None:
        self.is_released = False
        self._outbound, self._fenced = outbound, fenced
        self._timer: asyncio.TimerHandle | None = None
        outbound.on_send()
        if is_last_try:
            self._release_body()
        else:
            connected_within = upstream.policy.timeouts.connect_seconds + 2 * CLOSING_RACE_SECONDS
            self._timer = asyncio.get_running_loop().call_later(connected_within, self._release_body)

    def release_all(self) -> None:
        self._fenced.payload = b""
        self._release_body()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _release_body(self) -> None:
        self.is_released = True
        self._outbound.call.forget_conversation(self._fenced.body)
        self._outbound.on_release(len(self._fenced.payload))


class Fleet:
    def __init__(self, client: UpstreamClient, reporter: Reporter) -> None:
        self.by_upstream: dict[tuple[str, str], Replicas] = {}
        """By name and engine. Another engine is fenced another way, so its verdicts start anew."""
        self._surveys: dict[str, Survey] = {}
        self._client = client
        self._reporter = reporter

    def adopt(self, router: Router) -> None:
        former, self._surveys = self._surveys, {}
        for upstream in router.upstreams:
            known = former.get(upstream.name)
            if known and known.follows(upstream):
                self._surveys[upstream.name] = former.pop(upstream.name)
            else:
                self._surveys[upstream.name] = Survey(self._client, upstream, self._reporter.log, known)
                self._surveys[upstream.name].start(on_new_engine=self._follow_surveys)
        for survey in former.values():
            survey.stop()
        self._follow_surveys()

    def stop(self) -> None:
        for replicas in self.by_upstream.values():
            replicas.stop()
        for survey in self._surveys.values():
            survey.stop()

    async def survey_of(self, upstream: Upstream) -> Survey:
        """Waits, within a bound, for its first round, so that a conversation's first turn is edited like the rest."""
        survey = self._survey(upstream)
        await survey.ready()
        return survey

    @asynccontextmanager
    async def open(self, chosen: Upstream, outbound: Outbound) -> AsyncIterator[tuple[Reply, Fenced]]:
        """Goes on to another replica only while the request cannot have begun."""
        upstream, replicas = await self._candidates(chosen, outbound)
        may_have_been_sent = False
        for replica in replicas:
            sending = reply = None
            replica.in_flight += 1
            try:
                fenced = await isolate(self._client, upstream, replica, outbound)
                with closing(_Sending(upstream, outbound, fenced, is_last_try=replica is replicas[-1])) as sending:
                    url, secrets, headers = replica.url + fenced.route, fenced.secrets, fenced.headers
                    async with self._client.open(
                        upstream, url, fenced.payload, secrets, headers, may_have_been_sent
                    ) as reply:
                        sending.release_all()
                        yield reply, fenced
                return
            except RequestError as error:
                if isinstance(error, UpstreamError) and error.is_outage:
                    replica.note_down()
                never_sent = isinstance(error, UpstreamError) and error.never_sent and reply is None
                may_go_on = never_sent and not sending.is_released if sending else error.status >= 500
                if not may_go_on or replica is replicas[-1]:
                    raise
                may_have_been_sent |= sending is not None
            finally:
                replica.in_flight -= 1
        raise UpstreamError(502, "upstream_unreachable", "The upstream's name has no address.")

    async def _candidates(self, chosen: Upstream, outbound: Outbound) -> tuple[Upstream, list[Replica]]:
        """With the upstream as it is now, so that after a reload its new key goes to its new hosts and no other."""
        with suppress(UpstreamError):
            await self._survey(chosen).recognise()
        if not self._replicas(chosen).looked_up.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._replicas(chosen).looked_up.wait(), chosen.policy.timeouts.connect_seconds)
        replicas, call = self._replicas(chosen), outbound.call
        return replicas.upstream, replicas.in_order_for(call, lambda: (outbound.salt + call.opening()).encode())

    def _survey(self, chosen: Upstream) -> Survey:
        survey = self._surveys.get(chosen.name)
        # A request that began before a reload was authorized for the upstream as it was.
        if survey is None or survey.upstream.policy.dedicated_to != chosen.policy.dedicated_to:
            raise RequestError(503, "upstream_changed", "This upstream has just been changed. Send the request again.")
        return survey

    def _replicas(self, chosen: Upstream) -> Replicas:
        return self.by_upstream[chosen.name, self._survey(chosen).upstream.engine_name]

    def _follow_surveys(self) -> None:
        former, self.by_upstream = self.by_upstream, {}
        for name, survey in self._surveys.items():
            key = name, survey.upstream.engine_name
            self.by_upstream[key] = (
                former.pop(key) if key in former else Replicas(survey, self._watch, self._reporter.log)
            )
            self.by_upstream[key].follow(survey)
        for replicas in former.values():
            replicas.stop()

    def _watch(self, survey: Survey, url: str) -> Watch:
        return Watch(self._client, survey, url, self._reporter)
