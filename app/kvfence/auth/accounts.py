"""What a request counts against: its tenant's account, and its key's if that has limits."""

from typing import NamedTuple, Self

from kvfence.policy.models import Limits
from kvfence.policy.money import MILLIONTH, millionths


class Spend(NamedTuple):
    """The two measures of a month. `cost` is in units of 10^-12 of the currency."""

    tokens: int = 0
    cost: int = 0


NOTHING = Spend()
BUDGETS = ("tokens_per_month", "cost_per_month")
"""The setting that limits each measure."""


class Account:
    """Limits as the stores take them, with 0 for none. The tenant's own has no `key_id`."""

    __slots__ = ("budget", "concurrency", "has_budget", "is_limited", "key_id", "requests", "text", "tokens")

    def __init__(self, key_id: str, requests: int, tokens: int, concurrency: int, budget: Spend) -> None:
        self.key_id = key_id
        self.requests, self.tokens, self.concurrency, self.budget = requests, tokens, concurrency, budget
        self.has_budget = any(budget)
        self.is_limited = bool(requests or tokens or concurrency or self.has_budget)
        self.text = f"{key_id} {requests} {tokens} {concurrency} {budget.tokens} {budget.cost // MILLIONTH}"
        """It goes with every call to Redis, so it is written once."""

    @classmethod
    def of(cls, limits: Limits, key_id: str = "") -> Self:
        cost = millionths(limits.cost_per_month) * MILLIONTH if limits.cost_per_month else 0
        rates = limits.requests_per_minute or 0, limits.tokens_per_minute or 0, limits.max_concurrency or 0
        return cls(key_id, *rates, Spend(limits.tokens_per_month or 0, cost))

    @property
    def counts_tokens(self) -> bool:
        return bool(self.tokens or self.has_budget)

    def for_tokens_only(self) -> "Account":
        return Account(self.key_id, 0, self.tokens, 0, self.budget)
