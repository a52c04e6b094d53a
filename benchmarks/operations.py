"""What an operator's work costs at scale: `kvfence usage`, a scrape, the admin routes and the console's pages.

Run from the checkout, on Linux: python -m benchmarks.operations [--against CHECKOUT/app] [--postgresql] [PART ...]
The parts are usage, scrape and admin. CPU time counts the gateway, its workers, the command and PostgreSQL.
"""

import argparse
import hashlib
import http.client
import json
import os
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
from sqlalchemy import MetaData, Table, insert, select

from benchmarks.registry import fill
from kvfence.registry.database import Database, WriteLock
from kvfence.registry.schema import KEYS, TENANTS, USAGE
from tests.support.gateway import ADMIN_KEY, CHAT, base_policy, chat, key_of
from tests.support.postgresql import postgres_server
from tests.support.process import gateway_process, resident_bytes
from tests.support.redis import redis_server
from tests.support.upstream import completion

OWN_APP = Path(__file__).parents[1] / "app"
ROUNDS = 3
ADMIN_CALLS = [
    *(("GET", path) for path in ("/problems", "/policy", "/upstreams", "/openapi.json", "/usage?tenant=customer-7")),
    *(("GET", f"/tenants{rest}") for rest in ("", "?figures=false", "/customer-7", "/customer-7/keys")),
    *(("GET", f"/console{rest}") for rest in ("", "/tenant?id=customer-7", "/tenants", "/tenants?q=er-19")),
    *(("GET", f"/console/tenants?sort={column}") for column in ("plan", "tokens", "hit_rate")),
    ("PUT", "/tenants/new"),
    ("PATCH", "/tenants/new"),
    ("POST", "/tenants/new/keys"),
    ("DELETE", "/tenants/new/cache"),
    ("DELETE", "/tenants/new"),
]


class Engine(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        body = json.dumps(completion()).encode()
        head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n" % len(body)
        self.wfile.write(head + body)

    def log_message(self, *_):
        pass


def add_usage(url, days):
    """Gives each tenant one row for each of the days before today."""
    with closing(Database(url)) as database:
        for back in range(days, 0, -1):
            day = datetime.now(UTC).date() - timedelta(days=back)
            values = f"'{day}', name, '0', 'some-model', '0123456789ab', {back}, 1, 70000, 3000, 15000, 600"
            unpriced = "'', '', '', 0, 0, 0"
            with database.writing(WriteLock.USAGE) as connection:
                connection.exec_driver_sql(
                    f"INSERT INTO kvfence_usage SELECT {values}, {unpriced} FROM kvfence_tenants"
                )
                connection.exec_driver_sql("ANALYZE" if back == 1 and not database.is_sqlite else "SELECT 1")


def copy_rows(url, other_url):
    """Fills another checkout's database, whose format may lack some columns."""
    with (
        closing(Database(url)) as ours,
        closing(Database(other_url)) as theirs,
        ours.reading() as source,
        theirs.writing(WriteLock.USAGE) as target,
    ):
        for table in (TENANTS, KEYS, USAGE):
            copy = Table(table.name, MetaData(), autoload_with=target)
            found = source.execute(select(*(table.c[column.name] for column in copy.columns)))
            for rows in found.mappings().partitions(10_000):
                target.execute(insert(copy), rows)
        target.exec_driver_sql("SELECT 1" if theirs.is_sqlite else "ANALYZE")


def cpu_seconds(pid):
    """Of a process and its descendants."""
    try:
        ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except OSError:
        return 0
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK") + sum(map(cpu_seconds, children))


class Site:
    """A gateway that runs from the folder `app`."""

    def __init__(self, app, served, other_pids):
        self.app = app
        self.pid = served.process.pid
        self._pids = [self.pid, *other_pids]
        self._address = served.url.removeprefix("http://")
        self.admin_url = served.events("listening")[0]["admin_url"]

    def cpu(self):
        return sum(map(cpu_seconds, self._pids))

    def admin(self):
        return httpx.Client(base_url=self.admin_url, headers={"authorization": f"Bearer {ADMIN_KEY}"}, timeout=120)

    def ask(self, numbers):
        """Sends one request as each of these tenants, and returns the longest wait."""
        waits = [0]
        with closing(http.client.HTTPConnection(self._address)) as connection:
            for number in numbers:
                began = time.perf_counter()
                connection.request("POST", CHAT, json.dumps(chat()), {"x-api-key": key_of(f"customer-{number}")})
                reply = connection.getresponse()
                assert (reply.read() and reply.status) == 200
                waits.append(time.perf_counter() - began)
        return max(waits)

    def longest_wait_during(self, work):
        """Returns the longest wait of a tenant that asks for a hit every 10 ms."""
        with ThreadPoolExecutor() as pool:
            job = pool.submit(work)
            longest = self.ask(iter(lambda: time.sleep(0.01) or int(job.done()), 1))
            job.result()
        return longest


def usage_figures(start, tenants):
    with start() as site:
        for flags in ([], ["--json"], ["--csv"]):
            variables = os.environ | {"PYTHONPATH": str(site.app), "KVFENCE_ADMIN_KEY": ADMIN_KEY}
            yesterday = str(datetime.now(UTC).date() - timedelta(days=1))
            command = [sys.executable, "-m", "kvfence", "usage", "--url", site.admin_url, "--to", yesterday, *flags]
            before = site.cpu()
            process = subprocess.Popen(command, env=variables, stdout=subprocess.PIPE)
            digest = hashlib.file_digest(process.stdout, "sha256").hexdigest()[:8]
            _, status, used = os.wait4(process.pid, 0)
            assert status == 0
            name = " ".join(["usage", *flags])
            yield f"{name}: the servers' CPU, s", site.cpu() - before
            yield f"{name}: the command's CPU, s", used.ru_utime + used.ru_stime
            yield f"{name}: the command's peak, MiB", used.ru_maxrss / 1024
            yield f"{name}: the gateway's peak, MiB", resident_bytes(site.pid, "VmHWM") / 2**20
            yield f"{name}: the output's digest", digest


def scrape_figures(start, tenants):
    for workers in (1, 2):
        with start(workers=workers) as site, site.admin() as admin:
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(site.ask, [range(first, tenants, 8) for first in range(8)]))
            name = f"scrape, {workers} worker(s)"
            yield f"{name}: lines", admin.get("/metrics").text.count("\n")
            yield f"{name}: CPU, s", least_cpu(site, lambda: admin.get("/metrics"), pause=1)
            for doing, work in (("scrapes", lambda: admin.get("/metrics")), ("nothing", lambda: time.sleep(1))):
                waits = [site.longest_wait_during(work) for _ in range(ROUNDS)]
                yield f"{name}: another's longest wait during {doing}, ms", 1000 * sorted(waits)[ROUNDS // 2]


def admin_figures(start, tenants):
    with start() as site, site.admin() as admin:
        admin.post("/console/sign-in", data={"key": ADMIN_KEY})
        for method, path in ADMIN_CALLS:
            cpu = least_cpu(site, lambda: admin.request(method, path))  # noqa: B023
            yield f"{method} {path}: CPU, ms", 1000 * cpu


def least_cpu(site, call, pause=0):
    costs = []
    for _ in range(ROUNDS):
        time.sleep(pause)
        before = site.cpu()
        call().raise_for_status()
        costs.append(site.cpu() - before)
    return min(costs)


PARTS = {"usage": usage_figures, "scrape": scrape_figures, "admin": admin_figures}


def show(columns):
    for name in columns[0]:
        values = [column[name] for column in columns]
        cells = [f"{value:10,.2f}" if isinstance(value, float) else f"{value:>10}" for value in values]
        has_ratio = len(values) == 2 and isinstance(values[0], float) and values[0]
        print(f"{name:66}", *cells, f"{values[1] / values[0]:6.1f} ×" if has_ratio else "", flush=True)


def main(parts, against, postgresql, tenants, days):
    with ExitStack() as stack:
        server = stack.enter_context(postgres_server()) if postgresql else None
        folder, apps = stack.enter_context(tempfile.TemporaryDirectory()), list(filter(None, (OWN_APP, against)))
        urls = {app: server.new_database() if server else f"sqlite:///{folder}/{n}.db" for n, app in enumerate(apps)}
        fill(urls[OWN_APP], tenants)
        add_usage(urls[OWN_APP], days)
        engine = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Engine))
        threading.Thread(target=engine.serve_forever, daemon=True).start()
        policy = {**base_policy(f"http://127.0.0.1:{engine.server_port}", ()), "plans": {"pro": {}}}

        @contextmanager
        def start(app, workers=1):
            settings = {"database_url": urls[app], "admin_key": ADMIN_KEY, "admin_listen": "127.0.0.1:0"}
            with redis_server() as redis:
                settings |= {"redis_url": redis.url, "secret": secrets.token_hex(32), "workers": workers}
                with gateway_process(policy, ["env", f"PYTHONPATH={app}"], **settings) as served:
                    while len(served.events("listening")) < workers:
                        time.sleep(0.1)
                    yield Site(app, served, [server.process.pid] if server else [])

        if against:
            with start(against):
                pass  # It makes its own tables.
            copy_rows(urls[OWN_APP], urls[against])
        print(f"{tenants:,} tenants, {tenants * days:,} rows. Columns: this checkout", against or "")
        for part in parts or PARTS:
            show([dict(PARTS[part](partial(start, app), tenants)) for app in apps])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--against", type=lambda name: Path(name).resolve())
    parser.add_argument("--postgresql", action="store_true")
    parser.add_argument("--tenants", type=int, default=10_000)
    parser.add_argument("--days", type=int, default=100)
    main(**vars(parser.parse_args()))
