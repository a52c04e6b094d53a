"""A database in an earlier format, with the rows that its release writes, opens whole."""

import time
from contextlib import closing

import pytest
from alembic import command
from alembic.config import Config
from sqlalchemy import MetaData, create_mock_engine, text

from kvfence.auth.keys import digest_of
from kvfence.cli.check.database import check_database
from kvfence.policy.models import Policy
from kvfence.registry import postgresql
from kvfence.registry.database import Database, WriteLock
from kvfence.registry.schema import FORMAT, VERSION
from tests.support.admin import usage_of
from tests.support.gateway import HIT, MISS, chat, eventually, key_of
from tests.support.holders import code_of, token_for
from tests.support.upstream import completion

ACME, PAUSED, GONE = "0123456789abcdef", "1111111111111111", "2222222222222222"
ROWS = {
    "tenants": [
        ("acme", ACME, None, '{"disabled":false}', False),
        ("paused", PAUSED, None, '{"disabled":true}', False),
        ("gone", GONE, None, "{}", True),
    ],
    "keys": [
        (digest_of(key_of("acme")), "acme", ACME, "ci", None, False, None, None),
        (digest_of(key_of("revoked")), "acme", ACME, None, None, True, None, None),
        (digest_of(key_of("paused")), "paused", PAUSED, None, None, False, None, None),
    ],
    "changes": [(1, "acme"), (2, "paused"), (3, "gone")],
    "erasures": [(f"gone\n{GONE}", "*", 1, 1)],
    "flushes": [("0" * 24, 1)],
}


def dated_rows(day):
    return {
        "usage": [
            (day, name, incarnation, "m", "0" * 12, 1, 0, 900, 0, 100, 0)
            for name, incarnation in [("a", ""), ("acme", ACME), ("former", ""), ("gone", GONE)]
        ],
        "months": [(subject, day[:7], 1000, at) for at, subject in enumerate(["a", f"acme\n{ACME}", "former"], 1)],
    }


def migrate_to(url, revision):
    config = Config()
    config.set_main_option("script_location", "kvfence.registry:migrations")
    with closing(Database(url)) as database, database.writing(WriteLock.SCHEMA) as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, revision)


def write_format_1(url):
    """Returns the day of its usage, which is today."""
    migrate_to(url, "1")
    day = time.strftime("%Y-%m-%d", time.gmtime())
    with closing(Database(url)) as database, database.writing(WriteLock.SCHEMA) as connection:
        for table, rows in (ROWS | dated_rows(day)).items():
            places = ", ".join(f":v{at}" for at in range(len(rows[0])))
            values = [{f"v{at}": value for at, value in enumerate(row)} for row in rows]
            connection.execute(text(f"INSERT INTO kvfence_{table} VALUES ({places})"), values)
    return day


def rows_of(url):
    tables = MetaData()
    with closing(Database(url)) as database, database.reading() as connection:
        tables.reflect(connection)
        return {
            name: [row._asdict() for row in connection.execute(table.select().order_by(*table.primary_key))]
            for name, table in tables.tables.items()
            if name != VERSION.name
        }


def shape_of(url):
    """Migrates the database. Returns its format, and the statements that would make its tables again."""
    tables, statements = MetaData(), set()
    with closing(Database(url)) as database:
        database.migrate()
        with database.reading() as connection:
            tables.reflect(connection)
            version, dialect = connection.scalar(VERSION.select()), connection.dialect
    recorder = create_mock_engine(
        f"{dialect.name}://", lambda sql, *_: statements.add(str(sql.compile(dialect=dialect)))
    )
    tables.create_all(recorder, checkfirst=False)
    return version, statements


def test_a_new_database_is_the_same_as_a_migrated_one(database_url, tmp_path, request):
    is_sqlite = database_url.startswith("sqlite")
    new_url = f"sqlite:///{tmp_path}/new.db" if is_sqlite else request.getfixturevalue("postgres").new_database()
    write_format_1(database_url)
    version, statements = shape_of(database_url)
    assert shape_of(new_url) == (version, statements)
    assert version == FORMAT


@pytest.mark.parametrize("revision", ["1", "2"])
async def test_usage_stays_whole_gains_its_keys_names_and_is_added_to(site, database_url, upstream, revision):
    upstream.will(completion())
    day = write_format_1(database_url)
    migrate_to(database_url, revision)
    live, revoked = (digest_of(key_of(name))[7:19] for name in ("acme", "revoked"))
    with closing(Database(database_url)) as database, database.writing(WriteLock.USAGE) as connection:
        connection.execute(text("UPDATE kvfence_keys SET name = 'Müller' WHERE revoked"))
        for key_id in (live, revoked):
            row = f"'{day}', 'acme', '{ACME}', 'm', '{key_id}', 7, 2, {2**40 + 1}, 3, 4, 5"
            connection.execute(text(f"INSERT INTO kvfence_usage VALUES ({row})"))
    before = rows_of(database_url)
    shape_of(database_url)
    after = rows_of(database_url)
    for table, rows in before.items():
        kept = [{column: row[column] for column in rows[0]} for row in after[table]]
        assert [row for row in rows if row not in kept] == []
    assert len(after["kvfence_usage"]) == len(before["kvfence_usage"])
    async with site.gateway(database_url=database_url) as gateway:
        for budget, status in ((10**9, 429), (None, 200)):
            limits = {"limit_policy": {"tokens_per_month": budget}}
            await gateway.admin("PATCH", f"/tenants/acme/keys/{live}", json=limits)
            assert (await gateway.post(tenant="acme")).status_code == status

        async def flushed():
            rows = (await gateway.request("GET", "/v1/usage", "acme")).json()["data"]
            return {row["key_id"]: row for row in rows} if sum(row["requests"] for row in rows) == 16 else None

        rows = await eventually(flushed)
    assert {key_id: row["key_name"] for key_id, row in rows.items()} == {"0" * 12: None, live: "ci", revoked: "Müller"}
    assert (rows[live]["requests"], rows[live]["prompt_tokens"]) == (8, 2**40 + 10)
    assert [rows[revoked][name] for name in ("user", "engine_model", "cost", "unpriced_requests")] == [
        None,
        "m",
        None,
        5,
    ]


def test_a_migration_may_take_longer_than_any_other_statement(postgres, monkeypatch):
    url = postgres.new_database()
    write_format_1(url)
    upgrade = command.upgrade

    def slowly(config, revision):
        with monkeypatch.context() as hurried:
            hurried.setattr(postgresql, "STATEMENT_SECONDS", 0)
            upgrade(config, revision)

    monkeypatch.setattr(command, "upgrade", slowly)
    assert shape_of(url)[0] == FORMAT


async def test_tenants_keep_their_cache_ledger_month_and_tokens(site, database_url, redis_url):
    async with site.gateway(redis_url=redis_url) as before:
        assert [await before.status_of(tenant=name) for name in "ab"] == [MISS, MISS]
    write_format_1(database_url)
    assert check_database(database_url, Policy()).finding == "Tenants: 2."
    shared = {"database_url": database_url, "redis_url": redis_url}
    async with site.gateway(limits={"tokens_per_month": 1000}, **shared) as gateway:
        assert check_database(database_url, Policy()).finding == "Tenants: 2."
        assert [row["tenant"] for row in await usage_of(gateway)] == ["a", "acme", "former", "gone"]
        assert gateway.app.policy.current.directory.find("acme").subject == f"acme\n{ACME}"
        for name in ("a", "acme"):
            assert len((await gateway.request("GET", "/v1/usage", name)).json()["data"]) == 1
            assert (await gateway.post(chat("More?"), name)).status_code == 429
        assert [await gateway.status_of(tenant=name) for name in "ab"] == [HIT, HIT]
        assert [(await gateway.post(tenant=name)).status_code for name in ("revoked", "paused")] == [401, 403]
        for name in ("a", "b", "acme"):
            for token in (token_for(name, iat=time.time() - 3600), token_for(name, iat=None)):
                assert (await gateway.request("GET", "/v1/usage", headers=token)).status_code == 200
        assert await code_of(gateway, token_for("former")) == 401
    async with site.gateway(["a", "b", "former"], **shared) as gateway:
        assert (await gateway.request("GET", "/v1/usage", "former")).json() == {"data": []}
