"""Applies a lowered TTL or quota to what is already stored, even for a tenant that sends nothing more."""

import asyncio
from collections.abc import Iterable

from kvfence.errors import StoreUnavailableError
from kvfence.policy.models import CachePolicy
from kvfence.store.contract import Store
from kvfence.tenancy.scope import Scope
from kvfence.tenancy.tenant import Tenant

RETRY_SECONDS = 5


class Retention:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._applied: dict[str, CachePolicy] = {}
        self._due: asyncio.Queue[Tenant] = asyncio.Queue()

    def apply(self, tenants: Iterable[Tenant]) -> None:
        for tenant in tenants:
            if self._applied.get(tenant.id) != tenant.cache_policy:
                self._applied[tenant.id] = tenant.cache_policy
                self._due.put_nowait(tenant)

    async def run(self) -> None:
        while True:
            tenant = await self._due.get()
            while self._applied[tenant.id] == tenant.cache_policy and not await self._tidied(tenant):  # noqa: ASYNC110
                await asyncio.sleep(RETRY_SECONDS)
            await asyncio.sleep(0)

    async def _tidied(self, tenant: Tenant) -> bool:
        try:
            await self._store.tidy(Scope(tenant))
        except StoreUnavailableError:
            return False
        return True
