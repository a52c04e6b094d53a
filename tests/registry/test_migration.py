"""A database in format 1, with the rows that the release before 0.2.0 writes, opens whole."""

import time
from contextlib import closing

from alembic import command
from alembic.config import Config
from sqlalchemy import MetaData, create_mock_engine, text

from kvfence.auth.keys import digest_of
from kvfence.cli.check.database import check_database
from kvfence.policy.models import Policy
from kvfence.registry.database import Database, WriteLock
from kvfence.registry.schema import FORMAT, VERSION
from tests.support.admin import usage_of
from tests.support.gateway import HIT, MISS, chat, key_of
from tests.support.holders import code_of, token_for

ACME, PAUSED, GONE = "0123456789abcdef", "1111111111111111", "2222222222222222"
DAY = time.strftime("%Y-%m-%d", time.gmtime())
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
    "usage": [
        (DAY, name, incarnation, "m", "0" * 12, 1, 0, 900, 0, 100, 0)
        for name, incarnation in [("a", ""), ("acme", ACME), ("former", ""), ("gone", GONE)]
    ],
    "months": [(subject, DAY[:7], 1000, at) for at, subject in enumerate(["a", f"acme\n{ACME}", "former"], 1)],
    "flushes": [("0" * 24, 1)],
}


def write_format_1(url):
    config = Config()
    config.set_main_option("script_location", "kvfence.registry:migrations")
    with closing(Database(url)) as database, database.writing(WriteLock.SCHEMA) as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, "1")
        for table, rows in ROWS.items():
            places = ", ".join(f":v{at}" for at in range(len(rows[0])))
            values = [{f"v{at}": value for at, value in enumerate(row)} for row in rows]
            connection.execute(text(f"INSERT INTO kvfence_{table} VALUES ({places})"), values)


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
                assert (await gateway.request("GET", "/v1/cache", headers=token)).status_code == 200
        assert await code_of(gateway, token_for("former")) == 401
    async with site.gateway(["a", "b", "former"], **shared) as gateway:
        assert (await gateway.request("GET", "/v1/usage", "former")).json() == {"data": []}
