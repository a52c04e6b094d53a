"""What one request takes from its tenant's limits, and what it gives back.

- A request that the gateway refuses before it is sent costs nothing. Any other counts as one request.
- A miss reserves its expected tokens against the minute and the month, and then pays what it is billed.
  `UpstreamCall.usage` in `pipeline/results.py` decides that. A hit pays no tokens.
- The month is held while a request is in flight, so that two requests cannot spend the same tokens.
- An abandoned call leaves its whole reservation in the minute, or hanging up would be a way round the rate.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Self

from kvfence.apis.base import Usage
from kvfence.apis.call import ApiCall
from kvfence.auth.scope import Scope
from kvfence.errors import RequestError, UpstreamError
from kvfence.store.contract import ReadResult, Store
from kvfence.store.limits import (
    ANYONE,
    WINDOW_SECONDS,
    Admission,
    Decision,
    LimitRequest,
    ReserveWhen,
    Settlement,
    next_month,
)

RENEW_SECONDS = 4
SMALL_BODY_BYTES = 512 * 2**10
OPEN_ANSWER_TOKENS = 16_384
"""What an answer with no `max_tokens` holds of the month. Few are longer, so together they seldom overshoot it."""
_REFUSALS = {
    Decision.OVER_REQUESTS: ("requests_per_minute", "requests a minute"),
    Decision.OVER_TOKENS: ("tokens_per_minute", "tokens a minute"),
    Decision.OVER_CONCURRENCY: ("max_concurrency", "requests at once"),
}

Begin = Callable[[LimitRequest], Awaitable[ReadResult]]


class QuotaLease:
    """A request is priced, admitted, charged if it reaches the engine, and settled when its `async with` block ends."""

    def __init__(self, store: Store, scope: Scope, request_id: str, tenants_at_limit: set[str]) -> None:
        """`tenants_at_limit` is shared by all leases, and names those last seen with no request left."""
        self._store = store
        self._scope = scope
        self._id = request_id
        self._tenants_at_limit = tenants_at_limit
        self._reserved_tokens = self._used_tokens = self._counted_at = self._month_hold = 0
        self._month_needs = 1
        self._charged_tokens: int | None = None
        self._request: LimitRequest | None = None
        self._admission: Admission | None = None
        self._is_unanswered = self._is_refunded = self._is_settled = False
        self._renewal: asyncio.TimerHandle | asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, RequestError) and not isinstance(error, UpstreamError) and self._charged_tokens is None:
            self._is_refunded = True
        if not self._is_settled:
            await self.settle()

    @property
    def is_reserved(self) -> bool:
        return self._admission is not None and self._admission.decision is Decision.RESERVED

    @property
    def must_wait(self) -> bool:
        """Whether an identical request holds the lease on the answer."""
        return self._admission is not None and self._admission.decision is Decision.WAIT

    async def count_before_read(self, body_bytes: int | None) -> None:
        """This costs a call to the store, so a small request skips it unless its tenant is likely to be refused."""
        is_large = body_bytes is None or body_bytes > SMALL_BODY_BYTES
        if self._scope.limits.requests_per_minute and (is_large or self._scope.namespace in self._tenants_at_limit):
            await self.admit("never")

    def price(self, prompt_tokens: int, answer_tokens: int = 0, call: ApiCall | None = None) -> None:
        """`answer_tokens` is what the answer is expected to take. `call` says how much more it may.

        A generous max_tokens should not make a request impossible, so it reserves no more than a minute's limit. The
        month is a cap and not a rate, so all that a request asks for has to fit in it.
        """
        limits, asked, most = self._scope.limits, 0, answer_tokens
        self._reserved_tokens = max(prompt_tokens, min(prompt_tokens + answer_tokens, limits.tokens_per_minute or 0))
        if call and limits.tokens_per_month:
            asked, most = (call.api.answer_tokens(call.body, assumed) for assumed in (0, OPEN_ANSWER_TOKENS))
        self._month_needs, self._month_hold = max(prompt_tokens + asked, 1), prompt_tokens + most

    async def admit(self, reserve: ReserveWhen, lease: str = "") -> None:
        """Asks the store in a call of its own. Raises a 429 if the request is refused."""
        await self.admit_with(partial(self._store.begin, self._scope, ()), reserve, lease)

    async def admit_with(self, begin: Begin, reserve: ReserveWhen, lease: str, may_wait: bool = False) -> ReadResult:
        """Asks the store through `begin`, which may read entries in the same call.

        Do not cancel it: the minute's tokens can be given back only by a request that has heard when they were taken.
        """
        # A request waits for the lease's first holder only, so that a failure is not followed by tries in single file.
        waits_for = ((self._admission and self._admission.holder) or ANYONE) if may_wait else ""
        asked = (self._id, not self._admission, reserve, self._reserved_tokens, lease, waits_for)
        self._request = LimitRequest(*asked, month_needs=self._month_needs, month_hold=self._month_hold)
        self._is_unanswered = True
        read = await begin(self._request)
        self._accept(read.admission)
        return read

    def _accept(self, admission: Admission | None) -> None:
        if admission is None:
            return
        is_first, self._admission, self._is_unanswered = self._admission is None, admission, False
        limit, at_limit = self._scope.limits.requests_per_minute, self._tenants_at_limit
        (at_limit.add if limit and admission.requests_used >= limit else at_limit.discard)(self._scope.namespace)
        if admission.retry_seconds:
            self._is_refunded = True
            raise self._refusal(admission)
        if is_first and limit:
            self._counted_at = admission.second
        if self.is_reserved:
            self._renew_later()

    def charge(self, usage: Usage, is_abandoned: bool = False) -> None:
        """An empty usage means that the engine did no work."""
        if self.is_reserved and usage.prompt_tokens is not None:
            self._used_tokens = usage.total_tokens
            self._charged_tokens = max(usage.total_tokens, self._reserved_tokens if is_abandoned else 0)

    async def settle(self) -> None:
        """Tells the store in a call of its own, unless `settlement` has gone with another call."""
        if settlement := self.settlement():
            await self._store.finish(self._scope, b"", {}, None, settlement)

    def settlement(self) -> Settlement | None:
        """Closes the lease. Returns None if it was closed before, or if the store has nothing to correct."""
        request, admission, limits = self._request, self._admission, self._scope.limits
        if self._is_settled or request is None:
            return None
        self._is_settled = True
        if self._renewal:
            self._renewal.cancel()
        refund_from = self._counted_at if self._is_refunded else 0
        # A request that was cancelled while it waited for the store may have been granted all the same.
        may_hold = self._is_unanswered or self.is_reserved
        if not refund_from and not (may_hold and (request.lease or limits.counts_tokens or limits.max_concurrency)):
            return None
        if admission is None:
            return Settlement(self._id, request.lease)
        tokens = (self._charged_tokens or 0) - self._reserved_tokens if self.is_reserved else 0
        second, used = admission.second, self._used_tokens
        return Settlement(self._id, request.lease, tokens, second, refund_from, admission.local, used)

    def headers(self) -> Mapping[str, str]:
        limits, admission, headers = self._scope.limits, self._admission, {}
        if admission is None:
            return {}
        for kind, limit, used in (
            ("requests", limits.requests_per_minute, admission.requests_used),
            ("tokens", limits.tokens_per_minute, admission.tokens_used),
        ):
            if limit:
                reset = admission.retry_seconds if admission.decision == kind else WINDOW_SECONDS * (used > 0)
                headers[f"x-ratelimit-limit-{kind}"] = str(limit)
                headers[f"x-ratelimit-remaining-{kind}"] = str(max(limit - used, 0))
                headers[f"x-ratelimit-reset-{kind}"] = f"{reset}s"
        return headers

    def _refusal(self, admission: Admission) -> RequestError:
        if admission.decision is Decision.OVER_MONTH:
            return self._month_refusal(admission)
        field, unit = _REFUSALS[admission.decision]
        limit, headers = getattr(self._scope.limits, field), {"retry-after": str(admission.retry_seconds)}
        advice = f"Try again in {admission.retry_seconds} s."
        if admission.decision is Decision.OVER_TOKENS and self._reserved_tokens > limit:
            advice = f"This prompt alone has about {self._reserved_tokens}. Shorten it."
            headers["x-should-retry"] = "false"
        message = f"This tenant's limit is {limit} {unit} ({field}). {advice}"
        return RequestError(429, "rate_limit_exceeded", message, headers={**self.headers(), **headers})

    def _month_refusal(self, admission: Admission) -> RequestError:
        now, limit = admission.second, self._scope.limits.tokens_per_month or 0
        reset, left = next_month(now), limit - admission.month_used
        quota, resets = f"its {limit} tokens a month (tokens_per_month)", f"resets at {reset:%Y-%m-%dT%H:%M:%SZ}"
        if left >= self._month_needs:
            message = f"This tenant's requests in flight have reserved the rest of {quota}. Try again when they end."
            return RequestError(429, "rate_limit_exceeded", message, headers={**self.headers(), "retry-after": "1"})
        if left > 0:
            message = (
                f"This tenant has {left} left of {quota}, and this request may use about {self._month_needs}. "
                f"Shorten the prompt, or lower max_tokens. The count {resets}."
            )
        else:
            message = (
                f"This tenant has used {quota}. The count {resets}. "
                "Retrying before then is useless, unless the operator raises the limit."
            )
        headers = {"retry-after": str(int(reset.timestamp()) - now), "x-should-retry": "false"}
        return RequestError(429, "insufficient_quota", message, headers={**self.headers(), **headers})

    def _renew_later(self) -> None:
        self._renewal = asyncio.get_running_loop().call_later(RENEW_SECONDS, self._start_renewing)

    def _start_renewing(self) -> None:
        self._renewal = asyncio.create_task(self._renew())

    async def _renew(self) -> None:
        limits = self._scope.limits
        if self._request and (self._request.lease or limits.max_concurrency or limits.tokens_per_month):
            await self._store.renew(self._scope, self._request)
            self._renew_later()
