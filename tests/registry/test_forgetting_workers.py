"""A removed tenant leaves the metrics of every worker, whichever of them took the removal."""

import asyncio

import httpx

from tests.support.admin import bearer
from tests.support.gateway import ADMIN_KEY, CHAT, base_policy, eventually
from tests.support.process import gateway_process


async def test_no_worker_keeps_the_series_of_a_removed_tenant(upstream, sqlite_url, redis_url):
    stores = {"database_url": sqlite_url, "redis_url": redis_url, "secret": "s" * 32}
    settings = {"workers": 2, "admin_listen": "127.0.0.1:0", "admin_key": ADMIN_KEY, **stores}
    once = httpx.Limits(max_keepalive_connections=0)
    async with httpx.AsyncClient(trust_env=False, timeout=60, limits=once, headers=bearer(ADMIN_KEY)) as http:
        with gateway_process(base_policy(upstream.url), **settings) as served:
            await eventually(lambda: len(served.events("listening")) == 2)
            admin = served.events("listening")[0]["admin_url"]
            await http.put(admin + "/tenants/acme", json={})
            key = bearer((await http.post(admin + "/tenants/acme/keys")).json()["key"])

            async def both_have_served():
                await asyncio.gather(*(http.post(served.url + CHAT, json={}, headers=key) for _ in range(8)))
                records = served.events("request", "audit")
                return len({record["chain"] for record in records if record.get("tenant") == "acme"}) == 2

            async def is_listed():
                return 'tenant="acme"' in (await http.get(admin + "/metrics")).text

            async def is_forgotten():
                return not await is_listed()

            await eventually(both_have_served)
            assert await is_listed()
            await http.delete(admin + "/tenants/acme")
            await eventually(is_forgotten)
