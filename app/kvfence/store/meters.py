"""Limits and leases in this process: for the in-process store, and for Redis's while that is away."""

from collections import Counter, defaultdict

from kvfence.store.claims import ANYONE, LEASE_SECONDS, WINDOW_SECONDS, Admission, Claim, Ruling, Settlement
from kvfence.tenancy.scope import Scope


class _Window:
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
        """A second cannot give back more than it holds, so one that has left the window gives back nothing."""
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


class _Meter:
    def __init__(self) -> None:
        self.requests, self.tokens = _Window(), _Window()
        self.slots: dict[str, float] = {}
        self.leases: dict[str, tuple[str, float]] = {}

    def holder_of(self, lease: str, now: float) -> str:
        holder, due = self.leases.get(lease, ("", 0))
        return holder if due > now else ""

    def is_full(self, most: int, now: float) -> bool:
        if len(self.slots) >= most:
            self.slots = {claim: due for claim, due in self.slots.items() if due > now}
        return len(self.slots) >= most


class Meters:
    def __init__(self) -> None:
        self._meters: defaultdict[str, _Meter] = defaultdict(_Meter)

    def admit(self, scope: Scope, claim: Claim, missed: bool, now: float, local: bool = False) -> Admission:
        meter, limits, second = self._meter(scope, now), scope.limits, int(now)
        holder = meter.holder_of(claim.lease, now)
        ruling, retry = self._rule(meter, scope, claim, missed, holder, now)
        if claim.counts and limits.requests_per_minute and not retry:
            meter.requests.add(second, 1)
        if ruling is Ruling.RESERVED:
            meter.tokens.add(second, claim.tokens if limits.tokens_per_minute else 0)
            if limits.max_concurrency:
                meter.slots[claim.id] = now + LEASE_SECONDS
            # Without Redis nothing is stored, so there is nothing to wait for.
            if claim.lease and not holder and not local:
                meter.leases[claim.lease] = claim.id, now + LEASE_SECONDS
        requests = meter.requests.used if limits.requests_per_minute else 0
        tokens = meter.tokens.used if limits.tokens_per_minute else 0
        return Admission(ruling, second, requests, tokens, retry, holder if ruling is Ruling.WAIT else "", local)

    def renew(self, scope: Scope, claim: Claim, now: float) -> None:
        meter = self._meter(scope, now)
        if claim.id in meter.slots:
            meter.slots[claim.id] = now + LEASE_SECONDS
        if meter.holder_of(claim.lease, now) == claim.id:
            meter.leases[claim.lease] = claim.id, now + LEASE_SECONDS

    def settle(self, scope: Scope, settlement: Settlement, now: float) -> None:
        meter = self._meter(scope, now)
        meter.slots.pop(settlement.id, None)
        if meter.leases.get(settlement.lease, ("", 0))[0] == settlement.id:
            del meter.leases[settlement.lease]
        if settlement.refund_from:
            meter.requests.add(settlement.refund_from, -1)
        if settlement.tokens and scope.limits.tokens_per_minute:
            meter.tokens.add(int(now) if settlement.tokens > 0 else settlement.reserved_at, settlement.tokens)

    def _meter(self, scope: Scope, now: float) -> _Meter:
        meter = self._meters[scope.namespace]
        meter.requests.advance(int(now))
        meter.tokens.advance(int(now))
        return meter

    @staticmethod
    def _rule(meter: _Meter, scope: Scope, claim: Claim, missed: bool, holder: str, now: float) -> tuple[Ruling, int]:
        """With the seconds after which to try again, if it is a refusal."""
        requests, tokens, slots = (
            scope.limits.requests_per_minute,
            scope.limits.tokens_per_minute,
            scope.limits.max_concurrency,
        )
        if claim.counts and requests and meter.requests.used >= requests:
            return Ruling.OVER_REQUESTS, meter.requests.seconds_until(requests - 1)
        if claim.reserve == "never" or (claim.reserve == "on_miss" and not missed):
            return Ruling.COUNTED, 0
        if holder and claim.waits_for in (ANYONE, holder):
            return Ruling.WAIT, 0
        if tokens and meter.tokens.used + claim.tokens > tokens:
            return Ruling.OVER_TOKENS, meter.tokens.seconds_until(tokens - claim.tokens)
        if slots and meter.is_full(slots, now):
            return Ruling.OVER_CONCURRENCY, 1
        return Ruling.RESERVED, 0
