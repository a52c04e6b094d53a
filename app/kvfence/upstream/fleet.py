"""What is proven of a router and its pods together. The router may use any pod, so the least proven one counts."""

import asyncio
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from kvfence.apis.base import Api
from kvfence.apis.engines import Fence
from kvfence.upstream.canary.monitor import CanaryMonitor
from kvfence.upstream.canary.router import Pod
from kvfence.upstream.canary.runner import CanarySite
from kvfence.upstream.canary.target import UNCHECKED
from kvfence.upstream.canary.verdict import Channel, State, Verdict
from kvfence.upstream.discovery import EngineDiscovery
from kvfence.upstream.engine_replica import EngineReplica
from kvfence.upstream.replica import Replica, Services

MEMO_SECONDS = 0.05
"""The pods are gone through once in this time, and not for each request."""
SHARED_CALL_ID = "viarouter"
"""Routers hash the salt, so its suffix must be the same on every turn of a conversation."""
_VOUCHED = Verdict(State.ISOLATED, "its plugin vouches for it")
_OUT_OF_REACH = Verdict(State.UNVERIFIED, "one of its router's pods cannot be checked", is_weak=True)

Value = TypeVar("Value")


class Pods(Protocol):
    by_url: dict[str, EngineReplica]

    @property
    def unresolved(self) -> list[str]: ...


class RouterReplica(Replica):
    """It takes the traffic. Its own canary shows only that it keeps the salt, and it has no plugin to ask."""

    is_router = True

    def __init__(self, url: str, discovery: EngineDiscovery, services: Services, pods: Pods) -> None:
        super().__init__(url, discovery, services)
        self._fleet = Fleet(self, pods)

    @property
    def where(self) -> str:
        return f"{self.upstream.name}'s router at {self.url}"

    @property
    def proofs(self) -> "Fleet | None":
        return self._fleet if self.monitor else None

    @property
    def is_settled(self) -> bool:
        if self.monitor is None or self.heartbeat.is_unreachable or not self._models:
            return True
        return bool(self.targets) and self.monitor.is_settled

    def engines_for(self, model: str) -> list[EngineReplica]:
        return self._fleet.serving(model)

    def plugin_fences(self, part: str) -> bool:
        return self._fleet.plugins_fence(part)

    def has_pinned(self, model: str) -> bool:
        return self._fleet.has_pinned(model)

    def keeps_media_ids(self, api: Api) -> bool:
        return False

    def new_call_id(self) -> str:
        return SHARED_CALL_ID

    def record_holder(self, call_id: str) -> None:
        """There is no telling which pod to ask."""

    def _canary_site(self) -> CanarySite:
        return replace(super()._canary_site(), pods_behind=self._pods_behind)

    def _pods_behind(self, model: str) -> list[Pod]:
        return [
            Pod(pod.url, pod.monitor.words_for(model), pod.is_vouched_for, pod.plugin.last_known.misses_salts)
            for pod in self._fleet.serving(model)
            if pod.monitor
        ]

    @property
    def _models(self) -> list[str]:
        """Its canary needs a pod that answers."""
        return [model for model in self._discovery.models if self._fleet.serving(model)]

    def _start_checks(self) -> None:
        if self.monitor and self._fleet.has_heard_all:
            self.monitor.start_checks(self._models, with_grammars=False)


class Fleet:
    def __init__(self, router: Replica, pods: Pods) -> None:
        self._router, self._pods = router, pods
        self._memo: dict[Hashable, Any] = {}
        self._memo_ends = 0.0

    @property
    def pods(self) -> int:
        return len(self._answering)

    @property
    def leak(self) -> Verdict | None:
        def find() -> Verdict | None:
            return next(filter(None, (one.leak for one in _monitors([self._router, *self._answering]))), None)

        return self._remembered("leak", find)

    @property
    def has_heard_all(self) -> bool:
        """Whether each pod has either listed its models or failed to."""
        listing = {pod for pod in self._answering if pod.heartbeat.has_listed}
        return all(pod in listing or pod.heartbeat.is_unreachable for pod in self._pods.by_url.values())

    def may_gain_unproven(self, model: str) -> bool:
        return bool(self._absent(model))

    def serving(self, model: str) -> list[EngineReplica]:
        """A name that no pod lists starts no canary, or a tenant could start one on every pod for each new name."""

        def find() -> list[EngineReplica]:
            return [pod for pod in self._answering if pod.heartbeat.may_serve(model)]

        return self._remembered(("serving", model), find)

    def verdict(self, model: str, api: Api, channel: Channel = Channel.PREFIX) -> Verdict:
        return self._remembered((model, api.fenced_as, channel), lambda: self._weakest(model, api, channel))

    async def first_verdict(self, model: str, api: Api, channel: Channel = Channel.PREFIX) -> Verdict:
        return await self._after_waiting_for(self.serving, model, api, channel)

    async def ready_verdict(self, model: str, api: Api) -> Verdict:
        """For a request that can take a marker. One new pod must not hold up the whole fleet."""

        def awaited(model: str) -> list[EngineReplica]:
            pods = self.serving(model)
            return [] if any(one.has_finding(model, api) for one in _monitors(pods)) else pods

        return await self._after_waiting_for(awaited, model, api, Channel.PREFIX)

    def lacks_model(self, model: str, api: Api, channel: Channel) -> bool:
        def find() -> bool:
            pods = [pod for pod in self._pods.by_url.values() if pod.heartbeat.may_serve(model)]
            return bool(self._answering) and all(one.lacks_model(model, api, channel) for one in _monitors(pods))

        return self._remembered(("lacks", model, api.fenced_as, channel), find)

    def public_verdict(self, model: str) -> Verdict | None:
        def find() -> Verdict | None:
            verdicts = (_public_verdict_of(pod, model) for pod in self.serving(model))
            return min(filter(None, verdicts), key=_strength, default=None)

        return self._remembered(("public", model), find)

    def has_pinned(self, model: str) -> bool:
        return self._remembered(("pinned", model), lambda: any(pod.has_pinned(model) for pod in self._answering))

    def plugins_fence(self, part: str) -> bool:
        def find() -> bool:
            fenced = [pod.plugin_fences(part) for pod in self._answering]
            return bool(fenced) and all(fenced) and not (self._absent() or self._pods.unresolved)

        return self._remembered(("fences", part), find)

    @property
    def _answering(self) -> list[EngineReplica]:
        """At the start, before any has answered, it is all that may."""

        def find() -> list[EngineReplica]:
            reachable = [pod for pod in self._pods.by_url.values() if not pod.heartbeat.is_unreachable]
            return [pod for pod in reachable if pod.heartbeat.has_listed] or reachable

        return self._remembered("answering", find)

    def _absent(self, model: str | None = None) -> list[EngineReplica]:
        """The pods that do not answer, and could serve the model with no plugin to fence them."""

        def find() -> list[EngineReplica]:
            answering = set(self._answering)
            all_vouch = all(pod.is_vouched_for for pod in answering)
            return [
                pod
                for pod in self._pods.by_url.values()
                if not (pod in answering or pod.was_vouched_for or (all_vouch and pod.heartbeat.is_refusing))
                and (model is None or pod.heartbeat.may_serve(model))
            ]

        return self._remembered(("absent", model), find)

    async def _after_waiting_for(
        self, pods: Callable[[str], list[EngineReplica]], model: str, api: Api, channel: Channel
    ) -> Verdict:
        if (verdict := self.verdict(model, api, channel)).is_proof or not self.serving(model):
            return verdict
        unvouched = [pod for pod in pods(model) if not _is_vouched_for(pod, api, channel)]
        for replicas in (unvouched, [self._router]):
            await self._wait_for(replicas, model, api, channel)
        return self.verdict(model, api, channel)

    async def _wait_for(self, replicas: Sequence[Replica], model: str, api: Api, channel: Channel) -> None:
        if pending := [one for one in _monitors(replicas) if one.is_pending(model, api, channel)]:
            await asyncio.gather(*(one.first_verdict(model, api, channel) for one in pending))
            self._memo.clear()
            self.verdict(model, api, channel)  # It starts the router's canary, if the pods' verdicts call for that.

    def _weakest(self, model: str, api: Api, channel: Channel) -> Verdict:
        verdicts = [_verdict_of(pod, model, api, channel) for pod in self.serving(model)]
        if self._needs_router(verdicts, api, channel):
            verdicts.append(_verdict_of(self._router, model, api, channel))
        # Only a refused connection shows that a pod is not serving now. Silence may be a firewall.
        if self._pods.unresolved or not all(pod.heartbeat.is_refusing for pod in self._absent(model)):
            verdicts.append(_OUT_OF_REACH)
        covers = min((one.covers for one in verdicts if one.state is not State.ISOLATED), default=0)
        return replace(min(verdicts, key=_strength, default=UNCHECKED), covers=covers)

    def _needs_router(self, of_pods: list[Verdict], api: Api, channel: Channel) -> bool:
        """No router loses a marker or an image's tag, and pods that reuse nothing have no need of the salt."""
        is_field = self._router.upstream.engine.fence_for(api.fenced_as) is not Fence.MARKER
        return channel is Channel.PREFIX and is_field and any(one.state is State.ISOLATED for one in of_pods)

    def _remembered(self, key: Hashable, find: Callable[[], Value]) -> Value:
        if (now := time.monotonic()) > self._memo_ends:
            self._memo, self._memo_ends = {}, now + MEMO_SECONDS
        value: Value = self._memo[key] if key in self._memo else find()
        self._memo[key] = value
        return value


def _verdict_of(replica: Replica, model: str, api: Api, channel: Channel) -> Verdict:
    if replica.monitor is None:
        return UNCHECKED
    verdict = replica.monitor.verdict(model, api, channel)
    is_new = not replica.monitor.has_finding(model, api, channel)
    return _VOUCHED if is_new and _is_vouched_for(replica, api, channel) else verdict


def _is_vouched_for(pod: Replica, api: Api, channel: Channel) -> bool:
    return pod.is_vouched_for and channel is Channel.PREFIX and api.generates


def _public_verdict_of(pod: Replica, model: str) -> Verdict | None:
    """A pod that lacks the prefix ignores the salt's suffix. A new one's plugin may vouch for it, as elsewhere."""
    verdict = pod.monitor.public_verdict(model) if pod.monitor else None
    is_new = verdict is not None and verdict.state is State.UNVERIFIED and verdict.is_unsettled
    return None if is_new and pod.is_vouched_for else verdict


def _monitors(replicas: Iterable[Replica]) -> list[CanaryMonitor]:
    return [one.monitor for one in replicas if one.monitor]


def _strength(verdict: Verdict) -> int:
    return verdict.state.strength
