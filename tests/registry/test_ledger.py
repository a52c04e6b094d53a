import csv
import io
from collections import Counter, defaultdict
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from decimal import Decimal
from itertools import product
from urllib.parse import quote

from redis import Redis

from kvfence.admin.usage_formats import plain_cells
from kvfence.errors import DatabaseUnavailableError
from kvfence.registry import ledger, usage
from kvfence.registry.database import Database, WriteLock
from kvfence.registry.schema import AMOUNTS, SUMMED
from kvfence.registry.schema import USAGE as LEDGER
from tests.support.admin import rows_once, sign_up, usage_of
from tests.support.gateway import CHAT, HIT, MISS, chat, eventually, running_gateway
from tests.support.redis import redis_server
from tests.support.upstream import USAGE, JSONResponse, PausedReply, chunk, completion


async def test_it_counts_misses_hits_cached_tokens_and_abandoned_streams(gateway, upstream):
    upstream.will(completion(usage={**USAGE, "prompt_tokens_details": {"cached_tokens": 8}}))
    upstream.will(JSONResponse({"error": {"message": "No."}}, 404), PausedReply(chunk({"content": "Hi"})))
    for body in (chat(), chat(), chat(), chat(model="absent"), b"{"):
        await gateway.post(body)
    async with gateway.http.stream(
        "POST", CHAT, json=chat(model="n", stream=True), headers={"api-key": "kvf_key-of-a"}
    ) as reply:
        await anext(reply.aiter_bytes())
    record = await gateway.record_of(reply)
    served, abandoned = await rows_once(gateway, 4)
    labels = {"day": record["time"][:10], "tenant": "a", "model": "m", "key_id": record["key_id"]}
    tokens = {"prompt_tokens": 9, "cached_tokens": 8, "completion_tokens": 4, "saved_tokens": 26}
    unpriced = {"key_name": None, "user": None, "engine_model": "m", "cost": None, "unpriced_requests": 1}
    assert served == {**labels, "incarnation": "", "requests": 3, "hits": 2, **tokens, **unpriced}
    assert (record["status"], abandoned["completion_tokens"], abandoned["prompt_tokens"]) == (
        499,
        1,
        record["prompt_tokens"],
    )


async def test_a_tenant_reads_only_its_own_rows_and_the_query_narrows_them(gateway, monkeypatch):
    monkeypatch.setattr(usage, "ROWS_PER_PAGE", 2)
    for tenant, model in ["a1", "a2", "a3", "b1"]:
        await gateway.post(chat(model=model), tenant)
    day = (await rows_once(gateway, 4))[0]["day"]
    own = (await gateway.request("GET", "/v1/usage", params={"from": day})).json()["data"]
    assert [row["tenant"] + row["model"] for row in own] == ["a1", "a2", "a3"]
    assert [len(await usage_of(gateway, **query)) for query in ({"tenant": "b"}, {"to": "2020-01-01"})] == [1, 0]
    (total,) = (await gateway.request("GET", "/v1/usage?group_by=tenant")).json()["data"]
    assert (total["tenant"], total["requests"]) == ("a", 3)
    for query in ("group_by=", "group_by=day,cost"):
        assert (await gateway.request("GET", f"/v1/usage?{query}")).json()["error"]["param"] == "group_by"
    for query in ("tenant=b", "from=June", "from=2030-01-01&to=2020-01-01", "format=xml", f"to={day}&to={day}"):
        assert (await gateway.request("GET", f"/v1/usage?{query}")).status_code == 400


async def test_totals_are_the_sums_of_the_rows_wherever_the_pages_end(gateway, database_url, monkeypatch):
    for name, size in {"ROWS_PER_PAGE": 51, "TOTALS_PER_PAGE": 5, "ROWS_PER_SUM": 150, "TENANTS_PER_SUM": 2}.items():
        monkeypatch.setattr(usage, name, size)
    days = ["2026-04-30", "2026-05-31", "2026-06-01", "2026-06-02"]
    keys = product(days, "abc", ["", "2"], "mn", "kl", ["", "u"], ["", "m2"])
    written = [
        dict(zip(LEDGER.primary_key.columns.keys(), key, strict=True))
        | dict(zip(SUMMED, [at + 9, 1, *range(at, at + 4), at + 2, at * 10**13, at * 2003], strict=True))
        | {"key_name": f"{key[4]}'s name"}
        for at, key in enumerate(keys)
    ]
    with closing(Database(database_url)) as database, database.writing(WriteLock.USAGE) as connection:
        connection.execute(LEDGER.insert(), written)
    period = {"from": "2026-05-01"}
    rows = [row | {"month": row["day"][:7]} for row in await usage_of(gateway, **period)]
    assert sorted(row["prompt_tokens"] for row in rows) == list(range(96, 384))
    for group_by in ("tenant", "day", "month", "model,key_id", "tenant,day,user", "month,user,engine_model"):
        names = group_by.replace("tenant", "tenant,incarnation").replace("key_id", "key_id,key_name").split(",")
        groups = defaultdict(list)
        for row in rows:
            groups[tuple(row[name] for name in names)].append(row)
        expected = [
            dict(zip(names, key, strict=True))
            | {name: sum(row[name] for row in group) for name in (*AMOUNTS, "unpriced_requests")}
            | {"first_day": group[0]["day"], "last_day": group[-1]["day"]}
            | {"cost": sum(Decimal(row["cost"]) for row in group)}
            for key, group in groups.items()
        ]
        totals = [row | {"cost": Decimal(row["cost"])} for row in await usage_of(gateway, group_by=group_by, **period)]
        assert len(totals) == len(expected)
        assert [total for total in expected if total not in totals] == []
    empty = await gateway.admin("GET", "/usage?group_by=month&format=csv&to=2020-01-01")
    assert empty.text == ",".join(["month", *AMOUNTS, "first_day", "last_day", "cost", "unpriced_requests"]) + "\r\n"


async def test_csv_keeps_names_as_text_and_no_name_or_count_blocks_the_ledger(gateway, upstream):
    name = '=HYPERLINK("x"),y'
    headers = await sign_up(gateway, quote(name, safe=""))
    upstream.will(completion(usage={"prompt_tokens": 2**63, "completion_tokens": 1}))
    for model in ("@m\0", "+m"):
        assert await gateway.status_of(chat(model=model), headers=headers) == MISS
    await rows_once(gateway, 2)
    reply = await gateway.admin("GET", "/usage?format=csv")
    rows = list(csv.DictReader(io.StringIO(reply.text)))
    assert {(row["tenant"], row["model"]) for row in rows} == {(f"'{name}", "'+m"), (f"'{name}", "'@m\ufffd")}
    assert (list(rows[0]), reply.headers["content-type"]) == (
        list((await usage_of(gateway))[0]),
        "text/csv; charset=utf-8",
    )


async def test_a_flush_whose_confirmation_is_lost_counts_once(gateway, monkeypatch):
    writing, calls = Database.writing, Counter()

    @contextmanager
    def unconfirmed(self, lock):
        with writing(self, lock) as connection:
            yield connection
        calls[lock] += 1
        if lock is WriteLock.USAGE and calls[lock] % 3:
            raise DatabaseUnavailableError

    monkeypatch.setattr(Database, "writing", unconfirmed)
    for flushes in (3, 6):
        await gateway.post()
        await eventually(lambda: calls[WriteLock.USAGE] >= flushes)  # noqa: B023
    assert sum(row["requests"] for row in await usage_of(gateway)) == 2


async def test_a_clean_shutdown_loses_nothing(gateway, tmp_path, monkeypatch):
    monkeypatch.setattr(ledger, "FLUSH_SECONDS", 3600)
    monkeypatch.setattr(ledger, "ROWS_PER_FLUSH", 2)
    async with running_gateway(tmp_path, gateway.policy, database_url=gateway.settings.database_url) as brief:
        for model in "12345":
            await brief.post(chat(model=model))
        assert await usage_of(gateway) == []
    assert len(await usage_of(gateway)) == 5


async def test_the_months_tokens_outlast_redis_and_the_gateways(launch, database_url, upstream):
    with redis_server() as server, Redis.from_url(server.url) as redis:
        gateway = await launch(redis_url=server.url)
        acme = await sign_up(gateway, "acme")
        upstream.will(completion(), completion())
        for question in ("one", "two"):
            await gateway.post(chat(question), headers=acme)
        await rows_once(gateway, 2)
        await gateway.admin("PATCH", "/tenants/acme", json={"plan": "free"})
        redis.flushall()
        restarted = await launch(redis_url=server.url)
        refused = await restarted.post(chat("three"), headers=acme)
        assert (refused.status_code, refused.json()["error"]["code"]) == (429, "insufficient_quota")
        await restarted.admin("PATCH", "/tenants/acme", json={"limit_policy": {"tokens_per_month": 28}})
        assert [await restarted.status_of(chat("three"), headers=acme) for _ in range(2)] == [MISS, HIT]
        assert (await restarted.post(chat("four"), headers=acme)).status_code == 429
        restarted.clock.skipped = 86_400 * (32 - datetime.now(UTC).day)
        assert await restarted.status_of(chat("four"), headers=acme) == MISS


def test_a_name_that_a_spreadsheet_would_convert_stays_text():
    converted, kept = ["007", "1e5", "2027-06", "1" * 17, "TRUE"], ["42", "acme", "3m"]
    assert list(plain_cells("tenant", converted + kept)) == [f"'{name}" for name in converted] + kept
