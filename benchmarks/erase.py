"""How long another tenant's lookups take while 100,000 entries are erased.

Run from the checkout: python -m benchmarks.erase
"""

import asyncio
import time

from kvfence.store.redis import RedisStore
from kvfence.telemetry.logs import open_log
from tests.store.support import Tenants, put
from tests.support.redis import redis_server

ENTRIES = 100_000


async def main(url):
    store, tenants = RedisStore(url, open_log()), Tenants()
    large, other = tenants.scope("a", max_entries=ENTRIES), tenants.scope("b")
    for start in range(0, ENTRIES, 1000):
        await put(store, large, {f"id{n}": bytes(1000) for n in range(start, start + 1000)})
    began, waits = time.perf_counter(), []
    erasing = asyncio.create_task(store.erase(large))
    while not erasing.done():
        asked = time.perf_counter()
        await store.begin(other, ["id"])
        waits.append((time.perf_counter() - asked) * 1000)
    print(f"{erasing.result().entries:,} entries erased in {time.perf_counter() - began:.1f} s")
    print(f"the other tenant's lookups: median {sorted(waits)[len(waits) // 2]:.1f} ms, longest {max(waits):.1f} ms")
    await store.close()


if __name__ == "__main__":
    with redis_server() as server:
        asyncio.run(main(server.url))
