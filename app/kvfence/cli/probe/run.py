"""Plans a probe, with its cost, and runs its checks against one endpoint."""

import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial

import httpx

from kvfence.cli.probe import attachments, eviction, length, prefix, public, responses, streams
from kvfence.cli.probe.attachments import ATTACHMENTS, GRAMMAR, MEDIA, Attachment, check_attachment
from kvfence.cli.probe.endpoint import CONNECT_SECONDS, Endpoint, ProbeClock, Target
from kvfence.cli.probe.opening import PublicOpening
from kvfence.cli.probe.responses import ResponseChecks
from kvfence.cli.probe.results import ArmTimings, Check, ProbeReport
from kvfence.cli.probe.timing import LEAK_P, PREFIX, judge_timings
from kvfence.cli.probe.trial import REQUESTS_PER_TRIAL, timings_of

GREETING = "greeting"
SEARCH = "search"
PREFIX_TRIALS = "prefix"
PUBLIC_WARM_UP = "public_warm_up"
EVICTION = "eviction"
_GREETINGS = 2
_EVICTION_CONTROLS = 10


@dataclass(frozen=True)
class Cost:
    requests: int
    tokens_each: int = responses.QUESTION_TOKENS + responses.SAMPLED_TOKENS


@dataclass(frozen=True)
class ProbePlan:
    trials: int
    prompt_tokens: int | None = None
    """None searches for a length at which the endpoint reuses a prefix."""
    flood: int = 0
    """The number of flood requests. The eviction check runs if this is above 0, regardless of `only`."""
    only: frozenset[str] = frozenset()
    """The names of the checks to run. Empty means all."""
    prefix_flood: int = 0
    """The same as `flood`, for the prefix eviction check, whose prompts are long."""
    primed: bool = True
    """Whether a prefix trial spends one more request, which only a recurrent model needs."""
    opening: PublicOpening | None = None
    """A public prefix, without which its checks do not run."""

    def includes(self, name: str) -> bool:
        if name in public.NAMES and not self.opening:
            return False
        floods = {EVICTION: self.flood, eviction.NAME: self.prefix_flood}
        return floods[name] > 0 if name in floods else not self.only or name in self.only

    @property
    def searches(self) -> bool:
        return self.prompt_tokens is None and any(map(self.includes, (*prefix.NAMES, eviction.NAME, public.TAIL.name)))

    @property
    def attachment_trials(self) -> int:
        return min(max(self.trials, attachments.MIN_TRIALS), attachments.MAX_TRIALS)

    @property
    def leak_p(self) -> float:
        """The significance level of each timing check, after Bonferroni correction."""
        subjects = (PREFIX, public.TAIL, public.BRANCH, *(attachment.subject for attachment in ATTACHMENTS))
        return LEAK_P / max(1, sum(self.includes(subject.name) for subject in subjects))

    @property
    def stages(self) -> dict[str, Cost]:
        """The stages in running order. The floods are last because they empty caches."""
        return self._stages_at(self.prompt_tokens or length.FIRST)

    def _stages_at(self, prompt_tokens: int) -> dict[str, Cost]:
        stages = {GREETING: Cost(_GREETINGS)}
        if self.searches:
            stages[SEARCH] = Cost(length.MAX_REQUESTS, length.search_tokens(prompt_tokens) // length.MAX_REQUESTS)
        if any(map(self.includes, prefix.NAMES)):
            stages[PREFIX_TRIALS] = Cost(self.trials * (REQUESTS_PER_TRIAL + self.primed), prompt_tokens + 1)
        opening_tokens = public.SHORT_TOKENS + (self.opening.tokens if self.opening else 0)
        if any(map(self.includes, public.NAMES)):
            stages[PUBLIC_WARM_UP] = Cost(public.WARM_UP_REQUESTS, opening_tokens)
        checks = {
            public.TAIL.name: Cost(self.trials * (REQUESTS_PER_TRIAL + 1), opening_tokens + prompt_tokens),
            public.BRANCH.name: Cost(min(self.trials, public.MAX_PLACES) * public.REQUESTS_PER_PLACE, opening_tokens),
            **{name: Cost(requests) for name, requests in responses.MAX_REQUESTS.items()},
        }
        for attachment in ATTACHMENTS:
            tokens = attachments.PROMPT_TOKENS + attachment.tokens + 1
            checks[attachment.subject.name] = Cost(self.attachment_trials * REQUESTS_PER_TRIAL, tokens)
        checks[streams.NAME] = Cost(streams.MAX_REQUESTS, responses.QUESTION_TOKENS + streams.ANSWER_TOKENS)
        checks[EVICTION] = Cost(self.flood + _EVICTION_CONTROLS)
        checks[eviction.NAME] = Cost(eviction.max_requests(self.prefix_flood), prompt_tokens + 1)
        return stages | {name: cost for name, cost in checks.items() if self.includes(name)}

    @property
    def requests(self) -> int:
        """An upper bound on the number of requests."""
        return sum(cost.requests for cost in self.stages.values())

    @property
    def tokens(self) -> int:
        """An estimate of input plus output tokens, not counting the chat template, if the prompts do not grow."""
        return _tokens_of(self.stages)

    @property
    def most_tokens(self) -> int:
        """The same, if the search goes to its longest prompts."""
        return _tokens_of(self._stages_at(self.prompt_tokens or length.LONGEST))


def _tokens_of(stages: dict[str, Cost]) -> int:
    return sum(cost.requests * cost.tokens_each for cost in stages.values())


async def run_probe(
    target: Target,
    plan: ProbePlan,
    advance: Callable[[int], None] = lambda requests: None,
    clock: ProbeClock | None = None,
) -> ProbeReport:
    """Raises `ProbeError` if the endpoint cannot be probed.

    `advance` is called with counts of requests answered or skipped, which add up to `plan.requests`.
    """
    async with httpx.AsyncClient(timeout=httpx.Timeout(None, connect=CONNECT_SECONDS), trust_env=False) as http:
        endpoint = Endpoint(target, http, clock or ProbeClock(), partial(advance, 1))
        await endpoint.choose_model()
        run = _Run(endpoint, plan)
        for name, cost in plan.stages.items():
            allowed = endpoint.requests + cost.requests
            await run.stages[name]()
            advance(allowed - endpoint.requests)
    return run.report()


class _Run:
    def __init__(self, endpoint: Endpoint, plan: ProbePlan) -> None:
        self._endpoint = endpoint
        self._plan = plan
        self._draws = random.Random()
        self._checks: list[Check] = []
        self._timings: dict[str, ArmTimings] = {}
        self._length = length.Length(plan.prompt_tokens or length.FIRST)
        stored = ResponseChecks(endpoint, self._draws)
        self.stages: dict[str, Callable[[], Awaitable[None]]] = {
            GREETING: stored.greet,
            SEARCH: self._find_length,
            PREFIX_TRIALS: self._time_prefix,
            "exact_response": partial(self._record, stored.exact),
            "reworded_response": partial(self._record, stored.reworded),
            "planted_answer": partial(self._record, stored.planted),
            **{attachment.subject.name: partial(self._time_attachment, attachment) for attachment in ATTACHMENTS},
            streams.NAME: self._size_streams,
            EVICTION: partial(self._record, partial(stored.eviction, plan.flood)),
            eviction.NAME: self._flood_prefixes,
        }
        if plan.opening:
            shared = public.PublicChecks(endpoint, self._draws, plan.opening, plan.leak_p)
            self.stages |= {
                PUBLIC_WARM_UP: shared.warm_up,
                public.TAIL.name: partial(self._record, lambda: shared.tail(plan.trials, self._length.tokens)),
                public.BRANCH.name: partial(self._record, partial(shared.branch, plan.trials)),
            }

    def report(self) -> ProbeReport:
        return ProbeReport(
            url=self._endpoint.url,
            model=self._endpoint.quoted(self._endpoint.model),
            time=datetime.now(UTC).isoformat(timespec="seconds"),
            requests=self._endpoint.requests,
            prompt_tokens=self._length.tokens,
            checks=[check for check in self._checks if self._plan.includes(check.name)],
            timings=self._timings.get(PREFIX.name, timings_of([])),
            media_timings=self._timings.get(MEDIA.subject.name, timings_of([])),
            grammar_timings=self._timings.get(GRAMMAR.subject.name, timings_of([])),
        )

    async def _record(self, check: Callable[[], Awaitable[Check]]) -> None:
        self._checks.append(await check())

    async def _find_length(self) -> None:
        self._length = await length.LengthSearch(self._endpoint, self._draws).find()

    async def _time_prefix(self) -> None:
        plan = self._plan
        trials = await prefix.run_trials(self._endpoint, self._draws, plan.trials, self._length.tokens, plan.primed)
        timings = self._timings[PREFIX.name] = timings_of(trials)
        checks = prefix.judge_tokens(trials), judge_timings(timings, PREFIX, plan.leak_p)
        self._checks += map(self._length.qualify, checks)

    async def _size_streams(self) -> None:
        """A default run's verdict is about what one key learns of another, and scripts rely on that."""
        check = await streams.check_streams(self._endpoint, self._draws)
        self._checks.append(replace(check, advisory=not self._plan.only))

    async def _flood_prefixes(self) -> None:
        flood = eviction.PrefixEviction(self._endpoint, self._draws, self._length.tokens, self._plan.prefix_flood)
        self._checks.append(self._length.qualify(await flood.check()))

    async def _time_attachment(self, attachment: Attachment) -> None:
        count, leak_p = self._plan.attachment_trials, self._plan.leak_p
        check, timings = await check_attachment(self._endpoint, self._draws, attachment, count, leak_p)
        self._checks.append(check)
        self._timings[check.name] = timings
