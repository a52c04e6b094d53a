"""How tenants share a store that is smaller than the sum of their quotas. `lua/share.lua` applies the same rule.

Three quarters of the capacity are divided evenly, and a tenant can always fill its share. It can hold more only while
the whole store holds less than that share and the last quarter, so the others' shares always fit beside what it holds.
"""

from collections import Counter
from typing import NamedTuple

from kvfence.policy.models import CachePolicy

ENTRY_COST = 1024
"""Bytes of overhead per entry, in either store: its id, metadata and index entries, and those of its vector record."""
TENANT_COST = 8192
"""Bytes of overhead per tenant: its indexes, timer, counts and limits."""


def cost_of(entries: int, size: int) -> int:
    """The memory that a tenant's entries take at most. An allocator can round a value up by a quarter."""
    return TENANT_COST + entries * ENTRY_COST + size + size // 4 if entries else 0


def cost_of_quota(policy: CachePolicy) -> int:
    return cost_of(policy.max_entries, policy.max_bytes)


class Share(NamedTuple):
    capacity: int
    even: int
    """What each tenant can hold, whatever the others do."""
    lending_limit: int
    """A tenant can hold more than `even` while the whole store holds less than this."""

    def allowance(self, held: int, used: int) -> int:
        """The most that a tenant may hold after a write, given what it and the whole store hold now."""
        fair = max(self.even, held + self.lending_limit - used)
        return min(fair, held + max(self.capacity - used, 0))


class Quotas:
    """The quotas of the tenants that use one store, or one shard of it."""

    def __init__(self) -> None:
        self._costs: dict[str, int] = {}
        self._tenants_by_cost: Counter[int] = Counter()
        self._share: Share | None = None

    def set(self, tenant: str, cost: int) -> None:
        former = self._costs.get(tenant)
        if former == cost:
            return
        if former is not None:
            self._tenants_by_cost[former] -= 1
        self._tenants_by_cost[cost] += 1
        self._costs[tenant], self._share = cost, None

    def remove(self, tenant: str) -> None:
        if (cost := self._costs.pop(tenant, None)) is not None:
            self._tenants_by_cost[cost] -= 1
            self._share = None

    def share_of(self, capacity: int) -> Share:
        if self._share is None or self._share.capacity != capacity:
            self._share = self._divide(capacity)
        return self._share

    def _divide(self, capacity: int) -> Share:
        """A tenant whose quota is below the even share leaves the difference to the other tenants."""
        costs = sorted(self._tenants_by_cost.items())
        if sum(cost * count for cost, count in costs) <= capacity:
            return Share(capacity, capacity, capacity)
        lent = capacity // 4
        left, tenants = capacity - lent, len(self._costs)
        for cost, count in costs:
            if cost * tenants > left:
                break
            left, tenants = left - cost * count, tenants - count
        return Share(capacity, left // tenants, left // tenants + lent)
