from dataclasses import dataclass
from typing import Literal

Level = Literal["ok", "warning", "fault"]


@dataclass(frozen=True)
class CheckResult:
    subject: str
    level: Level
    finding: str
    fix: str = ""
