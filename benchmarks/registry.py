"""What a sign-up costs with 100 tenants in the database and with 100,000, and what it does to requests meanwhile.

Run from the checkout: python -m benchmarks.registry [--tenants 100000] [--sqlite]
"""

import argparse
import secrets
import statistics
import tempfile
import threading
import time
from contextlib import ExitStack, closing

import httpx

from kvfence.auth.keys import digest_of
from kvfence.registry.database import Database, WriteLock
from kvfence.registry.schema import CHANGES, KEYS, TENANTS
from tests.support.gateway import ADMIN_KEY, base_policy, key_of
from tests.support.postgresql import postgres_server
from tests.support.process import gateway_process, resident_bytes
from tests.support.redis import redis_server

ROUNDS, SIGN_UPS, QUIET_SECONDS = 5, 60, 2
POLICY = {**base_policy("http://127.0.0.1:1", ()), "plans": {"pro": {"limit_policy": {"tokens_per_month": 10**9}}}}


def fill(url, count):
    names = [f"customer-{number}" for number in range(count)]
    tenant = {"incarnation": "0", "plan": "pro", "settings": '{"plan":"pro"}', "removed": False}
    with closing(Database(url)) as database:
        database.migrate()
        with database.writing(WriteLock.TENANTS) as connection:
            connection.execute(TENANTS.insert(), [{"name": name, **tenant} for name in names])
        with database.writing(WriteLock.TENANTS) as connection:
            key = {"incarnation": "0", "revoked": False}
            connection.execute(
                KEYS.insert(), [{"digest": digest_of(key_of(one)), "tenant": one, **key} for one in names]
            )
        with database.writing(WriteLock.TENANTS) as connection:
            connection.execute(CHANGES.insert(), [{"revision": at, "tenant": name} for at, name in enumerate(names, 1)])


class Deployment:
    """Two gateways. Tenants sign up at the first, and a bystander's requests go to it too."""

    def __init__(self, stack, count, database_url, redis_url):
        fill(database_url, count)
        settings = {"database_url": database_url, "redis_url": redis_url, "secret": secrets.token_hex(32)}
        settings |= {"admin_key": ADMIN_KEY, "admin_listen": "127.0.0.1:0"}
        began = time.perf_counter()
        served = stack.enter_context(gateway_process(POLICY, **settings))
        self.start_seconds, self.pid = time.perf_counter() - began, served.process.pid
        self.other = httpx.Client(base_url=stack.enter_context(gateway_process(POLICY, **settings)).url)
        self.public = httpx.Client(base_url=served.url, headers={"api-key": key_of("customer-1")})
        self.admin = httpx.Client(base_url=served.events("listening")[0]["admin_url"], headers={"api-key": ADMIN_KEY})
        self.count, self.sign_ups, self.spreads, self.quiet, self.busy = count, [], [], [], []

    def sign_up(self):
        path, began = f"/tenants/new-{secrets.token_hex(6)}", time.perf_counter()
        self.admin.put(path, json={"plan": "pro"}).raise_for_status()
        key = self.admin.post(f"{path}/keys").json()["key"]
        self.sign_ups.append(time.perf_counter() - began)
        return key

    def round(self):
        self.beside_requests(self.quiet, lambda: time.sleep(QUIET_SECONDS))
        self.beside_requests(self.busy, lambda: [self.sign_up() for _ in range(SIGN_UPS)])
        key, began = self.sign_up(), time.perf_counter()
        while self.other.get("/v1/cache", headers={"api-key": key}).status_code != 200:
            time.sleep(0.005)
        self.spreads.append(time.perf_counter() - began)

    def beside_requests(self, waits, work):
        worker = threading.Thread(target=work)
        worker.start()
        while worker.is_alive():
            began = time.perf_counter()
            self.public.get("/v1/cache").raise_for_status()
            waits.append(time.perf_counter() - began)
            time.sleep(0.002)

    def __str__(self):
        def spread(seconds):
            return f"median {statistics.median(seconds) * 1000:.1f} ms, longest {max(seconds) * 1000:.0f} ms"

        return (
            f"{self.count:,} tenants: start {self.start_seconds:.1f} s, {resident_bytes(self.pid) >> 20} MiB\n"
            f"  a sign-up (tenant and key): {spread(self.sign_ups)}\n"
            f"  until the other gateway takes the key: {spread(self.spreads)}\n"
            f"  a bystander's requests, with no sign-up: {spread(self.quiet)}; during sign-ups: {spread(self.busy)}"
        )


def main(tenants, sqlite):
    with ExitStack() as stack:
        folder, redis = stack.enter_context(tempfile.TemporaryDirectory()), stack.enter_context(redis_server())
        postgres = None if sqlite else stack.enter_context(postgres_server())
        urls = {count: f"sqlite:///{folder}/{count}" if sqlite else postgres.new_database() for count in (100, tenants)}
        small, large = (Deployment(stack, count, url, redis.url) for count, url in urls.items())
        for deployment in (small, large) * ROUNDS:
            deployment.round()
        ratio = statistics.median(large.sign_ups) / statistics.median(small.sign_ups)
        print(small, large, f"A sign-up costs {ratio:.2f} times as much with the larger.", sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tenants", type=int, default=100_000)
    parser.add_argument("--sqlite", action="store_true")
    main(**vars(parser.parse_args()))
