"""Keeps one replica's canary verdicts up to date, and admits requests by them."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

from kvfence.apis.base import Api
from kvfence.apis.registry import APIS
from kvfence.errors import RequestError, UpstreamError
from kvfence.telemetry.reporter import Reporter
from kvfence.telemetry.tasks import start_supervised
from kvfence.upstream.canary.check import check
from kvfence.upstream.canary.client import CanaryClient
from kvfence.upstream.canary.verdict import Channel, State, Verdict
from kvfence.upstream.catalog import model_names_at
from kvfence.upstream.client import UpstreamClient
from kvfence.upstream.discovery import EngineDiscovery
from kvfence.upstream.grammars import WarmGrammars
from kvfence.upstream.routing import model_not_found

FIRST_VERDICT_SECONDS = 30
HEARTBEAT_SECONDS = 2
"""How often the engine is asked for its models, so that a restart is noticed even when there is no traffic."""
TRANSIENT_RETRY_SECONDS = 15
MODELS_AT_START = 4
MAX_UNLISTED = 16
"""The most targets for unlisted models. Some engines accept any name, so a tenant could start endless canaries."""

FIRST_API = APIS["/v1/chat/completions"]
_UNCHECKED = Verdict(State.UNVERIFIED, "its canary has no verdict yet", is_transient=True)
_DOWN = Verdict(State.UNVERIFIED, "it did not answer", is_transient=True)
_REMEDY = "The operator can run `kvfence check`, or give this tenant an upstream of its own with dedicated_to."


@dataclass
class CanaryTarget:
    """One channel of a model on a route."""

    model: str
    api: Api
    channel: Channel
    verdict: Verdict | None = None
    reported: State | None = None
    """The state that the operator was last told of."""
    proven_at: float = 0
    is_down: bool = False
    is_gone: bool = False
    """Whether the engine no longer has the model."""
    used: bool = True
    attempt: asyncio.Future[UpstreamError | None] = field(default_factory=asyncio.Future)
    """Resolves when the next check ends, to the outage that stopped it or to None."""
    wanted: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def key(self) -> tuple[str, str, Channel]:
        return self.model, self.api.route, self.channel

    @property
    def state(self) -> State | None:
        return self.verdict.state if self.verdict else None

    @property
    def sets_replica_state(self) -> bool:
        return self.channel is Channel.PREFIX and self.api.generates and not self.is_gone


class CanaryMonitor:
    def __init__(self, client: UpstreamClient, discovery: EngineDiscovery, url: str, reporter: Reporter) -> None:
        self.targets: dict[tuple[str, str, Channel], CanaryTarget] = {}
        self.grammars = WarmGrammars()
        self._client = client
        self._discovery, self._upstream = discovery, discovery.upstream
        self._url = url
        self._reporter = reporter
        self._listed: frozenset[str] = frozenset()
        self._one_check_at_a_time = asyncio.Lock()
        self._stopped = self._cannot_list = False
        self._invalidations = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._spawn(self._keep_listing)

    @property
    def is_down(self) -> bool:
        return self._cannot_list or any(target.is_down for target in self.targets.values())

    def follow(self, discovery: EngineDiscovery) -> None:
        """Adopts a reloaded policy. Verdicts are kept, but are checked again if the policy or API key has changed."""
        former, self._discovery, self._upstream = self._upstream, discovery, discovery.upstream
        if (former.policy, former.api_key) != (self._upstream.policy, self._upstream.api_key):
            for target in self.targets.values():
                target.wanted.set()

    def stop(self) -> None:
        self._stopped = True
        for task in self._tasks:
            task.cancel()

    def invalidate(self) -> None:
        """Discards every `ISOLATED` verdict, even of a check in progress, since the engine may have been replaced."""
        self._invalidations += 1
        self.grammars.clear()
        for target in self.targets.values():
            if target.state is State.ISOLATED:
                target.verdict = None
                target.wanted.set()

    def keeps_media_ids(self, api: Api) -> bool:
        """Whether media ids reach the engine. A router that may drop them also hides the engine's OpenAPI document."""
        return self._upstream.engine.takes_media_ids and self._discovery.describes(api.route)

    def has_verdict(self, model: str, api: Api) -> bool:
        target = self.targets.get((model, api.fenced_as, Channel.PREFIX))
        return target is not None and target.verdict is not None

    def verdict(self, model: str, api: Api, channel: Channel = Channel.PREFIX) -> Verdict:
        """Returns the current verdict without waiting, and starts the checks or keeps them going."""
        target = self.watch(model, api, channel)
        return (target and target.verdict) or _UNCHECKED

    async def require_allowed(self, model: str, api: Api) -> None:
        """Refuses the request if the verdicts forbid it. Raises `UpstreamError` if the engine is not up yet."""
        verdict = await self.first_verdict(model, api, Channel.PREFIX)
        # A route that generates nothing may have been proven by timing alone, which a known leak outweighs.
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
        """Returns the verdict, waiting up to `FIRST_VERDICT_SECONDS` if there is none yet."""
        target = self.watch(model, api, channel)
        if target and target.verdict is None:
            if target.is_down:
                target.wanted.set()
            done, _ = await asyncio.wait([target.attempt], timeout=FIRST_VERDICT_SECONDS)
            if done and (outage := done.pop().result()):
                raise UpstreamError(outage.status, outage.code, outage.message, is_outage=True)
        return (target and target.verdict) or _UNCHECKED

    def _any_leak(self) -> Verdict | None:
        """Returns a prefix leak on any model or generating route, which counts against the whole replica."""
        leaking = (one for one in self.targets.values() if one.sets_replica_state and one.state is State.LEAKING)
        return next((target.verdict for target in leaking), None)

    def watch(self, model: str, api: Api, channel: Channel) -> CanaryTarget | None:
        """Starts checking this channel, or keeps its checks going. Returns None if no target can be added."""
        target = self.targets.get((model, api.fenced_as, channel))
        if target:
            target.used = True
        elif not self._stopped and (self._is_listed(model) or self._unlisted() < MAX_UNLISTED):
            target = CanaryTarget(model, APIS[api.fenced_as], channel)
            self.targets[target.key] = target
            self._spawn(lambda: self._keep_checking(target))
        return target

    def _unlisted(self) -> int:
        return sum(not self._is_listed(model) for model, *_ in self.targets)

    def _is_listed(self, model: str) -> bool:
        """Ollama lists a name with its default tag."""
        return model in self._listed or f"{model}:latest" in self._listed

    async def _keep_listing(self) -> None:
        while True:
            try:
                # If the engine is not the kind that was assumed, this stops the monitor before it makes a call.
                await self._discovery.recognise()
                names = await model_names_at(self._client, self._upstream, self._url)
            except UpstreamError as error:
                self._cannot_list = True
                if error.is_outage and error.status != 504:  # An engine that is only slow has not been replaced.
                    self.invalidate()
            else:
                self._listed, self._cannot_list = frozenset(names), False
                for model in names[:MODELS_AT_START]:
                    self.watch(model, FIRST_API, Channel.PREFIX)
            await asyncio.sleep(min(HEARTBEAT_SECONDS, self._interval))

    async def _keep_checking(self, target: CanaryTarget) -> None:
        is_prefix = target.channel is Channel.PREFIX
        while (is_prefix and target.model in self._listed) or target.used or target.state is State.LEAKING:
            target.used = False
            delay = await self._check(target)
            if target.is_gone and target.state is not State.LEAKING:
                break
            with suppress(TimeoutError):
                async with asyncio.timeout(min(delay, self._interval)):
                    await target.wanted.wait()
        del self.targets[target.key]
        target.attempt.set_result(None)

    async def _check(self, target: CanaryTarget) -> float:
        """Returns how soon to check again."""
        target.wanted.clear()
        outage, reported = None, target.reported
        try:
            async with self._one_check_at_a_time:
                invalidations = self._invalidations
                caller = CanaryClient(self._client, self._upstream, self._url, target.api, target.model)
                verdict = await check(caller, target.channel)
            if invalidations != self._invalidations and verdict.state is State.ISOLATED:
                verdict = _UNCHECKED
            self._adopt(target, verdict)
        except UpstreamError as error:
            outage = error
            if not target.is_down:  # One model that stays down must not keep the others unproven.
                self.invalidate()
            target.wanted.clear()
        target.is_down = outage is not None
        self._audit(target, reported, target.verdict or (_DOWN if outage else _UNCHECKED))
        target.attempt.set_result(outage)
        target.attempt = asyncio.Future()
        if outage or verdict is _UNCHECKED:
            return HEARTBEAT_SECONDS
        return TRANSIENT_RETRY_SECONDS if verdict.is_transient else self._interval

    def _adopt(self, target: CanaryTarget, verdict: Verdict) -> None:
        target.is_gone = verdict.unknown_model and target.model not in self._listed
        if verdict is _UNCHECKED or (target.state is State.LEAKING and verdict.state is not State.ISOLATED):
            return
        target.verdict = verdict
        if verdict.state is State.ISOLATED:
            target.proven_at = time.time()
        if verdict.state is target.reported:
            return
        if verdict.state is State.LEAKING:
            self.invalidate()
        if not target.is_gone:
            # An unverified grammar channel refuses nothing and changes no prompt, so it raises no alert.
            was_isolated = target.reported is State.ISOLATED and target.channel is not Channel.GRAMMAR
            self._reporter.canary(self._upstream.name, verdict.state, verdict.reason, self._where(target), was_isolated)
        target.reported = verdict.state

    def _audit(self, target: CanaryTarget, reported: State | None, verdict: Verdict) -> None:
        """Records a run, and the verdict that stands after it. A name that the engine lacks is only a client's text."""
        if not target.is_gone:
            found = {"verdict": verdict.state, "reason": verdict.reason, "changed": target.reported is not reported}
            where = {"upstream": self._upstream.name, **self._where(target)}
            self._reporter.audit.event("canary", **where, **found, interval_seconds=self._interval)

    def _where(self, target: CanaryTarget) -> dict[str, str]:
        return {"url": self._url, "model": target.model, "route": target.api.route, "channel": target.channel}

    @property
    def _interval(self) -> float:
        assert self._upstream.canary is not None
        return self._upstream.canary.interval_seconds

    def _spawn(self, work: Callable[[], Awaitable[None]]) -> None:
        async def invalidating_on_crash() -> None:
            try:
                await work()
            except Exception:
                self.invalidate()  # A proof stands only while it is being checked.
                raise

        task = start_supervised("Canary", invalidating_on_crash, self._reporter.log)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _refusal(code: str, fault: str, verdict: Verdict, why: str = "") -> RequestError:
    headers = {"retry-after": str(TRANSIENT_RETRY_SECONDS)} if verdict.is_transient else {}
    return RequestError(503, code, f"{why} This model's upstream {fault}. {_REMEDY}".lstrip(), headers=headers)
