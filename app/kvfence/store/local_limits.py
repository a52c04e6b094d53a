"""Per-process limits and leases, for the in-memory store and as the fallback while Redis is unreachable."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from kvfence.auth.accounts import NOTHING, Account, Spend
from kvfence.auth.scope import Scope
from kvfence.policy.money import MILLIONTH
from kvfence.store.limits import (
    ANYONE,
    BUDGET_REFUSALS,
    LEASE_SECONDS,
    MOST_MILLIONTHS,
    WINDOW_SECONDS,
    Admission,
    Decision,
    LimitRequest,
    Settlement,
    Used,
    month_floor,
    month_of,
    whole_millionths,
)

_MOST = Spend(MOST_MILLIONTHS, MOST_MILLIONTHS * MILLIONTH)
Ruling = tuple[Decision, int, int]
"""A decision, the seconds after which to retry (0 unless it is a refusal), and the index of the refusing account."""


class _SlidingWindow:
    """Amounts by second, over the last minute."""

    def __init__(self) -> None:
        self._amounts: Counter[int] = Counter()
        self._checked = 0
        self.used = 0

    def advance(self, second: int) -> None:
        if second != self._checked:
            self._amounts = Counter({at: n for at, n in self._amounts.items() if at > second - WINDOW_SECONDS})
            self._checked, self.used = second, self._amounts.total()

    def add(self, second: int, amount: int) -> None:
        """A refund is capped at what that second holds, so a second that has left the window refunds nothing."""
        amount = max(amount, -self._amounts[second])
        self._amounts[second] += amount
        self.used += amount

    def seconds_until(self, most: int) -> int:
        left = self.used
        for at, amount in sorted(self._amounts.items()):
            left -= amount
            if left <= most:
                return at + WINDOW_SECONDS - self._checked
        return WINDOW_SECONDS


class _MonthHolds:
    """The part of a budget that requests in flight have reserved."""

    def __init__(self) -> None:
        self._by_request: dict[str, tuple[int, float]] = {}
        self._checked = self._total = 0

    def total(self, now: float) -> int:
        if int(now) != self._checked:
            self._checked = int(now)
            for request in [request for request, (_, due) in self._by_request.items() if due <= now]:
                self.release(request)
        return self._total

    def hold(self, request: str, amount: int, now: float) -> None:
        self.release(request)
        self._by_request[request] = amount, now + LEASE_SECONDS
        self._total += amount

    def renew(self, request: str, now: float) -> None:
        if request in self._by_request:
            self.hold(request, self._by_request[request][0], now)

    def release(self, request: str) -> None:
        self._total -= self._by_request.pop(request, (0, 0))[0]


class _Counters:
    """One account's."""

    def __init__(self) -> None:
        self.requests, self.tokens = _SlidingWindow(), _SlidingWindow()
        self.slots: dict[str, float] = {}
        self.month, self.spent = "", NOTHING
        self.holds = _MonthHolds(), _MonthHolds()

    def count_month(self, account: Account, month: str, floor: Spend, added: Spend = NOTHING) -> Spend:
        """Returns the counts of the budgets that the account has."""
        before = self.spent if month == self.month else NOTHING
        measures = zip(account.budget, before, floor, added, _MOST, strict=True)
        counts = [min(max(old, least) + more, most) if limit else old for limit, old, least, more, most in measures]
        self.month, self.spent = month, Spend(*counts)
        return Spend(*(count if limit else 0 for limit, count in zip(account.budget, counts, strict=True)))

    def over_budget(self, account: Account, needs: Spend, now: float) -> Decision | None:
        measures = zip(BUDGET_REFUSALS, account.budget, self.spent, self.holds, _rounded(needs), strict=True)
        for refusal, limit, spent, holds, need in measures:
            if limit and need and spent + holds.total(now) + need > limit:
                return refusal
        return None

    def is_full(self, most: int, now: float) -> bool:
        if len(self.slots) >= most:
            self.slots = {request: due for request, due in self.slots.items() if due > now}
        return len(self.slots) >= most

    def reserve(self, account: Account, request: LimitRequest, now: float) -> None:
        if account.tokens:
            self.tokens.add(int(now), request.tokens)
        if account.concurrency:
            self.slots[request.id] = now + LEASE_SECONDS
        for limit, holds, amount in zip(account.budget, self.holds, _rounded(request.hold), strict=True):
            if limit and amount:
                holds.hold(request.id, amount, now)

    def settle(self, account: Account, settlement: Settlement, now: float) -> None:
        self.slots.pop(settlement.id, None)
        for holds in self.holds:
            holds.release(settlement.id)
        if settlement.refund_from and account.requests:
            self.requests.add(settlement.refund_from, -1)
        if settlement.tokens and account.tokens:
            self.tokens.add(int(now) if settlement.tokens > 0 else settlement.reserved_at, settlement.tokens)
        if account.has_budget:
            self.count_month(account, month_of(now), NOTHING, settlement.used)


def _rounded(spend: Spend) -> tuple[int, int]:
    return spend.tokens, whole_millionths(spend.cost) * MILLIONTH


_Opened = list[tuple[Account, _Counters]]


class _TenantState:
    def __init__(self) -> None:
        self.leases: dict[str, tuple[str, float]] = {}
        self._by_key: defaultdict[str, _Counters] = defaultdict(_Counters)

    def holder_of(self, lease: str, now: float) -> str:
        holder, due = self.leases.get(lease, ("", 0))
        return holder if due > now else ""

    def open(self, accounts: Sequence[Account], second: int) -> _Opened:
        opened = []
        for account in accounts:
            counters = self._by_key[account.key_id]
            counters.requests.advance(second)
            counters.tokens.advance(second)
            opened.append((account, counters))
        return opened


class LocalLimits:
    def __init__(self) -> None:
        self._by_tenant: defaultdict[str, _TenantState] = defaultdict(_TenantState)

    def admit(self, scope: Scope, request: LimitRequest, missed: bool, now: float, local: bool = False) -> Admission:
        tenant, second = self._by_tenant[scope.namespace], int(now)
        opened, holder = tenant.open(request.accounts, second), tenant.holder_of(request.lease, now)
        months = [NOTHING] * len(opened)
        for index, (account, counters) in enumerate(opened if missed or request.reserve == "always" else ()):
            if account.has_budget:
                month = month_of(now)
                months[index] = counters.count_month(account, month, month_floor(scope, request, index, month))
        decision, retry, refused_by = _decide(opened, request, missed, holder, now)
        used = []
        for (account, counters), spent in zip(opened, months, strict=True):
            if request.counts and account.requests and not retry:
                counters.requests.add(second, 1)
            if decision is Decision.RESERVED:
                counters.reserve(account, request, now)
            requests, tokens = account.requests and counters.requests.used, account.tokens and counters.tokens.used
            used.append(Used(requests, tokens, spent))
        # Without Redis nothing is stored, so there is nothing to wait for.
        if decision is Decision.RESERVED and request.lease and not holder and not local:
            tenant.leases[request.lease] = request.id, now + LEASE_SECONDS
        return Admission(decision, second, used, retry, refused_by, holder if decision is Decision.WAIT else "", local)

    def learn_month(self, scope: Scope, request: LimitRequest, admission: Admission, now: float) -> None:
        """Keeps up with Redis's counts, so that an outage does not start the month afresh."""
        for account, used in zip(request.accounts, admission.used, strict=True):
            if used.month != NOTHING:
                [(_, counters)] = self._by_tenant[scope.namespace].open([account], int(now))
                counters.count_month(account, month_of(now), used.month)

    def forget(self, scope: Scope) -> None:
        self._by_tenant.pop(scope.namespace, None)

    def renew(self, scope: Scope, request: LimitRequest, now: float) -> None:
        tenant = self._by_tenant[scope.namespace]
        for _, counters in tenant.open(request.accounts, int(now)):
            for holds in counters.holds:
                holds.renew(request.id, now)
            if request.id in counters.slots:
                counters.slots[request.id] = now + LEASE_SECONDS
        if tenant.holder_of(request.lease, now) == request.id:
            tenant.leases[request.lease] = request.id, now + LEASE_SECONDS

    def settle(self, scope: Scope, settlement: Settlement, now: float) -> None:
        tenant = self._by_tenant[scope.namespace]
        if tenant.leases.get(settlement.lease, ("", 0))[0] == settlement.id:
            del tenant.leases[settlement.lease]
        for account, counters in tenant.open(settlement.accounts, int(now)):
            counters.settle(account, settlement, now)


def _decide(opened: _Opened, request: LimitRequest, missed: bool, holder: str, now: float) -> Ruling:
    for index, (account, counters) in enumerate(opened if request.counts else ()):
        if account.requests and counters.requests.used >= account.requests:
            return Decision.OVER_REQUESTS, counters.requests.seconds_until(account.requests - 1), index
    if request.reserve == "never" or (request.reserve == "on_miss" and not missed):
        return Decision.COUNTED, 0, 0
    if holder and request.waits_for in (ANYONE, holder):
        return Decision.WAIT, 0, 0
    return _decide_reservation(opened, request, now)


def _decide_reservation(opened: _Opened, request: LimitRequest, now: float) -> Ruling:
    """Every budget comes before any rate, so that no client is told to retry in vain."""
    for index, (account, counters) in enumerate(opened):
        if refusal := counters.over_budget(account, request.needs, now):
            return refusal, 1, index
    for index, (account, counters) in enumerate(opened):
        if account.tokens and counters.tokens.used + request.tokens > account.tokens:
            return Decision.OVER_TOKENS, counters.tokens.seconds_until(account.tokens - request.tokens), index
        if account.concurrency and counters.is_full(account.concurrency, now):
            return Decision.OVER_CONCURRENCY, 1, index
    return Decision.RESERVED, 0, 0
