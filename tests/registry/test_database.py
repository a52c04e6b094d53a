import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import select

from kvfence.auth import erasures as known_erasures
from kvfence.auth.keys import Keyring
from kvfence.errors import ConfigError
from kvfence.registry import erasures, follower, ledger, postgresql
from kvfence.registry.database import Database, WriteLock
from kvfence.registry.schema import ERASURES, METADATA
from kvfence.settings import load_settings
from tests.support.admin import sign_up, usage_of
from tests.support.gateway import HIT, MISS, eventually, running_gateway

MIGRATE = """
import sys
from kvfence.auth.keys import Keyring
from kvfence.registry.database import Database
database = Database(sys.argv[1])
print(flush=True), input()
database.migrate()
"""


def test_gateways_that_start_together_migrate_once_to_the_schema(database_url):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    starting = [subprocess.Popen([sys.executable, "-c", MIGRATE, database_url], **pipes) for _ in range(3)]
    for process in starting:
        process.stdout.readline()
    for process in starting:
        process.stdin.write(b"\n")
        process.stdin.flush()
    assert [(process.communicate(), process.returncode)[1] for process in starting] == [0, 0, 0]
    with closing(Database(database_url)) as database, database.reading() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": "kvfence_version"})
        assert compare_metadata(context, METADATA) == []


async def test_a_database_of_a_later_release_or_a_bad_path_stops_the_start(gateway, launch, tmp_path):
    with closing(Database(gateway.settings.database_url)) as database, database.writing(WriteLock.SCHEMA) as connection:
        connection.exec_driver_sql("UPDATE kvfence_version SET version_num = '99'")
    with pytest.raises(ConfigError, match="later kvfence"):
        await launch()
    with pytest.raises(ConfigError, match=r"KVFENCE_DATABASE_URL cannot be used \(unable to open"):
        await launch(database_url=f"sqlite:///{tmp_path}/absent/kvfence.db")


@pytest.mark.parametrize(
    "url", ["mysql://h/d", "sqlite://", "postgresql://u:hunter@2@h/d", "postgres://u:hunter/2@h/d"]
)
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(ConfigError, match="KVFENCE_DATABASE_URL") as refusal:
        load_settings(database_url=url)
    assert "hunter" not in str(refusal.value)


def test_old_erases_are_widened_and_never_forgotten(database_url, monkeypatch):
    monkeypatch.setattr(erasures, "MAX_TARGETS", 3)
    monkeypatch.setattr(known_erasures, "MAX_TARGETS", 10)
    known = known_erasures.ErasureLog().of("a")
    with closing(Database(database_url)) as database:
        database.migrate()
        for at in range(1, 31):
            erasures.record_erasure(database, Keyring("secret"), known_erasures.Erasure("a", f"user {at}", at))
            known.note(f"user {at}", at)
        with database.reading() as connection:
            held = dict(connection.execute(select(ERASURES.c.target, ERASURES.c.erased_at)).all())
    assert held == {"*": 27, "user 28": 28, "user 29": 29, "user 30": 30}
    assert len(known.times) <= 10
    assert all(at <= known.last_of([f"user {at}"]) for at in range(1, 31))
    assert known.last_of(["nobody"]) < 30


async def test_gateways_follow_a_database_that_is_restored_from_a_backup(launch, tmp_path, monkeypatch):
    monkeypatch.setattr(follower, "PAGE", 2)
    gateway = await launch(database_url=f"sqlite:///{tmp_path}/live.db")
    kept = [await sign_up(gateway, f"kept{number}") for number in range(5)]
    with closing(sqlite3.connect(tmp_path / "live.db")) as live, closing(sqlite3.connect(":memory:")) as backup:
        live.backup(backup)
        lost = await sign_up(gateway, "lost")
        backup.backup(live)
    later = await sign_up(gateway, "later")
    assert [(await gateway.post(headers=key)).status_code for key in (*kept, later, lost)] == [200] * 6 + [401]


async def test_while_it_is_away_requests_go_on_and_all_recovers_unaided(launch, own_postgres, redis_url):
    shared = {"database_url": own_postgres.new_database(), "redis_url": redis_url}
    gateway = await launch(**shared)
    acme = await sign_up(gateway, "acme")
    own_postgres.kill()
    assert [await gateway.status_of(headers=acme), await gateway.status_of(headers=acme)] == [MISS, HIT]
    for route in [("PUT", "/tenants/bolt"), ("GET", "/usage"), ("DELETE", "/tenants/acme/cache")]:
        assert (await gateway.admin(*route)).json()["error"]["code"] == "database_unavailable"
    assert [await gateway.status_of(headers=acme), await gateway.status_of()] == [MISS, MISS]
    assert (await gateway.admin("GET", "/tenants/acme/keys")).status_code == 200
    await eventually(lambda: not gateway.app.registry.follower.is_up)
    assert "kvfence_database_down 1.0" in (await gateway.admin("GET", "/metrics")).text

    blind = await launch(**shared)
    assert [(await blind.post(headers=acme)).status_code, (await blind.http.get("/readyz")).status_code] == [503, 503]
    assert [await blind.status_of(), await blind.status_of()] == [MISS, HIT]  # It cannot know what was erased before.

    own_postgres.start()
    await eventually(lambda: blind.app.registry.follower.is_up and not gateway.app.registry.ledger.waiting_rows)
    assert await (await blind.ready()).status_of(headers=acme) == HIT
    await sign_up(gateway, "bolt")
    assert sum(row["requests"] for row in await usage_of(gateway, tenant="acme")) >= 3


async def test_usage_that_a_shutdown_cannot_save_goes_to_the_audit_log(start, tmp_path, monkeypatch):
    monkeypatch.setattr(ledger, "CLOSE_SECONDS", 0.2)
    absent = "postgresql://kvfence@/none?host=" + str(tmp_path)
    async with running_gateway(tmp_path, (await start()).policy, database_url=absent) as gateway:
        record = await gateway.record_of(await gateway.post())
    (row,) = gateway.audit("usage_unsaved")
    assert (row["tenant"], row["prompt_tokens"]) == ("a", record["prompt_tokens"])


async def test_a_stuck_backend_is_given_up_for_a_new_one(launch, own_postgres, monkeypatch):
    url = own_postgres.new_database()
    stuck = await launch(database_url=url + "?application_name=stuck")
    with psycopg.connect(url) as connection:
        backends = connection.execute("SELECT pid FROM pg_stat_activity WHERE application_name = 'stuck'").fetchall()
    acme = await sign_up(other := await launch(database_url=url), "acme")
    monkeypatch.setattr(postgresql, "STATEMENT_SECONDS", 1)

    async def has_suspended():
        """The short deadline holds for this gateway's statements too."""
        return (await other.admin("PATCH", "/tenants/acme", json={"disabled": True})).is_success

    async def is_suspended():
        return (await stuck.request("GET", "/v1/cache", headers=acme)).status_code == 403

    # A backend that stopped within a query could keep a page locked against the other gateway.
    with stuck.app.registry.follower._lock:
        for (pid,) in backends:
            os.kill(pid, signal.SIGSTOP)
    try:
        await eventually(has_suspended)
        await eventually(is_suspended)
    finally:
        for (pid,) in backends:
            os.kill(pid, signal.SIGCONT)
    assert backends
