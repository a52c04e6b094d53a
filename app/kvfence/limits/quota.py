"""What one request takes from its tenant's limits and its key's, and what it gives back.

- A request that the gateway refuses before it is sent costs nothing. Any other counts as one request.
- A miss reserves its expected tokens against the minute and the month, and then pays what it is billed.
  `UpstreamCall.usage` in `pipeline/results.py` decides that. A hit pays nothing.
- The month is held while a request is in flight, so that two requests cannot spend the same tokens or money.
- An abandoned call leaves its whole reservation in the minute, or hanging up would be a way round the rate.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Self

from kvfence.apis.base import ASSUMED_ANSWER_TOKENS, Usage
from kvfence.apis.call import ApiCall
from kvfence.auth.accounts import NOTHING, Account, Spend
from kvfence.auth.scope import Scope
from kvfence.errors import RequestError, UpstreamError
from kvfence.limits import refusals
from kvfence.policy.money import FREE, TokenPrice
from kvfence.store.contract import ReadResult, Store
from kvfence.store.limits import (
    ANYONE,
    BUDGET_REFUSALS,
    WINDOW_SECONDS,
    Admission,
    Decision,
    LimitRequest,
    ReserveWhen,
    Settlement,
    month_of,
)

RENEW_SECONDS = 4
SMALL_BODY_BYTES = 512 * 2**10
OPEN_ANSWER_TOKENS = 16_384
"""What an answer with no `max_tokens` holds of the month. Few are longer, so together they seldom overshoot it."""
_LEAST = Spend(1, 0)
_UNLIMITED = (2**62, 0)

Begin = Callable[[LimitRequest], Awaitable[ReadResult]]


class QuotaLease:
    """A request is priced, admitted, charged if it reaches the engine, and settled when its `async with` block ends."""

    def __init__(
        self, store: Store, scope: Scope, accounts: Sequence[Account], request_id: str, at_limit: set[tuple[str, str]]
    ) -> None:
        """`at_limit` is shared by all leases, and has the accounts that were last seen with no request left."""
        self._store = store
        self._scope = scope
        self._accounts = accounts
        self._id = request_id
        self._at_limit = at_limit
        self._reserved_tokens = self._counted_at = 0
        self._needs, self._hold, self._used = _LEAST, NOTHING, NOTHING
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
        for account in self._accounts:
            if account.requests and (is_large or self._name_of(account) in self._at_limit):
                return await self.admit("never")

    def price(
        self, prompt_tokens: int, answer_tokens: int = 0, call: ApiCall | None = None, price: TokenPrice | None = FREE
    ) -> None:
        """`answer_tokens` is what the answer is expected to take. `call` says how much more it may.

        A generous max_tokens should not make a request impossible, so it reserves no more than a minute's limit. The
        month is a cap and not a rate, so all that a request asks for has to fit in it.
        """
        self.require_price(price)
        reserved, has_budget = prompt_tokens + answer_tokens, False
        for account in self._accounts:
            if 0 < account.tokens < reserved:
                reserved = account.tokens
            has_budget = has_budget or account.has_budget
        self._reserved_tokens = max(prompt_tokens, reserved)
        if has_budget:
            asked, most, price = answer_tokens, answer_tokens, price or FREE
            if call and (longest := call.api.answer_tokens(call.body, OPEN_ANSWER_TOKENS)) > answer_tokens:
                # A lone answer of no stated length may take the last of a budget. Several must each have room.
                if answer_tokens <= ASSUMED_ANSWER_TOKENS:
                    asked = call.api.answer_tokens(call.body, 0)
                most = max(asked, min([longest, *self._affordable_answers(prompt_tokens, price)]))
            cost = price.most_for(prompt_tokens, asked)
            self._needs = Spend(prompt_tokens + asked or 1, cost or int(price != FREE))
            self._hold = Spend(prompt_tokens + most, price.most_for(prompt_tokens, most))

    def require_price(self, price: TokenPrice | None) -> None:
        if price is None and any(account.budget.cost for account in self._accounts):
            raise refusals.unpriced()

    def _affordable_answers(self, prompt_tokens: int, price: TokenPrice) -> Iterator[int]:
        """The answer that each whole budget would pay for. A key that held more could block its team."""
        for account in self._accounts:
            if account.budget.tokens:
                yield account.budget.tokens - prompt_tokens
            if account.budget.cost and price.completion:
                # Rounded up, or the remainder would let in a second answer of any length.
                yield -((price.most_for(prompt_tokens, 0) - account.budget.cost) // price.completion)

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
        self._request = LimitRequest(*asked, self._accounts, self._needs, self._hold)
        self._is_unanswered = True
        read = await begin(self._request)
        self._accept(read.admission)
        return read

    def _accept(self, admission: Admission | None) -> None:
        if admission is None:
            return
        is_first, self._admission, self._is_unanswered = self._admission is None, admission, False
        for account, used in zip(self._accounts, admission.used, strict=True):
            if account.requests:
                self._counted_at = admission.second if is_first and not admission.retry_seconds else self._counted_at
                if used.requests >= account.requests:
                    self._at_limit.add(self._name_of(account))
                elif self._at_limit:
                    self._at_limit.discard(self._name_of(account))
        if admission.retry_seconds:
            self._is_refunded = True
            raise self._refusal(admission)
        if self.is_reserved:
            self._renew_later()

    def _name_of(self, account: Account) -> tuple[str, str]:
        return self._scope.namespace, account.key_id

    def charge(self, usage: Usage, is_abandoned: bool = False, cost: int | None = None) -> None:
        """An empty usage means that the engine did no work."""
        if self._admission and self.is_reserved and usage.prompt_tokens is not None:
            self._used = Spend(usage.total_tokens, cost or 0)
            self._charged_tokens = max(usage.total_tokens, self._reserved_tokens if is_abandoned else 0)
            for index in range(len(self._accounts)):
                self._note_month(self._admission, index)

    def _note_month(self, admission: Admission, index: int) -> None:
        account, before, tenant = self._accounts[index], admission.used[index].month, self._scope.tenant
        if account.has_budget:
            total = Spend(before.tokens + self._used.tokens, before.cost + self._used.cost)
            tenant.spending.saw(tenant.subject, account.key_id, month_of(admission.second), total)

    async def settle(self) -> None:
        """Tells the store in a call of its own, unless `settlement` has gone with another call."""
        if settlement := self.settlement():
            await self._store.finish(self._scope, b"", {}, None, settlement)

    def settlement(self) -> Settlement | None:
        """Closes the lease. Returns None if it was closed before, or if the store has nothing to correct."""
        request, admission, accounts = self._request, self._admission, self._accounts
        if self._is_settled or request is None:
            return None
        self._is_settled = True
        if self._renewal:
            self._renewal.cancel()
        refund_from = self._counted_at if self._is_refunded else 0
        # A request that was cancelled while it waited for the store may have been granted all the same.
        may_hold = self._is_unanswered or self.is_reserved
        if not refund_from and not (
            may_hold and (request.lease or any(one.counts_tokens or one.concurrency for one in accounts))
        ):
            return None
        if admission is None:
            return Settlement(self._id, request.lease, accounts=accounts)
        tokens = (self._charged_tokens or 0) - self._reserved_tokens if self.is_reserved else 0
        second, used = admission.second, self._used
        return Settlement(self._id, request.lease, tokens, second, refund_from, admission.local, used, accounts)

    def headers(self) -> Mapping[str, str]:
        """Each rate is shown for the account that has the least left of it."""
        admission, headers = self._admission, dict[str, str]()
        if admission is None:
            return headers
        requests = tokens = _UNLIMITED
        for account, used in zip(self._accounts, admission.used, strict=True):
            if account.requests and (left := account.requests - used.requests) < requests[0]:
                requests = left, account.requests
            if account.tokens and (left := account.tokens - used.tokens) < tokens[0]:
                tokens = left, account.tokens
        for kind, (left, limit) in (("requests", requests), ("tokens", tokens)):
            if limit:
                reset = admission.retry_seconds if admission.decision == kind else WINDOW_SECONDS * (left < limit)
                headers[f"x-ratelimit-limit-{kind}"] = str(limit)
                headers[f"x-ratelimit-remaining-{kind}"] = str(max(left, 0))
                headers[f"x-ratelimit-reset-{kind}"] = f"{reset}s"
        return headers

    def _refusal(self, admission: Admission) -> RequestError:
        account, tenant = self._accounts[admission.refused_by], self._scope.tenant
        if admission.decision not in BUDGET_REFUSALS:
            return refusals.over_rate(account, admission, self._reserved_tokens, self.headers())
        error = refusals.over_budget(account, admission, self._needs, self.headers())
        self._note_month(admission, admission.refused_by)
        if error.code == refusals.SPENT:
            measure, month = BUDGET_REFUSALS.index(admission.decision), month_of(admission.second)
            tenant.spending.refused(tenant.subject, account.key_id, month, measure, account.budget[measure])
        return error

    def _renew_later(self) -> None:
        self._renewal = asyncio.get_running_loop().call_later(RENEW_SECONDS, self._start_renewing)

    def _start_renewing(self) -> None:
        self._renewal = asyncio.create_task(self._renew())

    async def _renew(self) -> None:
        if self._request and (self._request.lease or any(one.concurrency or one.has_budget for one in self._accounts)):
            await self._store.renew(self._scope, self._request)
            self._renew_later()
