"""Keeps one replica's canary verdicts up to date, and admits requests by them."""

import asyncio
import contextvars
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from kvfence.errors import RequestError, UpstreamError
from kvfence.protocol.api import Api
from kvfence.protocol.apis import APIS
from kvfence.telemetry.reporter import Reporter
from kvfence.upstream.canary import Canary, State, Verdict
from kvfence.upstream.catalog import model_names_at
from kvfence.upstream.client import UpstreamClient
from kvfence.upstream.routing import Upstream

FIRST_VERDICT_SECONDS = 30
OUTAGE_RETRY_SECONDS = 2
PASSING_RETRY_SECONDS = 15
MODELS_AT_START = 4
MAX_UNLISTED = 16
"""Some engines answer to any name, and a tenant must not be able to order canaries without end."""

FIRST_API = APIS["/v1/chat/completions"]
_UNCHECKED = Verdict(State.UNVERIFIED, "its canary has no verdict yet")


@dataclass
class Subject:
    """A model on a route."""

    model: str
    api: Api
    verdict: Verdict | None = None
    is_down: bool = False
    is_gone: bool = False
    """The engine no longer has the model."""
    used: bool = True
    attempt: asyncio.Future[UpstreamError | None] = field(default_factory=asyncio.Future)
    """The end of the next check, with the outage that stopped it, if one did."""
    wanted: asyncio.Event = field(default_factory=asyncio.Event)


class Watch:
    def __init__(self, client: UpstreamClient, upstream: Upstream, url: str, reporter: Reporter) -> None:
        self.subjects: dict[tuple[str, str], Subject] = {}
        self._client = client
        self._upstream = upstream
        self._url = url
        self._reporter = reporter
        self._listed: frozenset[str] = frozenset()
        self._one_check_at_a_time = asyncio.Lock()
        self._stopped = self._cannot_list = False
        self._tasks: set[asyncio.Task[None]] = set()
        self._spawn(self._discover())

    @property
    def is_down(self) -> bool:
        return self._cannot_list or any(subject.is_down for subject in self.subjects.values())

    def follow(self, upstream: Upstream) -> None:
        """Takes a reloaded policy. Verdicts outlast it, and a changed one is reason to check again."""
        former, self._upstream = self._upstream, upstream
        if (former.policy, former.api_key) != (upstream.policy, upstream.api_key):
            for subject in self.subjects.values():
                subject.wanted.set()

    def stop(self) -> None:
        self._stopped = True
        for task in self._tasks:
            task.cancel()

    def has_verdict(self, model: str, api: Api) -> bool:
        """If not, one is on its way."""
        subject = self._subject(model, api)
        return subject is not None and subject.verdict is not None

    async def first_verdict(self, model: str, api: Api) -> None:
        """Waits for it, within a bound. Raises `UpstreamError` if the engine is not up yet."""
        subject = self._subject(model, api)
        if subject is None:
            return
        subject.used = True
        if subject.verdict is None:
            if subject.is_down:
                subject.wanted.set()
            done, _ = await asyncio.wait([subject.attempt], timeout=FIRST_VERDICT_SECONDS)
            if done and (outage := done.pop().result()):
                raise UpstreamError(outage.status, outage.code, outage.message, is_outage=True)

    def require_allowed(self, model: str, api: Api) -> None:
        subject = self.subjects.get((model, api.fenced_as))
        verdict = (subject and subject.verdict) or _UNCHECKED
        if verdict.state is State.ISOLATED:
            return
        if leak := verdict if verdict.state is State.LEAKING else self._any_leak():
            raise _refusal("upstream_leaking", f"failed its isolation canary: {leak.reason}")
        if self._upstream.canary and self._upstream.canary.require_verified:
            raise _refusal("upstream_unverified", f"is not proven to isolate tenants: {verdict.reason}")

    def _any_leak(self) -> Verdict | None:
        """An engine that leaks anywhere gets no benefit of the doubt elsewhere."""
        verdicts = (
            subject.verdict for subject in self.subjects.values() if subject.api.generates and not subject.is_gone
        )
        return next((verdict for verdict in verdicts if verdict and verdict.state is State.LEAKING), None)

    def _subject(self, model: str, api: Api) -> Subject | None:
        subject = self.subjects.get((model, api.fenced_as))
        if subject is None and not self._stopped and (model in self._listed or self._unlisted() < MAX_UNLISTED):
            subject = self.subjects[model, api.fenced_as] = Subject(model, APIS[api.fenced_as])
            self._spawn(self._keep_checking(subject))
        return subject

    def _unlisted(self) -> int:
        return sum(model not in self._listed for model, _ in self.subjects)

    async def _discover(self) -> None:
        while True:
            try:
                names = await model_names_at(self._client, self._upstream, self._url)
            except UpstreamError:
                self._cannot_list = True
                await asyncio.sleep(OUTAGE_RETRY_SECONDS)
                continue
            self._listed, self._cannot_list = frozenset(names), False
            for model in names[:MODELS_AT_START]:
                self._subject(model, FIRST_API)
            await asyncio.sleep(self._interval)

    async def _keep_checking(self, subject: Subject) -> None:
        while subject.model in self._listed or subject.used or self._leaks(subject):
            subject.used = False
            delay = await self._check(subject)
            if subject.is_gone and not self._leaks(subject):
                break
            with suppress(TimeoutError):
                async with asyncio.timeout(min(delay, self._interval)):
                    await subject.wanted.wait()
        del self.subjects[subject.model, subject.api.route]
        subject.attempt.set_result(None)

    async def _check(self, subject: Subject) -> float:
        """Returns how soon to check again."""
        subject.wanted.clear()
        outage = None
        try:
            async with self._one_check_at_a_time:
                verdict = await Canary(self._client, self._upstream, self._url, subject.api, subject.model).verdict()
            self._adopt(subject, verdict)
        except UpstreamError as error:
            outage = error
        subject.is_down = outage is not None
        subject.attempt.set_result(outage)
        subject.attempt = asyncio.Future()
        return OUTAGE_RETRY_SECONDS if outage else PASSING_RETRY_SECONDS if verdict.passing else self._interval

    def _adopt(self, subject: Subject, verdict: Verdict) -> None:
        subject.is_gone = verdict.unknown_model and subject.model not in self._listed
        if self._leaks(subject) and verdict.state is not State.ISOLATED:
            return
        former, subject.verdict = subject.verdict, verdict
        is_news = former is None or former.state is not verdict.state
        if is_news and verdict.state is State.LEAKING:
            self._doubt_the_rest()
        if is_news and not subject.is_gone:
            where = {"url": self._url, "model": subject.model, "route": subject.api.route}
            self._reporter.canary(self._upstream.name, verdict.state, verdict.reason, where)

    def _doubt_the_rest(self) -> None:
        """The engine may have changed since they were proven."""
        for subject in self.subjects.values():
            if subject.verdict and subject.verdict.state is State.ISOLATED:
                subject.verdict = None
                subject.wanted.set()

    @staticmethod
    def _leaks(subject: Subject) -> bool:
        return subject.verdict is not None and subject.verdict.state is State.LEAKING

    @property
    def _interval(self) -> float:
        assert self._upstream.canary is not None
        return self._upstream.canary.interval_seconds

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _refusal(code: str, fault: str) -> RequestError:
    return RequestError(503, code, f"This model's upstream {fault}. The operator can run `kvfence check`.")
