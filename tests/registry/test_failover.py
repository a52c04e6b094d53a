"""PostgreSQL as it is run in production: with a standby, with roles and with TLS."""

import asyncio
import subprocess
from contextlib import closing

import pytest
import structlog
from anyio.from_thread import start_blocking_portal
from structlog.testing import LogCapture

from kvfence.cli.check.database import check_database
from kvfence.policy.models import Policy
from kvfence.registry import database as databases
from kvfence.registry.database import Database
from tests.support.admin import sign_up, usage_of
from tests.support.gateway import eventually
from tests.support.postgresql import postgres_server
from tests.support.relay import relay_to


@pytest.fixture(autouse=True)
def _reconnects_soon(monkeypatch):
    monkeypatch.setattr(databases, "READ_ONLY_SECONDS", 0.1, raising=False)


async def problems_become(gateway, words):
    """No words means no problem of the database's."""

    async def have_become():
        found = (await gateway.admin("GET", "/problems")).json()["problems"]
        said = " ".join(problem["what"] for problem in found if "database" in problem["what"])
        return words in said if words else not said

    await eventually(have_become)
    assert f"kvfence_database_down {bool(words):d}.0" in (await gateway.admin("GET", "/metrics")).text


def ledger_log(gateway):
    capture = LogCapture()
    gateway.app.registry.ledger._log = structlog.wrap_logger(None, [capture], structlog.make_filtering_bound_logger(0))
    return capture.entries


async def has_left(server, application):
    """Until then its pool has connections to both servers, and a call may get either."""
    await eventually(lambda: not server.run(f"SELECT 1 FROM pg_stat_activity WHERE application_name = '{application}'"))


async def requests_of(gateway, tenant):
    await eventually(lambda: not gateway.app.registry.ledger.waiting_rows)
    return sum(row["requests"] for row in await usage_of(gateway, tenant=tenant))


async def test_writes_follow_a_promoted_standby(own_postgres, stack, launch):
    old = own_postgres
    new = stack.enter_context(postgres_server(old))
    # On a thread of its own, since a gateway that starts holds this loop until it has read the database.
    thread = stack.enter_context(start_blocking_portal())
    name = stack.enter_context(thread.wrap_async_context_manager(relay_to(old.port)))
    named = await launch(database_url=f"postgresql://kvfence@127.0.0.1:{name.port}/postgres?application_name=named")
    hosts = f"127.0.0.1:{old.port},127.0.0.1:{new.port}"
    listed = await launch(database_url=f"postgresql://kvfence@{hosts}/postgres?application_name=listed")
    acme, log = await sign_up(named, "acme"), ledger_log(named)
    await eventually(lambda: old.run("SELECT 1 FROM pg_stat_replication WHERE state = 'streaming'"))
    result = check_database(new.url(), Policy())
    assert (result.level, "standby" in result.finding) == ("fault", True)

    await asyncio.to_thread(old.follow, new)
    for gateway in (named, listed):
        await problems_become(gateway, "read-only")
        await gateway.record_of(await gateway.post(headers=acme))
    assert (await named.admin("PUT", "/tenants/bolt")).status_code == 503
    await eventually(lambda: log)

    await asyncio.to_thread(new.promote)
    await has_left(old, "listed")
    await problems_become(listed, "")
    await sign_up(listed, "bolt")
    await listed.admin("PATCH", "/tenants/acme", json={"disabled": True})

    async def is_suspended():
        return (await named.request("GET", "/v1/cache", headers=acme)).status_code == 403

    # The name still leads to the demoted server, and what is withdrawn arrives through it.
    await eventually(is_suspended)
    await problems_become(named, "read-only")

    name.target = new.port
    await has_left(old, "named")
    await problems_become(named, "")
    await sign_up(named, "cask")
    assert await requests_of(named, "acme") == 2
    assert [line["event"] for line in log] == ["usage_flush_failed", "usage_flush_recovered"]
    assert "read-only" in log[0]["cause"]


async def test_a_ledger_that_alone_cannot_write_is_a_fault(postgres, launch):
    url = postgres.new_database()
    gateway, database = await launch(database_url=url), url.rpartition("/")[2]
    log = ledger_log(gateway)
    postgres.run("ALTER TABLE kvfence_usage ADD CONSTRAINT no_room CHECK (false)", database)
    await gateway.post()
    await problems_become(gateway, "ledger")
    assert "no_room" in log[0]["cause"]
    postgres.run("ALTER TABLE kvfence_usage DROP CONSTRAINT no_room", database)
    await problems_become(gateway, "")
    assert await requests_of(gateway, "a") == 1


def test_check_fails_a_role_that_could_not_migrate(postgres):
    url = postgres.new_database()
    name = url.rpartition("/")[2]

    def finding():
        result = check_database(url.replace("kvfence@", f"{name}@"), Policy())
        return f"{result.level}: {result.finding}"

    postgres.run(f"CREATE ROLE {name} LOGIN; REVOKE CREATE ON SCHEMA public FROM PUBLIC", name)
    assert finding().startswith("fault: Its role may not create tables")
    postgres.run(f"GRANT CREATE ON SCHEMA public TO {name}", name)
    assert finding().startswith("ok")
    with closing(Database(url)) as database:
        database.migrate()
    postgres.run(f"GRANT SELECT ON ALL TABLES IN SCHEMA public TO {name}", name)
    assert finding().startswith("fault: Another role owns")
    postgres.run(f"GRANT kvfence TO {name}")
    assert finding().startswith("ok")
    postgres.run(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    assert finding().startswith("fault: It is a standby, or is set to be read-only")


def certificate(path):
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=DNS:database.test", "-out", path, "-keyout", path.with_suffix(".key")]
    subprocess.run([*request.split(), *names], check=True, capture_output=True)
    return path


async def test_verify_full_trusts_the_system_unless_another_ca_is_given(own_postgres, tmp_path, monkeypatch):
    ours, other = certificate(tmp_path / "ours.crt"), certificate(tmp_path / "other.crt")
    own_postgres.put("server.crt", ours.read_text())
    own_postgres.put("server.key", ours.with_suffix(".key").read_text())
    own_postgres.run("ALTER SYSTEM SET ssl = on")
    own_postgres.run("SELECT pg_reload_conf()")
    await eventually(lambda: own_postgres.run("SHOW ssl") == [("on",)])
    monkeypatch.setenv("HOME", str(tmp_path))

    def connects(query, system=ours, host="database.test"):
        monkeypatch.setenv("SSL_CERT_FILE", str(system))
        url = f"postgresql://kvfence@{host}:{own_postgres.port}/postgres?hostaddr=127.0.0.1&{query}"
        return check_database(url, Policy()).level == "ok"

    assert connects("sslmode=verify-full")
    assert connects("sslrootcert=system")
    assert connects(f"sslmode=verify-full&sslrootcert={ours}", system=other)
    assert not connects("sslmode=verify-full", system=other)
    assert not connects("sslmode=verify-full", host="another.test")
    assert not connects("sslrootcert=system", host="another.test")
    assert not connects("sslmode=verify-ca")
    assert not connects(f"sslmode=verify-full&sslrootcert={other}")
    (tmp_path / ".postgresql").mkdir()
    other.rename(tmp_path / ".postgresql/root.crt")
    assert not connects("sslmode=verify-full")
