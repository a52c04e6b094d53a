"""How much of each Redis primary is for entries, and which tenants share it."""

import math
import time
from collections import defaultdict
from collections.abc import Callable

from redis.crc import key_slot

from kvfence.policy.models import CachePolicy
from kvfence.store.redis.topology import NodeAddress, Routes
from kvfence.store.shares import Quotas, Share, cost_of_quota
from kvfence.telemetry.logs import Log

WARN_SECONDS = 600


def capacity_of(maxmemory: int) -> int:
    """The last fifth is for limits and Redis's buffers, so that Redis itself never has to evict or refuse."""
    return maxmemory * 4 // 5


class ShardCapacities:
    """Tenants are identified by their generation key. The scripts report `maxmemory`, which is 0 if it is not set."""

    def __init__(self, routes: Callable[[], Routes], log: Log) -> None:
        self._current_routes = routes
        self._log = log
        self._routes: Routes = []
        self._costs: dict[str, int] = {}
        self._quotas: defaultdict[NodeAddress | None, Quotas] = defaultdict(Quotas)
        self._maxmemory: dict[NodeAddress | None, int] = {}
        self._quiet_until = 0.0

    def enrol(self, key: str, policy: CachePolicy) -> None:
        cost = self._costs[key] = cost_of_quota(policy)
        self._quotas[self._address_of(key)].set(key, cost)

    def forget(self, key: str) -> None:
        self._quotas[self._address_of(key)].remove(key)
        self._costs.pop(key, None)

    def maxmemory(self, key: str) -> int:
        return self._maxmemory.get(self._address_of(key), 0)

    def share(self, key: str) -> Share:
        capacity = capacity_of(self.maxmemory(key))
        return self._quotas[self._address_of(key)].share_of(capacity)

    def largest_value(self, key: str) -> float:
        """Returns the largest size worth sending, since a value fills Redis's buffers even if it is then refused."""
        return self.maxmemory(key) / 8 or math.inf

    def observe(self, key: str, maxmemory: int, is_full: bool) -> None:
        self._maxmemory[self._address_of(key)] = maxmemory
        if is_full and time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + WARN_SECONDS
            self._log.warning("store_full", maxmemory=maxmemory)

    def _address_of(self, key: str) -> NodeAddress | None:
        former, self._routes = self._routes, self._current_routes()
        if self._routes is not former and self._routes != former:
            self._regroup()
        return self._routes[key_slot(key.encode())] if self._routes else None

    def _regroup(self) -> None:
        self._quotas.clear()
        for key, cost in self._costs.items():
            self._quotas[self._routes[key_slot(key.encode())]].set(key, cost)
