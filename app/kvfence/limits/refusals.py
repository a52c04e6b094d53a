"""What a client is told when a limit refuses its request. Each message says whose limit it is."""

from collections.abc import Mapping

from kvfence.auth.accounts import BUDGETS, Account, Spend
from kvfence.errors import RequestError
from kvfence.policy.money import MILLIONTH, amount_text
from kvfence.store.limits import BUDGET_REFUSALS, Admission, Decision, next_month, whole_millionths

SPENT = "insufficient_quota"


def unpriced() -> RequestError:
    message = "That model has no price, so it cannot count against cost_per_month. Ask the operator to price it."
    return RequestError(403, "model_not_priced", message, "model")


def over_rate(account: Account, admission: Admission, tokens: int, headers: Mapping[str, str]) -> RequestError:
    limit, field, unit = {
        Decision.OVER_REQUESTS: (account.requests, "requests_per_minute", "requests a minute"),
        Decision.OVER_TOKENS: (account.tokens, "tokens_per_minute", "tokens a minute"),
        Decision.OVER_CONCURRENCY: (account.concurrency, "max_concurrency", "requests at once"),
    }[admission.decision]
    headers = {**headers, "retry-after": str(admission.retry_seconds)}
    advice = f"Try again in {admission.retry_seconds} s."
    if admission.decision is Decision.OVER_TOKENS and tokens > limit:
        advice = f"This prompt alone has about {tokens}. Shorten it."
        headers["x-should-retry"] = "false"
    message = f"{_owner(account)}'s limit is {limit} {unit} ({field}). {advice}"
    return RequestError(429, "rate_limit_exceeded", message, headers=headers)


def over_budget(account: Account, admission: Admission, needs: Spend, headers: Mapping[str, str]) -> RequestError:
    measure, owner, now = BUDGET_REFUSALS.index(admission.decision), _owner(account), admission.second
    limit, reset = account.budget[measure], next_month(now)
    left = limit - admission.used[admission.refused_by].month[measure]
    if admission.decision is Decision.OVER_COST:
        need, quota = whole_millionths(needs.cost) * MILLIONTH, f"its budget of {amount_text(limit)}"
        shown_left, shown_need = amount_text(max(left, 0)), amount_text(need)
    else:
        need, quota = needs.tokens, f"its {limit} tokens"
        shown_left, shown_need = str(left), str(need)
    quota, resets = f"{quota} a month ({BUDGETS[measure]})", f"The count resets at {reset:%Y-%m-%dT%H:%M:%SZ}."
    if left >= need:
        message = f"{owner}'s requests in flight have reserved the rest of {quota}. Try again when they end."
        return RequestError(429, "rate_limit_exceeded", message, headers={**headers, "retry-after": "1"})
    if left > 0:
        message = (
            f"{owner} has {shown_left} left of {quota}, and this request may use about {shown_need}. "
            f"Shorten the prompt, or lower max_tokens. {resets}"
        )
    else:
        useless = "Retrying before then is useless, unless the operator raises the limit."
        message = f"{owner} has used {quota}. {resets} {useless}"
    retry = {"retry-after": str(int(reset.timestamp()) - now), "x-should-retry": "false"}
    return RequestError(429, SPENT, message, headers={**headers, **retry})


def _owner(account: Account) -> str:
    return "This key" if account.key_id else "This tenant"
