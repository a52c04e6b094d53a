"""Which checks a run makes, and what they cost."""

from dataclasses import dataclass

from kvfence.probe import attachments, prefix, responses
from kvfence.probe.attachments import ATTACHMENTS
from kvfence.probe.timing import LEAK_P, PREFIX
from kvfence.probe.trial import REQUESTS_PER_TRIAL

GREETING = "greeting"
PREFIX_TRIALS = "prefix"
EVICTION = "eviction"
_GREETINGS = 2
_EVICTION_CONTROLS = 10


@dataclass(frozen=True)
class Cost:
    requests: int
    tokens_each: int = responses.QUESTION_TOKENS + responses.SAMPLED_TOKENS


@dataclass(frozen=True)
class Plan:
    trials: int
    prompt_tokens: int
    flood: int = 0
    """0 leaves out the eviction check. `only` has no say in that."""
    only: frozenset[str] = frozenset()
    """Names of checks. With none, all are made."""

    def includes(self, name: str) -> bool:
        return self.flood > 0 if name == EVICTION else not self.only or name in self.only

    @property
    def attachment_trials(self) -> int:
        return min(max(self.trials, attachments.MIN_TRIALS), attachments.MAX_TRIALS)

    @property
    def leak_p(self) -> float:
        """Each timing check's level, by Bonferroni's correction."""
        subjects = (PREFIX, *(attachment.subject for attachment in ATTACHMENTS))
        return LEAK_P / max(1, sum(self.includes(subject.name) for subject in subjects))

    @property
    def stages(self) -> dict[str, Cost]:
        """In the order that they run. The flood is last, as it empties caches."""
        stages = {GREETING: Cost(_GREETINGS)}
        if any(map(self.includes, prefix.NAMES)):
            stages[PREFIX_TRIALS] = Cost(self.trials * REQUESTS_PER_TRIAL, self.prompt_tokens + 1)
        checks = {name: Cost(requests) for name, requests in responses.MAX_REQUESTS.items()}
        for attachment in ATTACHMENTS:
            tokens = attachments.PROMPT_TOKENS + attachment.tokens + 1
            checks[attachment.subject.name] = Cost(self.attachment_trials * REQUESTS_PER_TRIAL, tokens)
        checks[EVICTION] = Cost(self.flood + _EVICTION_CONTROLS)
        return stages | {name: cost for name, cost in checks.items() if self.includes(name)}

    @property
    def requests(self) -> int:
        """At most."""
        return sum(cost.requests for cost in self.stages.values())

    @property
    def tokens(self) -> int:
        """Roughly, both ways, and without the chat template."""
        return sum(cost.requests * cost.tokens_each for cost in self.stages.values())
