"""What a probe found."""

from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any


class Verdict(StrEnum):
    ISOLATED = "isolated"
    LEAK = "leak"
    INCONCLUSIVE = "inconclusive"
    NO_CACHE = "no cache seen"


@dataclass(frozen=True)
class Check:
    name: str
    verdict: Verdict
    detail: str
    figures: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Timings:
    """Seconds by arm. The same index is the same trial."""

    first_send: list[float]
    same_key: list[float]
    other_key: list[float]
    fresh_prompt: list[float]
    """The other key, with a prompt, image or schema that nobody has sent."""


@dataclass(frozen=True)
class Report:
    url: str
    model: str
    time: str
    requests: int
    prompt_tokens: int
    checks: list[Check]
    timings: Timings
    """Those of the prefix trials."""
    media_timings: Timings
    grammar_timings: Timings

    @property
    def verdict(self) -> Verdict:
        found = {check.verdict for check in self.checks}
        gravest_first = (Verdict.LEAK, Verdict.INCONCLUSIVE, Verdict.ISOLATED)
        return next((verdict for verdict in gravest_first if verdict in found), Verdict.INCONCLUSIVE)

    def as_json(self) -> dict[str, Any]:
        return {"verdict": self.verdict, **asdict(self)}
