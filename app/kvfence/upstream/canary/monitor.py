"""Keeps one replica's canary verdicts up to date."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from typing import Protocol

from kvfence.apis.base import Api
from kvfence.apis.engines import Fence
from kvfence.apis.registry import APIS
from kvfence.auth.keys import framed
from kvfence.telemetry.tasks import start_supervised
from kvfence.upstream.canary.runner import CanarySite, TargetRunner
from kvfence.upstream.canary.target import FIRST_API, UNCHECKED, CanaryTarget
from kvfence.upstream.canary.verdict import Channel, State, Verdict, pods_counted_by
from kvfence.upstream.plugin.status import GRAMMARS, PluginStatus
from kvfence.upstream.public.prefix import PreparedPrefix
from kvfence.upstream.routing import Upstream

MODELS_AT_START = 4
ASKED_POLL_SECONDS = 1
MAX_UNLISTED = 16
"""The most targets for unlisted models. Some engines accept any name, so a tenant could start endless canaries."""

TargetKey = tuple[str, str, Channel]


class Proofs(Protocol):
    """What a request's fence is chosen by: one replica's canary, or those of a router and its pods."""

    @property
    def pods(self) -> int: ...

    @property
    def leak(self) -> Verdict | None: ...

    def may_gain_unproven(self, model: str) -> bool: ...

    def verdict(self, model: str, api: Api, channel: Channel = Channel.PREFIX) -> Verdict: ...

    async def first_verdict(self, model: str, api: Api, channel: Channel = Channel.PREFIX) -> Verdict: ...

    async def ready_verdict(self, model: str, api: Api) -> Verdict: ...

    def lacks_model(self, model: str, api: Api, channel: Channel) -> bool: ...

    def public_verdict(self, model: str) -> Verdict | None: ...


class CanaryMonitor:
    def __init__(self, site: CanarySite) -> None:
        self._site = site
        self._runners: dict[TargetKey, TargetRunner] = {}
        self._public: dict[str, tuple[TargetRunner, asyncio.Task[None]]] = {}
        """By model. No request waits for these, and none starts one."""
        self._former_proofs: dict[str, Verdict] = {}
        """Each stands until its model's next prefix has a verdict. A gap would cost every conversation its blocks."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._stopped = False
        self._plugin = PluginStatus(None)
        self._asked_at = time.time()
        self._subject = framed(site.upstream.name.encode(), site.url.encode())
        site.on_leak = self._doubt_proofs
        self._start(self._follow_asks)

    @property
    def targets(self) -> list[CanaryTarget]:
        return [runner.target for runner in self.runners]

    @property
    def runners(self) -> list[TargetRunner]:
        return [runner for runner in self._every_runner if runner.target.is_shown]

    @property
    def _every_runner(self) -> list[TargetRunner]:
        return [*self._runners.values(), *(runner for runner, _ in self._public.values())]

    @property
    def is_settled(self) -> bool:
        """Whether no request for the first models would have to wait for a verdict, or go without a pinned prefix."""
        return all(runner.target.verdict for runner in self._every_runner if runner.is_permanent)

    @property
    def pods(self) -> int:
        """How many caches stand behind the URL, or 0 if they are uncounted."""
        return pods_counted_by(
            one.finding.verdict for one in self.targets if one.finding and one.channel is Channel.PREFIX
        )

    @property
    def is_counting_pods(self) -> bool:
        """Whether one of the first checks of a prefix has found nothing yet."""
        first = (runner.target for runner in self._runners.values() if runner.is_permanent)
        return any(one.channel is Channel.PREFIX and not (one.finding or one.failure or one.progress) for one in first)

    @property
    def leak(self) -> Verdict | None:
        """A prefix leak on any model or generating route counts against the whole replica."""
        return next(
            (one.verdict for one in self.targets if one.sets_replica_state and one.state is State.LEAKING), None
        )

    def follow(self, upstream: Upstream) -> None:
        """Adopts a reloaded policy. Verdicts are kept, but are checked again if the policy or API key has changed."""
        former, self._site.upstream = self._site.upstream, upstream
        if (former.policy, former.api_key) != (upstream.policy, upstream.api_key):
            for runner in self._every_runner:
                runner.target.check_again(time.time())
                runner.wake()

    def stop(self) -> None:
        self._stopped = True
        for task in self._tasks:
            task.cancel()

    def start_checks(self, models: list[str], with_grammars: bool) -> None:
        """Starts the checks that a first request would otherwise wait for. `models` are those that the engine lists."""
        self._site.listed = frozenset(models)
        first = [key for model in models[:MODELS_AT_START] for key in self._first_targets(model, with_grammars)]
        for key in first:
            self._runner(key)
        for key, runner in self._runners.items():
            runner.is_permanent = key in first

    def check_public(self, pinned: Mapping[str, PreparedPrefix], wanted_models: Collection[str]) -> None:
        """Checks each model's prefix while it is pinned. A leak stands until its model has no prefix in the policy."""
        for model, (runner, task) in list(self._public.items()):
            target = runner.target
            if target.state is State.LEAKING and model in wanted_models:
                target.prefix = pinned.get(model, target.prefix)
            elif target.prefix != pinned.get(model) or task.done():
                task.cancel()
                del self._public[model]
                if target.verdict and target.state is State.ISOLATED:
                    self._former_proofs[model] = target.verdict
        self._former_proofs = {model: one for model, one in self._former_proofs.items() if model in wanted_models}
        for model in () if self._stopped else pinned.keys() - self._public.keys():
            runner = TargetRunner(self._site, CanaryTarget(model, pinned[model].api, Channel.PUBLIC, pinned[model]))
            runner.is_permanent = True
            runner.doubt()  # A shared proof may be that of an engine which has been replaced since.
            self._public[model] = runner, self._start(runner.run)

    def public_verdict(self, model: str, is_use: bool = True) -> Verdict | None:
        """A proof is looked at between checks only while requests use it."""
        if model not in self._public:
            return None
        runner = self._public[model][0]
        verdict = runner.use() if is_use else runner.target.verdict
        if runner.target.verdict or runner.target.finding:
            self._former_proofs.pop(model, None)
        return self._former_proofs.get(model, verdict)

    def heed(self, plugin: PluginStatus) -> None:
        """Withdraws the proofs that the plugin's latest answer undoes."""
        former, self._plugin = self._plugin, plugin
        has_lost_grammars = former.fences(GRAMMARS) and not plugin.fences(GRAMMARS)
        for (_, _, channel), runner in self._runners.items():
            if channel is Channel.PREFIX and plugin.why_distrusted != former.why_distrusted:
                runner.distrust(plugin.why_distrusted)
            elif channel is Channel.GRAMMAR and has_lost_grammars:
                runner.doubt()

    def doubt(self) -> None:
        """Suspends every verdict but a leak until it is borne out again, since the engine may have been replaced."""
        self._former_proofs.clear()
        for runner in self._every_runner:
            runner.doubt()

    async def check_now(self) -> None:
        """Every verdict stands meanwhile. A call adds nothing while the checks of an earlier one are under way."""
        if all(target.asked_at is None for target in self.targets):
            self._ask(now := time.time())
            await self._site.shared.ask(self._subject, now)

    async def _follow_asks(self) -> None:
        """Another process may not have all of this one's targets."""
        while True:
            await asyncio.sleep(ASKED_POLL_SECONDS)
            if self._asked_at < (asked_at := await self._site.shared.asked_at(self._subject)) <= time.time():
                self._ask(asked_at)

    def _ask(self, at: float) -> None:
        self._asked_at = at
        for runner in self.runners:
            runner.target.ask(at)
            runner.wake()

    def hurry(self) -> None:
        for runner in self._every_runner:
            runner.target.hurry()
            runner.wake()

    def verdict(self, model: str, api: Api, channel: Channel = Channel.PREFIX) -> Verdict:
        """Returns the current verdict without waiting, and starts the checks or keeps them going."""
        runner = self._runner((model, api.fenced_as, channel))
        return runner.use() if runner else UNCHECKED

    async def first_verdict(self, model: str, api: Api, channel: Channel = Channel.PREFIX) -> Verdict:
        """Returns the verdict, waiting a limited time if there is none yet."""
        runner = self._runner((model, api.fenced_as, channel))
        return await runner.wait_and_use() if runner else UNCHECKED

    async def ready_verdict(self, model: str, api: Api) -> Verdict:
        return await self.first_verdict(model, api)

    def may_gain_unproven(self, model: str) -> bool:
        return False

    def has_finding(self, model: str, api: Api, channel: Channel = Channel.PREFIX) -> bool:
        runner = self._runners.get((model, api.fenced_as, channel))
        return bool(runner and runner.target.standing)

    def is_pending(self, model: str, api: Api, channel: Channel) -> bool:
        runner = self._runners.get((model, api.fenced_as, channel))
        return bool(runner and runner.target.is_pending)

    def words_for(self, model: str) -> int:
        """Returns a length at which the model has shown reuse, or 0."""
        findings = (one.finding for one in self.targets if one.model == model and one.channel is Channel.PREFIX)
        return max((one.verdict.words for one in findings if one), default=0)

    def lacks_model(self, model: str, api: Api, channel: Channel) -> bool:
        runner = self._runners.get((model, api.fenced_as, channel))
        return bool(runner and runner.target.failure and runner.target.failure.status == 404)

    def _first_targets(self, model: str, with_grammars: bool) -> Iterator[TargetKey]:
        """No request waits for the verdict on a marker, which it gets in any case."""
        engine = self._site.upstream.engine
        for api in APIS.values():
            if api is FIRST_API or (api.generates and engine.fence_for(api.route) is not Fence.MARKER):
                yield model, api.route, Channel.PREFIX
        if with_grammars and engine.fence is Fence.SALT:
            yield model, FIRST_API.route, Channel.GRAMMAR

    def _runner(self, key: TargetKey) -> TargetRunner | None:
        """Returns None if no target can be added."""
        if key not in self._runners and not self._stopped and self._has_room_for(key[0]):
            model, route, channel = key
            why_distrusted = self._plugin.why_distrusted if channel is Channel.PREFIX else None
            target = CanaryTarget(model, APIS[route], channel, why_distrusted=why_distrusted)
            self._runners[key] = runner = TargetRunner(self._site, target)

            async def run() -> None:
                await runner.run()
                del self._runners[key]

            self._start(run)
        return self._runners.get(key)

    def _start(self, run: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        self._tasks.add(task := start_supervised("Canary", run, self._site.reporter.log))
        task.add_done_callback(self._tasks.discard)
        return task

    def _has_room_for(self, model: str) -> bool:
        is_listed = self._site.is_listed
        return is_listed(model) or sum(not is_listed(name) for name, *_ in self._runners) < MAX_UNLISTED

    def _doubt_proofs(self) -> None:
        for runner in self._runners.values():
            if runner.target.state is State.ISOLATED and runner.target.channel is Channel.PREFIX:
                runner.doubt()
