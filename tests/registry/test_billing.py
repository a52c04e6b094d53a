"""Rows that can be billed from: names, people, aliases and exact costs, in each format."""

import csv
import io
from contextlib import closing

import pytest

from kvfence.admin.usage_formats import excel_cells
from kvfence.auth.keys import digest_of
from kvfence.cli.tables import print_usage
from kvfence.registry import usage
from kvfence.registry.database import Database, WriteLock
from kvfence.registry.schema import AMOUNTS
from kvfence.registry.schema import USAGE as LEDGER
from tests.support.admin import issue, rows_once, sign_up, usage_of
from tests.support.gateway import HIT, MISS, chat
from tests.support.upstream import completion

PRICES = {"m": {"prompt": "0.000001", "completion": "0.1"}, "dear": {"prompt": "999999.999999", "completion": "0"}}


def picked(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]


def write_rows(url, *changes):
    row = {
        "day": "2026-06-01",
        "tenant": "a",
        "incarnation": "",
        "model": "m",
        "key_id": "k",
        "key_name": "",
        "user": "",
    }
    row |= dict.fromkeys(AMOUNTS, 0) | {"requests": 1, "priced": 1, "cost_micros": 0, "cost_picos": 1}
    with closing(Database(url)) as database, database.writing(WriteLock.USAGE) as connection:
        connection.execute(LEDGER.insert(), [row | change for change in changes])


async def test_rows_name_key_and_credentials_person_and_an_alias_adds_up(launch, database_url, upstream):
    upstream.will(completion(), completion(), completion())
    gateway = await launch({"prices": PRICES, "upstreams": {"main": {"aliases": {"fast": "m"}}}})
    await sign_up(gateway, "acme")
    (ci_id, ci), (_, ann) = await issue(gateway, "acme", name="ci"), await issue(gateway, "acme", user="ann")
    calls = [(chat(user="bob"), ci), (chat(model="free"), ci), (chat(model="fast"), ann), (chat(model="fast"), ann)]
    assert [await gateway.status_of(body, headers=key) for body, key in calls] == [MISS, MISS, MISS, HIT]
    await gateway.admin("DELETE", f"/keys/{ci_id}")
    rows = await rows_once(gateway, 4)
    assert picked(rows, "model", "engine_model", "key_name", "user", "cost", "unpriced_requests") == [
        ("fast", "m", None, "ann", "0.000000400009", 0),
        ("free", "free", "ci", None, None, 1),
        ("m", "m", "ci", None, "0.000000400009", 0),
    ]
    by_model = await usage_of(gateway, group_by="engine_model")
    assert picked(by_model, "engine_model", "requests", "cost") == [("free", 1, None), ("m", 3, "0.000000800018")]
    by_user = await usage_of(gateway, group_by="user")
    assert picked(by_user, "user", "cost", "unpriced_requests") == [
        (None, "0.000000400009", 1),
        ("ann", "0.000000400009", 0),
    ]
    own = await gateway.request("GET", "/v1/usage?group_by=tenant,user", headers=ann)
    assert picked(own.json()["data"], "tenant", "user", "requests") == [("acme", "ann", 2)]


async def test_a_bill_of_billions_is_exact_in_every_format(launch, database_url, upstream):
    gateway, tokens = await launch({"prices": PRICES}), 3_000_000_001
    for number, tenant in enumerate("aab", 1):
        upstream.will(completion(usage={"prompt_tokens": tokens, "completion_tokens": 1}))
        await gateway.post(chat(str(number), model="dear"), tenant)
        await rows_once(gateway, number)
    digits = str(3 * tokens * 999_999_999_999)
    expected = f"{digits[:-12]}.{digits[-12:]}"
    assert picked(await usage_of(gateway, group_by="month"), "cost") == [(expected,)] == [("9000000002.990999999997",)]
    for form in ("csv", "excel"):
        reply = await gateway.admin("GET", "/usage", params={"group_by": "month", "format": form})
        assert picked(csv.DictReader(io.StringIO(reply.text)), "cost") == [(expected,)]
    upstream.will(completion(usage={"prompt_tokens": 2**62, "completion_tokens": 1}))
    await gateway.post(chat("mad", model="dear"))
    assert picked(await rows_once(gateway, 4, group_by="month"), "cost", "unpriced_requests") == [(expected, 1)]


@pytest.mark.parametrize("most_in_a_list", [1, 250])
async def test_an_operators_patterns_confine_rows_and_totals(launch, database_url, monkeypatch, most_in_a_list):
    monkeypatch.setattr(usage, "TENANTS_PER_SUM", most_in_a_list)
    names, key = ("s_-1", "s_-ü", "S_-3", "sx-4"), "kvf_the-key-of-a-lead"
    lead = {"role": "viewer", "tenants": ["s_-*"], "keys": [digest_of(key)]}
    gateway = await launch({"operators": {"lead": lead}, "tenants": {name: {} for name in names}})
    write_rows(database_url, *({"tenant": name} for name in names))

    async def read(**query):
        return (await gateway.admin("GET", "/usage", key, params=query)).json()["data"]

    for query in ({}, {"group_by": "tenant"}, {"group_by": "day,tenant,user"}):
        assert sorted(picked(await read(**query), "tenant")) == [("s_-1",), ("s_-ü",)]
    assert picked(await read(group_by="user"), "requests", "cost") == [(2, "0.000000000002")]
    assert await read(tenant="sx-4") == await read(tenant="sx-4", group_by="tenant") == []


async def test_the_file_for_excel_has_a_bom_and_names_as_text_and_the_plain_one_has_neither(launch, sqlite_url):
    gateway = await launch(database_url=sqlite_url)
    write_rows(
        sqlite_url, {"tenant": "MAR1", "model": "3.10", "key_id": "1234567890e1", "key_name": "=1+1", "user": "Müller"}
    )
    names = "day", "tenant", "model", "key_id", "key_name", "user", "incarnation", "cost"
    excel, plain = [(await gateway.admin("GET", f"/usage?format={form}")).content for form in ("excel", "csv")]
    assert excel.startswith(b"\xef\xbb\xbfday,")
    assert picked(csv.DictReader(io.StringIO(excel.decode("utf-8-sig"))), *names) == [
        ("2026-06-01", '="MAR1"', '="3.10"', '="1234567890e1"', '="=1+1"', '="Müller"', "", "0.000000000001")
    ]
    assert plain.decode().startswith(",".join(["day", "tenant", "model", "key_id", *AMOUNTS, "incarnation"]))
    assert picked(csv.DictReader(io.StringIO(plain.decode())), *names) == [
        ("2026-06-01", "MAR1", "3.10", "1234567890e1", "'=1+1", "Müller", "", "0.000000000001")
    ]


def test_no_name_leaves_its_string_in_excel():
    assert list(excel_cells("model", ['"&A1&"', "a;=1\n=2", "x" * 256, None])) == [
        '="""&A1&"""',
        '="a;"&"=1\ufffd=2"',
        f'="{"x" * 120}"&"{"x" * 120}"&"{"x" * 16}"',
        None,
    ]


def test_the_commands_table_has_the_groups_and_the_cost_and_no_escape_codes(capsys):
    row = dict.fromkeys(AMOUNTS, 1) | {"first_day": "", "last_day": "", "unpriced_requests": 2, "key_id": "k"}
    print_usage([row | {"model": "\x1b[2J", "key_name": None, "cost": "1.5"}], ["model", "key_id"])
    headings, line = (line.split() for line in capsys.readouterr().out.splitlines())
    assert (headings[:3], headings[-2:]) == (["MODEL", "KEY_ID", "KEY_NAME"], ["UNPRICED_REQUESTS", "COST"])
    assert (line[:3], line[-2:]) == (["\\x1b[2J", "k", "-"], ["2", "1.5"])
