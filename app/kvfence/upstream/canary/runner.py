"""Runs one target's checks and looks when they are due, shares what they find, and tells the operator."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from kvfence.apis.engines import Fence
from kvfence.auth.keys import framed
from kvfence.errors import UpstreamError
from kvfence.resources.timeout import wait_at_most
from kvfence.telemetry.reporter import Reporter
from kvfence.upstream.canary.check import OnProgress, check
from kvfence.upstream.canary.client import CanaryClient
from kvfence.upstream.canary.router import IN_USE_SECONDS, Pod, router_verdict
from kvfence.upstream.canary.sharing import LEASE_SECONDS, SharedFindings
from kvfence.upstream.canary.target import TRUSTED_SECONDS, UNCHECKED, CanaryTarget
from kvfence.upstream.canary.verdict import Channel, State, Verdict
from kvfence.upstream.canary.watch import look
from kvfence.upstream.client import UpstreamClient
from kvfence.upstream.routing import Upstream

FIRST_VERDICT_SECONDS = 30
LEASE_WAIT_SECONDS = 120
TICK_SECONDS, WAITING_TICK_SECONDS = 2, 0.1
_GRACE_SECONDS = 60
"""A finding outlasts its interval by this much, since the next check takes time."""


@dataclass
class CanarySite:
    """What the targets of one replica have in common."""

    client: UpstreamClient
    upstream: Upstream
    url: str
    shared: SharedFindings
    reporter: Reporter
    on_answer: Callable[[], None]
    on_leak: Callable[[], None] = lambda: None
    listed: frozenset[str] = frozenset()
    words: dict[str, int] = field(default_factory=dict)
    """A length at which each model has shown reuse."""
    running_checks: int = 0
    pods_behind: Callable[[str], list[Pod]] | None = None
    """It is set for a router, and gives the pods that serve a model."""

    @property
    def interval(self) -> float:
        assert self.upstream.canary is not None
        return self.upstream.canary.interval_seconds

    def is_listed(self, model: str) -> bool:
        """Ollama lists a name with its default tag."""
        return model in self.listed or f"{model}:latest" in self.listed


class TargetRunner:
    def __init__(self, site: CanarySite, target: CanaryTarget) -> None:
        self.target = target
        self.is_permanent = False
        """Whether it is checked even while nobody uses it."""
        self._is_running = False
        self._site = site
        self._reported: State | None = None
        self._woken = asyncio.Event()
        self._attempt = asyncio.Event()
        """It is set, and replaced, whenever there is news for the requests that wait."""
        self._patience_ends: float | None = None
        self._due_since: float | None = None
        self._checked_pods: list[Pod] = []

    @property
    def is_checking(self) -> bool:
        return self._is_running or self.target.asked_at is not None

    @property
    def next_check_at(self) -> float | None:
        """None if the target will have been dropped by then, for lack of use."""
        due = max(self.target.due_at(self._interval), time.time())
        return due if self._is_needed(due) else None

    def wake(self) -> None:
        self._woken.set()

    def doubt(self) -> None:
        self.target.doubt(time.time())
        self.wake()

    def distrust(self, reason: str | None) -> None:
        self.target.distrust(reason, time.time())
        self._report()
        self.wake()

    def use(self) -> Verdict:
        target = self.target
        target.used_at, last_use = time.time(), target.used_at
        if target.used_at - last_use > TICK_SECONDS:
            self.wake()
        return target.verdict or target.progress or UNCHECKED

    async def wait_and_use(self) -> Verdict:
        """The time limit is for all requests together, so a long check does not hold up one after another."""
        if self.target.is_pending:
            self.use()
            self._patience_ends = self._patience_ends or time.monotonic() + FIRST_VERDICT_SECONDS
            self.target.hurry()
            self.wake()
            await wait_at_most(self._patience_ends - time.monotonic(), self._attempt)
        return self.use()

    async def run(self) -> None:
        """Returns once the target is no longer needed."""
        target = self.target
        try:
            while True:
                self._woken.clear()
                await self._step()
                if not self._is_needed(time.time()):
                    return
                is_awaited = self.is_checking or (target.is_pending and not target.failure)
                tick = WAITING_TICK_SECONDS if is_awaited else TICK_SECONDS
                await wait_at_most(min(tick, self._site.interval), self._woken)
        except Exception:
            target.doubt(time.time())  # A proof stands only while it is being checked.
            raise
        finally:
            self._release_waiters()

    def _is_needed(self, at: float) -> bool:
        target = self.target
        is_used = at < target.used_at + max(self._site.interval, FIRST_VERDICT_SECONDS)
        return target.state is State.LEAKING or (not target.is_gone and (self.is_permanent or is_used))

    async def _step(self) -> None:
        await self._exchange()
        target = self.target
        if target.needs_look(time.time()) and await self._is_its_look():
            await self._look()
        if not target.needs_check(time.time(), self._interval):
            self._due_since = None
        elif self._is_its_turn():
            await self._check_for_all()
        if target.standing:
            self._release_waiters()

    async def _is_its_look(self) -> bool:
        """One process looks at a pod for all. If its word is overdue, the others look for themselves."""
        target = self.target
        if not (self._site.upstream.policy.pods and target.standing and target.finding):
            return True
        is_overdue = time.time() > target.finding.seen_at + TRUSTED_SECONDS
        return await self._site.shared.claim(self._subject + b"look") or is_overdue

    def _is_its_turn(self) -> bool:
        """Checks go one at a time, unless requests are waiting for this one or being refused by it."""
        target = self.target
        is_wanted = time.time() < target.used_at + FIRST_VERDICT_SECONDS
        return not self._site.running_checks or (is_wanted and not (target.standing and target.standing.is_proof))

    async def _exchange(self) -> None:
        """Takes the shared finding if it is newer, and posts this process's if that is."""
        target, shared, max_age = self.target, self._site.shared, self._site.interval + _GRACE_SECONDS
        if theirs := await shared.read(self._subject, max_age):
            before = target.standing and target.finding
            target.on_shared(theirs, time.time())
            if target.standing and not (before and target.finding and before.checked_at == target.finding.checked_at):
                self._report()
        ours = target.finding
        if ours and target.standing and ours.is_newer_than(theirs) and time.time() < ours.checked_at + max_age:
            await shared.post(self._subject, ours, max_age)

    async def _look(self) -> None:
        target, began = self.target, time.time()
        assert target.finding
        is_challenge, was_standing = target.needs_challenge(began), bool(target.standing)
        try:
            target.on_sight(await look(self._caller, target.finding.verdict, is_challenge), began, is_challenge)
        except UpstreamError as error:
            return self._fail(error, began)
        self._site.on_answer()
        if target.standing and not was_standing:
            self._report()
        await self._exchange()

    async def _check_for_all(self) -> None:
        site = self._site
        site.running_checks += 1
        try:
            self._due_since = self._due_since or time.monotonic()
            # Redis could keep two processes waiting for each other.
            if await site.shared.claim(self._subject) or time.monotonic() > self._due_since + LEASE_WAIT_SECONDS:
                # The lease's last holder may have finished just now.
                await self._exchange()
                if self.target.needs_check(time.time(), self._interval):
                    await self._check_under_lease()
                await site.shared.release(self._subject)
        finally:
            site.running_checks -= 1

    async def _check_under_lease(self) -> None:
        checking = asyncio.create_task(self._check())
        try:
            while not (await asyncio.wait([checking], timeout=LEASE_SECONDS / 3))[0]:
                await self._site.shared.claim(self._subject)
            checking.result()
        finally:
            checking.cancel()
        await self._exchange()

    async def _check(self) -> None:
        target, began = self.target, time.time()

        def on_progress(verdict: Verdict) -> None:
            target.progress = verdict.overruled(target.why_distrusted)

        self._is_running = True
        try:
            verdict = await self._new_verdict(on_progress)
        except UpstreamError as error:
            self._fail(error, began)
        else:
            target.is_gone = False
            if verdict.words and self._site.is_listed(target.model) and not target.prefix:
                self._site.words.setdefault(target.model, verdict.words)
            target.on_verdict(verdict, began, time.time(), self._site.interval)
            self._site.on_answer()
        finally:
            self._is_running = False
            target.on_checked(began)
        self._report()

    async def _new_verdict(self, on_progress: OnProgress) -> Verdict:
        site, target = self._site, self.target
        if not (site.pods_behind and self._caller.fence is Fence.SALT):
            hints = target.hints(site.words.get(target.model, 0))
            return await check(self._caller, target.channel, hints, on_progress)
        former = target.standing if target.asked_at is None else None
        is_recent = former and former.is_proof and time.time() < former.grown_at + site.interval
        self._checked_pods = pods = site.pods_behind(target.model)
        verdict = await router_verdict(self._caller, pods, former if is_recent else None)
        return replace(verdict, is_weak=True) if verdict.state is State.UNVERIFIED and self._has_new_pods else verdict

    @property
    def _has_new_pods(self) -> bool:
        """A router's check misses wherever it has not warmed the pod."""
        if not (self._site.pods_behind and self._checked_pods):
            return False
        checked = {pod.url for pod in self._checked_pods}
        return any(pod.url not in checked for pod in self._site.pods_behind(self.target.model))

    def _fail(self, error: UpstreamError, began: float) -> None:
        target = self.target
        target.on_failure(error, began, time.time(), self._site.interval)
        target.is_gone = error.status == 404 and not self._site.is_listed(target.model)
        self._release_waiters()

    def _release_waiters(self) -> None:
        if self._patience_ends:
            self._attempt.set()
            self._attempt, self._patience_ends = asyncio.Event(), None

    def _report(self) -> None:
        """Records a run, and the verdict that stands after it. A name that the engine lacks is only a client's text."""
        site, target, verdict = self._site, self.target, self.target.verdict
        if not (verdict and target.is_shown):
            return
        where = {"url": site.url, "model": target.model, "route": target.api.route, "channel": target.channel}
        # An engine that is away has not lost its proof.
        if is_change := verdict.state is not self._reported and not target.is_pending:
            # Unverified, these channels refuse nothing and change no prompt, so they raise no alert.
            is_quiet = target.channel in (Channel.GRAMMAR, Channel.PUBLIC)
            had_proof = self._reported in (State.ISOLATED, State.UNCACHED) and not is_quiet
            site.reporter.canary(
                site.upstream.name, verdict.state, verdict.reason, where, had_proof and not verdict.is_proof
            )
            self._reported = verdict.state
            if verdict.state is State.LEAKING:
                site.on_leak()
        found = {"verdict": verdict.state, "reason": verdict.reason, "changed": is_change}
        site.reporter.audit.event(
            "canary", upstream=site.upstream.name, **where, **found, interval_seconds=site.interval
        )

    @property
    def _interval(self) -> float:
        """A router has no looks between its checks, so those come sooner while it matters."""
        site, target = self._site, self.target
        if target.state is State.UNVERIFIED and self._has_new_pods:
            return 0
        if not (site.pods_behind and time.time() < target.used_at + IN_USE_SECONDS):
            return site.interval
        is_safe = all(pod.is_vouched_for and not pod.misses_salts for pod in site.pods_behind(target.model))
        return site.interval if is_safe else min(site.interval, IN_USE_SECONDS)

    @property
    def _caller(self) -> CanaryClient:
        site, target = self._site, self.target
        api = target.prefix.api if target.prefix else target.api
        return CanaryClient(site.client, site.upstream, site.url, api, target.model, target.prefix)

    @property
    def _subject(self) -> bytes:
        """Processes share a finding only if they reach the engine in the same way."""
        upstream = self._site.upstream
        parts: tuple[str, ...] = (
            self._site.url,
            upstream.engine_name,
            upstream.policy.revision,
            upstream.api_key or "",
            *self.target.key,
        )
        parts += (self.target.prefix.id,) if self.target.prefix else ()
        parts += ("router", *upstream.policy.pods) if self._site.pods_behind else ()
        return framed(*(part.encode(errors="replace") for part in parts))
