"""What a probe found."""

from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any


class ProbeVerdict(StrEnum):
    ISOLATED = "isolated"
    LEAK = "leak"
    INCONCLUSIVE = "inconclusive"
    NO_CACHE = "no cache seen"


@dataclass(frozen=True)
class Check:
    name: str
    verdict: ProbeVerdict
    detail: str
    figures: dict[str, Any] = field(default_factory=dict)
    advisory: bool = False
    """True if the check is reported, but left out of the overall verdict."""


@dataclass(frozen=True)
class ArmTimings:
    """Latencies in seconds for each arm, indexed by trial."""

    first_send: list[float]
    same_key: list[float]
    other_key: list[float]
    fresh_prompt: list[float]
    """The other key, with a prompt, image or schema that nobody has sent."""


@dataclass(frozen=True)
class ProbeReport:
    url: str
    model: str
    time: str
    requests: int
    prompt_tokens: int
    """The length of the prefix checks' prompts."""
    checks: list[Check]
    timings: ArmTimings
    """The timings of the prefix trials."""
    media_timings: ArmTimings
    grammar_timings: ArmTimings

    @property
    def verdict(self) -> ProbeVerdict:
        found = {check.verdict for check in self.checks if not check.advisory}
        gravest_first = (ProbeVerdict.LEAK, ProbeVerdict.INCONCLUSIVE, ProbeVerdict.ISOLATED)
        return next((verdict for verdict in gravest_first if verdict in found), ProbeVerdict.INCONCLUSIVE)

    @property
    def checks_prefixes(self) -> bool:
        return any(check.name.startswith(("prefix_", "public_tail")) for check in self.checks)

    @property
    def notes(self) -> list[str]:
        """Explains each check that would have made the overall verdict worse, had it counted."""
        return [
            f"{check.name} reads '{check.verdict}', but counts towards the verdict only when --only names it."
            for check in self.checks
            if check.advisory and check.verdict is not ProbeVerdict.ISOLATED
        ]

    def as_json(self) -> dict[str, Any]:
        return {"verdict": self.verdict, **asdict(self)}
