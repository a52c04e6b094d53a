"""Exact money. An amount is a whole number of 10^-12 of the currency, which any price of one token is."""

import re
from decimal import Decimal
from typing import Annotated, NamedTuple

from pydantic import BeforeValidator, Field, WithJsonSchema

from kvfence.apis.base import Usage

MILLIONTH = 10**6
"""The amount that is a millionth of the currency."""
_DECIMAL = re.compile(r"[0-9]{1,10}(\.[0-9]{1,6}0*)?|\.[0-9]{1,6}")


def _decimal(value: object) -> Decimal:
    """JSON's number arrives as a float, whose shortest form has the digits that were sent."""
    text = format(Decimal(str(value)), "f") if isinstance(value, float | Decimal) else str(value).strip()
    if not _DECIMAL.fullmatch(text):
        raise ValueError("must be an amount in plain digits, with at most six decimals and no unit, such as 0.25")
    return Decimal(text)


_SCHEMA = WithJsonSchema({"type": ["number", "string"], "minimum": 0, "pattern": f"^({_DECIMAL.pattern})$"})
PerMillion = Annotated[Decimal, Field(le=10**6), BeforeValidator(_decimal), _SCHEMA]
Budget = Annotated[Decimal, Field(gt=0, le=10**9), BeforeValidator(_decimal), _SCHEMA]


def millionths(money: Decimal) -> int:
    return int(money * 10**6)


def amount_text(amount: int) -> str:
    whole, part = divmod(amount, 10**12)
    return f"{whole}.{part:012}".rstrip("0").rstrip(".")


class TokenPrice(NamedTuple):
    """The amount that one token of each kind costs."""

    prompt: int
    cached: int
    completion: int

    def cost_of(self, usage: Usage) -> int:
        """The cached tokens are a part of the prompt's."""
        prompt = usage.prompt_tokens or 0
        cached = min(usage.cached_tokens or 0, prompt)
        return (prompt - cached) * self.prompt + cached * self.cached + (usage.completion_tokens or 0) * self.completion

    def most_for(self, prompt_tokens: int, answer_tokens: int) -> int:
        return prompt_tokens * max(self.prompt, self.cached) + answer_tokens * self.completion


FREE = TokenPrice(0, 0, 0)
