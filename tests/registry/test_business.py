"""Two gateway processes, a Redis and a PostgreSQL, through the life of 200 tenants."""

import asyncio
import json
import secrets
from collections import Counter
from contextlib import ExitStack

import httpx

from tests.registry.conftest import PLANS
from tests.support.admin import bearer, kvfence
from tests.support.gateway import ADMIN_KEY, CHAT, base_policy, chat, eventually
from tests.support.process import gateway_process

NAMES = [f"customer-{number}" for number in range(200)]
AMOUNTS = ("requests", "hits", "prompt_tokens", "cached_tokens", "completion_tokens", "saved_tokens")


class Fleet:
    def __init__(self, http, gateways):
        self.http, self.keys = http, {}
        self.urls = [served.events("listening")[0] for served in gateways]

    async def admin(self, method, path, at=0, **options):
        """Retries a 503, as a sign-up service would."""

        async def attempt():
            headers = {**bearer(ADMIN_KEY), "idempotency-key": path}
            reply = await self.http.request(method, self.urls[at]["admin_url"] + path, headers=headers, **options)
            return reply.status_code != 503 and reply.raise_for_status()

        return (await eventually(attempt)).json()

    async def ask(self, name, at, body=None):
        reply = await self.http.post(self.urls[at]["url"] + CHAT, json=body or chat(), headers=bearer(self.keys[name]))
        return reply.status_code

    async def sign_up(self, name, at):
        await self.admin("PUT", f"/tenants/{name}", at, json={"plan": "free"})
        self.keys[name] = (await self.admin("POST", f"/tenants/{name}/keys", 1 - at))["key"]
        await self.admin("PATCH", f"/tenants/{name}", at, json={"plan": "pro"})

    async def use(self, name, at):
        bodies = [(at, chat()), (1 - at, chat()), (at, chat(secrets.token_hex(4), stream=True))]
        assert [await self.ask(name, *asked) for asked in bodies] == [200] * 3

    async def each(self, step, names=NAMES):
        async def in_turn(lane):
            for name in names[lane::8]:
                await step(name, lane % 2)

        await asyncio.gather(*map(in_turn, range(8)))

    async def all_answer(self, status):
        async def answers(name, _):
            for at in (0, 1):
                await eventually(lambda: is_status(name, at))  # noqa: B023

        async def is_status(name, at):
            return await self.ask(name, at) == status

        await self.each(answers)


def audited_amounts(path):
    totals = Counter()
    for record in map(json.loads, path.read_text().splitlines()):
        if record["event"] == "request" and record["status"] == 200:
            used = {name: record[name] or 0 for name in ("prompt_tokens", "cached_tokens", "completion_tokens")}
            saved = {"hits": 1, "saved_tokens": used["prompt_tokens"] + used["completion_tokens"]}
            row = record["time"][:10], record["tenant"], record["model"], record["key_id"]
            amounts = {"requests": 1, **(saved if record["cache"] == "hit" else used)}
            totals.update({(*row, name): amount for name, amount in amounts.items()})
    return +totals


async def test_200_tenants_from_sign_up_to_removal_through_two_crashes(
    own_postgres, redis_url, upstream, start, tmp_path
):
    database_url, secret, log = own_postgres.new_database(), secrets.token_hex(32), tmp_path / "audit.jsonl"
    settings = {"database_url": database_url, "redis_url": redis_url, "secret": secret, "admin_key": ADMIN_KEY}
    policy = {**base_policy(upstream.url, ()), "plans": PLANS}
    async with httpx.AsyncClient(timeout=60) as http:
        with ExitStack() as running:
            serving = (gateway_process(policy, admin_listen="127.0.0.1:0", audit_log=log, **settings) for _ in range(2))
            fleet = Fleet(
                http, await asyncio.gather(*(asyncio.to_thread(running.enter_context, one) for one in serving))
            )

            async def crash_once(is_due):
                await eventually(is_due)
                await asyncio.to_thread(own_postgres.kill)
                await asyncio.to_thread(own_postgres.start)

            await asyncio.gather(fleet.each(fleet.sign_up), crash_once(lambda: len(fleet.keys) > 60))
            await fleet.all_answer(200)
            await asyncio.to_thread(own_postgres.kill)
            await fleet.each(fleet.use)
            await asyncio.to_thread(own_postgres.start)
            await fleet.each(lambda name, at: fleet.admin("PATCH", f"/tenants/{name}", at, json={"disabled": True}))
            await fleet.all_answer(403)
            await fleet.each(lambda name, at: fleet.admin("DELETE", f"/tenants/{name}", at))
            await fleet.all_answer(401)
            assert (await fleet.admin("GET", "/tenants"))["tenants"] == []

    rows = (await (await start(**settings)).admin("GET", "/usage")).json()["data"]
    counted = Counter({(*list(row.values())[:4], name): row[name] for row in rows for name in AMOUNTS})
    assert +counted == audited_amounts(log)
    assert {row["tenant"] for row in rows} == set(NAMES)
    report = await kvfence("audit", "report", log, "--html", tmp_path / "report.html", secret=secret)
    hits = sum(row["hits"] for row in rows)
    assert (report.returncode, f"{hits:,} of {hits:,} hits are traced" in report.stdout) == (0, True), report.stdout
