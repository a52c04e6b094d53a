"""Runs every check against one endpoint."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime

import httpx

from kvfence.probe import prefix, responses
from kvfence.probe.endpoint import CONNECT_SECONDS, Clock, Endpoint, Target
from kvfence.probe.results import Report
from kvfence.probe.timing import judge_timings

_GREETINGS = 2
_EVICTION_CONTROLS = 10


@dataclass(frozen=True)
class Plan:
    trials: int
    prompt_tokens: int
    flood: int = 0
    """0 leaves out the eviction check."""

    @property
    def requests(self) -> int:
        """At most."""
        return self._long_requests + self._short_requests

    @property
    def tokens(self) -> int:
        """Roughly, both ways, and without the chat template."""
        short = responses.QUESTION_TOKENS + responses.SAMPLED_TOKENS
        return self._long_requests * (self.prompt_tokens + 1) + self._short_requests * short

    @property
    def _long_requests(self) -> int:
        return self.trials * prefix.REQUESTS_PER_TRIAL

    @property
    def _short_requests(self) -> int:
        return _GREETINGS + responses.MAX_REQUESTS + (self.flood + _EVICTION_CONTROLS if self.flood else 0)


async def run_probe(
    target: Target, plan: Plan, on_reply: Callable[[], None] = lambda: None, clock: Clock | None = None
) -> Report:
    """Raises `ProbeError` if the endpoint cannot be probed."""
    draws = random.Random()
    async with httpx.AsyncClient(timeout=httpx.Timeout(None, connect=CONNECT_SECONDS), trust_env=False) as http:
        endpoint = Endpoint(target, http, clock or Clock(), on_reply)
        await endpoint.choose_model()
        stored = responses.ResponseChecks(endpoint, draws)
        await stored.greet()
        trials = [await prefix.run_trial(endpoint, draws, plan.prompt_tokens) for _ in range(plan.trials)]
        trials = [trial for trial in trials if not trial.replayed]
        timings = prefix.timings_of(trials)
        checks = [prefix.judge_tokens(trials), judge_timings(timings)]
        checks += [await stored.exact(), await stored.reworded(), await stored.planted()]
        if plan.flood:
            checks.append(await stored.eviction(plan.flood))
    return Report(
        url=endpoint.url,
        model=endpoint.quoted(endpoint.model),
        time=datetime.now(UTC).isoformat(timespec="seconds"),
        requests=endpoint.requests,
        prompt_tokens=plan.prompt_tokens,
        checks=checks,
        timings=timings,
    )
