"""Runs a plan's checks against one endpoint."""

import random
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial

import httpx

from kvfence.probe import prefix
from kvfence.probe.attachments import ATTACHMENTS, GRAMMAR, MEDIA, Attachment, check_attachment
from kvfence.probe.endpoint import CONNECT_SECONDS, Clock, Endpoint, Target
from kvfence.probe.plan import EVICTION, GREETING, PREFIX_TRIALS, Plan
from kvfence.probe.responses import ResponseChecks
from kvfence.probe.results import Check, Report, Timings
from kvfence.probe.timing import PREFIX, judge_timings
from kvfence.probe.trial import timings_of

__all__ = ["Plan", "run_probe"]


async def run_probe(
    target: Target, plan: Plan, advance: Callable[[int], None] = lambda requests: None, clock: Clock | None = None
) -> Report:
    """Raises `ProbeError` if the endpoint cannot be probed.

    `advance` is told of requests as they are answered or found needless, so that they add up to the plan's.
    """
    async with httpx.AsyncClient(timeout=httpx.Timeout(None, connect=CONNECT_SECONDS), trust_env=False) as http:
        endpoint = Endpoint(target, http, clock or Clock(), partial(advance, 1))
        await endpoint.choose_model()
        run = _Run(endpoint, plan)
        for name, cost in plan.stages.items():
            allowed = endpoint.requests + cost.requests
            await run.stages[name]()
            advance(allowed - endpoint.requests)
    return run.report()


class _Run:
    def __init__(self, endpoint: Endpoint, plan: Plan) -> None:
        self._endpoint = endpoint
        self._plan = plan
        self._draws = random.Random()
        self._checks: list[Check] = []
        self._timings: dict[str, Timings] = {}
        stored = ResponseChecks(endpoint, self._draws)
        self.stages: dict[str, Callable[[], Awaitable[None]]] = {
            GREETING: stored.greet,
            PREFIX_TRIALS: self._time_prefix,
            "exact_response": partial(self._record, stored.exact),
            "reworded_response": partial(self._record, stored.reworded),
            "planted_answer": partial(self._record, stored.planted),
            **{attachment.subject.name: partial(self._time_attachment, attachment) for attachment in ATTACHMENTS},
            EVICTION: partial(self._record, partial(stored.eviction, plan.flood)),
        }

    def report(self) -> Report:
        return Report(
            url=self._endpoint.url,
            model=self._endpoint.quoted(self._endpoint.model),
            time=datetime.now(UTC).isoformat(timespec="seconds"),
            requests=self._endpoint.requests,
            prompt_tokens=self._plan.prompt_tokens,
            checks=[check for check in self._checks if self._plan.includes(check.name)],
            timings=self._timings.get(PREFIX.name, timings_of([])),
            media_timings=self._timings.get(MEDIA.subject.name, timings_of([])),
            grammar_timings=self._timings.get(GRAMMAR.subject.name, timings_of([])),
        )

    async def _record(self, check: Callable[[], Awaitable[Check]]) -> None:
        self._checks.append(await check())

    async def _time_prefix(self) -> None:
        trials = await prefix.run_trials(self._endpoint, self._draws, self._plan.trials, self._plan.prompt_tokens)
        timings = self._timings[PREFIX.name] = timings_of(trials)
        self._checks += [prefix.judge_tokens(trials), judge_timings(timings, PREFIX, self._plan.leak_p)]

    async def _time_attachment(self, attachment: Attachment) -> None:
        count, leak_p = self._plan.attachment_trials, self._plan.leak_p
        check, timings = await check_attachment(self._endpoint, self._draws, attachment, count, leak_p)
        self._checks.append(check)
        self._timings[check.name] = timings
