"""Keeps one replica's canary verdicts up to date, and admits requests by them."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

from kvfence.errors import RequestError, UpstreamError
from kvfence.protocol.api import Api
from kvfence.protocol.apis import APIS
from kvfence.telemetry.reporter import Reporter
from kvfence.telemetry.tasks import start_supervised
from kvfence.upstream.canary.caller import Caller
from kvfence.upstream.canary.check import check
from kvfence.upstream.canary.verdict import Channel, State, Verdict
from kvfence.upstream.catalog import model_names_at
from kvfence.upstream.client import UpstreamClient
from kvfence.upstream.grammars import WarmGrammars
from kvfence.upstream.routing import model_not_found
from kvfence.upstream.survey import Survey

FIRST_VERDICT_SECONDS = 30
HEARTBEAT_SECONDS = 2
"""How often the engine is asked for its models, so that a restart is seen though no request meets it."""
PASSING_RETRY_SECONDS = 15
MODELS_AT_START = 4
MAX_UNLISTED = 16
"""Some engines answer to any name, and a tenant must not be able to order canaries without end."""

FIRST_API = APIS["/v1/chat/completions"]
_UNCHECKED = Verdict(State.UNVERIFIED, "its canary has no verdict yet", passing=True)
_REMEDY = "The operator can run `kvfence check`, or give this tenant an upstream of its own with dedicated_to."


@dataclass
class Subject:
    """One channel of a model on a route."""

    model: str
    api: Api
    channel: Channel
    verdict: Verdict | None = None
    reported: State | None = None
    """The state that the operator was last told of."""
    is_down: bool = False
    is_gone: bool = False
    """The engine no longer has the model."""
    used: bool = True
    attempt: asyncio.Future[UpstreamError | None] = field(default_factory=asyncio.Future)
    """The end of the next check, with the outage that stopped it, if one did."""
    wanted: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def key(self) -> tuple[str, str, Channel]:
        return self.model, self.api.route, self.channel

    @property
    def state(self) -> State | None:
        return self.verdict.state if self.verdict else None

    @property
    def speaks_for_replica(self) -> bool:
        return self.channel is Channel.PREFIX and self.api.generates and not self.is_gone


class Watch:
    def __init__(self, client: UpstreamClient, survey: Survey, url: str, reporter: Reporter) -> None:
        self.subjects: dict[tuple[str, str, Channel], Subject] = {}
        self.grammars = WarmGrammars()
        self._client = client
        self._survey, self._upstream = survey, survey.upstream
        self._url = url
        self._reporter = reporter
        self._listed: frozenset[str] = frozenset()
        self._one_check_at_a_time = asyncio.Lock()
        self._stopped = self._cannot_list = False
        self._doubts = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._spawn(self._keep_listing)

    @property
    def is_down(self) -> bool:
        return self._cannot_list or any(subject.is_down for subject in self.subjects.values())

    def follow(self, survey: Survey) -> None:
        """Takes a reloaded policy. Verdicts outlast it, and a changed one is reason to check again."""
        former, self._survey, self._upstream = self._upstream, survey, survey.upstream
        if (former.policy, former.api_key) != (self._upstream.policy, self._upstream.api_key):
            for subject in self.subjects.values():
                subject.wanted.set()

    def stop(self) -> None:
        self._stopped = True
        for task in self._tasks:
            task.cancel()

    def doubt(self) -> None:
        """Forgets each proof, since the engine may have been replaced. A check that is under way counts for nothing."""
        self._doubts += 1
        self.grammars.clear()
        for subject in self.subjects.values():
            if subject.state is State.ISOLATED:
                subject.verdict = None
                subject.wanted.set()

    def keeps_media_ids(self, api: Api) -> bool:
        """A router may drop them. One that rewrites requests does not show the engine's own description of its API."""
        return self._upstream.engine.takes_media_ids and self._survey.describes(api.route)

    def has_verdict(self, model: str, api: Api) -> bool:
        return self.verdict(model, api) is not _UNCHECKED

    def verdict(self, model: str, api: Api, channel: Channel = Channel.PREFIX) -> Verdict:
        """As it stands now. Asking starts the checks, and keeps them going."""
        subject = self._subject(model, api, channel)
        return (subject and subject.verdict) or _UNCHECKED

    async def require_allowed(self, model: str, api: Api) -> None:
        """Raises `UpstreamError` if the engine is not up yet."""
        verdict = await self.first_verdict(model, api, Channel.PREFIX)
        # A route that generates nothing may have been proven by the clock alone, which a known leak outweighs.
        if verdict.state is State.ISOLATED and not (api.verbatim and self._any_leak()):
            return
        if leak := verdict if verdict.state is State.LEAKING else self._any_leak():
            raise _refusal("upstream_leaking", f"failed its isolation canary: {leak.reason}", leak)
        if self._upstream.canary and self._upstream.canary.require_verified:
            raise _refusal("upstream_unverified", f"is not proven to isolate tenants: {verdict.reason}", verdict)

    async def require_isolated(self, model: str, api: Api, channel: Channel, why: str) -> None:
        verdict = await self.first_verdict(model, api, channel)
        if verdict.unknown_model:
            raise model_not_found()
        if verdict.state is not State.ISOLATED:
            raise _refusal("upstream_unverified", f"cannot isolate this request: {verdict.reason}", verdict, why)

    async def first_verdict(self, model: str, api: Api, channel: Channel) -> Verdict:
        """Waits for it, within a bound."""
        subject = self._subject(model, api, channel)
        if subject and subject.verdict is None:
            if subject.is_down:
                subject.wanted.set()
            done, _ = await asyncio.wait([subject.attempt], timeout=FIRST_VERDICT_SECONDS)
            if done and (outage := done.pop().result()):
                raise UpstreamError(outage.status, outage.code, outage.message, is_outage=True)
        return (subject and subject.verdict) or _UNCHECKED

    def _any_leak(self) -> Verdict | None:
        """An engine that leaks anywhere gets no benefit of the doubt elsewhere."""
        leaking = (one for one in self.subjects.values() if one.speaks_for_replica and one.state is State.LEAKING)
        return next((subject.verdict for subject in leaking), None)

    def _subject(self, model: str, api: Api, channel: Channel) -> Subject | None:
        subject = self.subjects.get((model, api.fenced_as, channel))
        if subject:
            subject.used = True
        elif not self._stopped and (self._is_listed(model) or self._unlisted() < MAX_UNLISTED):
            subject = Subject(model, APIS[api.fenced_as], channel)
            self.subjects[subject.key] = subject
            self._spawn(lambda: self._keep_checking(subject))
        return subject

    def _unlisted(self) -> int:
        return sum(not self._is_listed(model) for model, *_ in self.subjects)

    def _is_listed(self, model: str) -> bool:
        """Ollama lists a name with its default tag."""
        return model in self._listed or f"{model}:latest" in self._listed

    async def _keep_listing(self) -> None:
        while True:
            try:
                # If it turns out to be another engine than was assumed, this watch is stopped before it spends a call.
                await self._survey.recognise()
                names = await model_names_at(self._client, self._upstream, self._url)
            except UpstreamError as error:
                self._cannot_list = True
                if error.is_outage and error.status != 504:  # An engine that is only slow has not been replaced.
                    self.doubt()
            else:
                self._listed, self._cannot_list = frozenset(names), False
                for model in names[:MODELS_AT_START]:
                    self._subject(model, FIRST_API, Channel.PREFIX)
            await asyncio.sleep(min(HEARTBEAT_SECONDS, self._interval))

    async def _keep_checking(self, subject: Subject) -> None:
        is_prefix = subject.channel is Channel.PREFIX
        while (is_prefix and subject.model in self._listed) or subject.used or subject.state is State.LEAKING:
            subject.used = False
            delay = await self._check(subject)
            if subject.is_gone and subject.state is not State.LEAKING:
                break
            with suppress(TimeoutError):
                async with asyncio.timeout(min(delay, self._interval)):
                    await subject.wanted.wait()
        del self.subjects[subject.key]
        subject.attempt.set_result(None)

    async def _check(self, subject: Subject) -> float:
        """Returns how soon to check again."""
        subject.wanted.clear()
        outage = None
        try:
            async with self._one_check_at_a_time:
                doubts, caller = (
                    self._doubts,
                    Caller(self._client, self._upstream, self._url, subject.api, subject.model),
                )
                verdict = await check(caller, subject.channel)
            if doubts != self._doubts and verdict.state is State.ISOLATED:
                verdict = _UNCHECKED
            self._adopt(subject, verdict)
        except UpstreamError as error:
            outage = error
            if not subject.is_down:  # One model that stays away must not keep the others unproven.
                self.doubt()
            subject.wanted.clear()
        subject.is_down = outage is not None
        subject.attempt.set_result(outage)
        subject.attempt = asyncio.Future()
        if outage or verdict is _UNCHECKED:
            return HEARTBEAT_SECONDS
        return PASSING_RETRY_SECONDS if verdict.passing else self._interval

    def _adopt(self, subject: Subject, verdict: Verdict) -> None:
        subject.is_gone = verdict.unknown_model and subject.model not in self._listed
        if verdict is _UNCHECKED or (subject.state is State.LEAKING and verdict.state is not State.ISOLATED):
            return
        subject.verdict = verdict
        if verdict.state is subject.reported:
            return
        if verdict.state is State.LEAKING:
            self.doubt()
        if not subject.is_gone:
            where = {"url": self._url, "model": subject.model, "route": subject.api.route, "channel": subject.channel}
            # Doubt about grammars refuses nothing and changes no prompt, so it is no cause for an alert.
            was_isolated = subject.reported is State.ISOLATED and subject.channel is not Channel.GRAMMAR
            self._reporter.canary(self._upstream.name, verdict.state, verdict.reason, where, was_isolated)
        subject.reported = verdict.state

    @property
    def _interval(self) -> float:
        assert self._upstream.canary is not None
        return self._upstream.canary.interval_seconds

    def _spawn(self, work: Callable[[], Awaitable[None]]) -> None:
        async def doubting_on_crash() -> None:
            try:
                await work()
            except Exception:
                self.doubt()  # A proof stands only while it is being checked.
                raise

        task = start_supervised("Canary", doubting_on_crash, self._reporter.log)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _refusal(code: str, fault: str, verdict: Verdict, why: str = "") -> RequestError:
    headers = {"retry-after": str(PASSING_RETRY_SECONDS)} if verdict.passing else {}
    return RequestError(503, code, f"{why} This model's upstream {fault}. {_REMEDY}".lstrip(), headers=headers)
