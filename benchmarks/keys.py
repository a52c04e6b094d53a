"""What a key's own limits add to the CPU time of a hit. It exits with 1 if that is over 5%.

Run from the checkout, on Linux: python -m benchmarks.keys [--rounds 1000] [--hits 10]. Each ratio is of one gateway
process, whose two keys take turns. With Redis, the server's CPU time is a part of it.
"""

import argparse
import json
import random
import secrets
import statistics
import tempfile
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

from benchmarks.gateways.machine import cpu_seconds
from kvfence.auth.keys import digest_of
from tests.support.gateway import CHAT, HIT, base_policy, chat, key_of
from tests.support.process import gateway_process
from tests.support.redis import redis_server
from tests.support.upstream import completion

MOST = 1.05
BUDGET = {"cost_per_month": 1000}
EVERY_LIMIT = {
    **BUDGET,
    **dict.fromkeys(["requests_per_minute", "tokens_per_minute", "tokens_per_month", "max_concurrency"], 10**9),
}
TENANTS = {"open": {}, "limited": EVERY_LIMIT}
KEYS = {"plain": {}, "budget": BUDGET, "every limit": EVERY_LIMIT}
BODY = json.dumps(chat())


class Engine(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(completion()).encode())

    def log_message(self, *line):
        pass


def policy_for(engine_url):
    def keys_of(tenant):
        return [{"digest": digest_of(key_of(tenant + key)), "limit_policy": limits} for key, limits in KEYS.items()]

    policy = base_policy(engine_url, ()) | {"prices": {"m": {"prompt": 1}}, "limit_policy": TENANTS}
    policy["upstreams"]["main"]["engine"] = "generic"
    return policy | {"tenants": {tenant: {"keys": keys_of(tenant)} for tenant in TENANTS}}


def ask(connection, key):
    connection.request("POST", CHAT, BODY, {"api-key": key_of(key)})
    reply = connection.getresponse()
    text = reply.read()
    assert reply.status == 200, text
    return reply.headers["cache-status"]


def microseconds(connection, pids, key, hits):
    before = sum(map(cpu_seconds, pids))
    for _ in range(hits):
        assert ask(connection, key) == HIT
    return (sum(map(cpu_seconds, pids)) - before) * 10**6 / hits


def ratios(connection, pids, tenant, rounds, hits):
    """Yields each key's mean cost, and its ratio to the plain key's. Short, shuffled turns even out the noise."""
    ask(connection, tenant + "plain")
    costs, order = {key: [] for key in KEYS}, random.Random(0)
    for _ in range(rounds):
        for key in order.sample(list(KEYS), len(KEYS)):
            costs[key].append(microseconds(connection, pids, tenant + key, hits))
    for key, own in costs.items():
        yield key, statistics.mean(own), sum(own) / sum(costs["plain"])


def main(rounds, hits):
    worst = 0
    with ExitStack() as stack:
        engine = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Engine))
        Thread(target=engine.serve_forever, daemon=True).start()
        redis = stack.enter_context(redis_server())
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        policy = policy_for(f"http://127.0.0.1:{engine.server_port}")
        for store, settings in (("memory", {}), ("redis", {"redis_url": redis.url})):
            settings |= {"secret": secrets.token_hex(32), "database_url": f"sqlite:///{folder}/{store}.db"}
            with (
                gateway_process(policy, **settings) as served,
                closing(HTTPConnection(served.url.removeprefix("http://"))) as connection,
            ):
                pids = [served.process.pid, *[redis.process.pid] * (store == "redis")]
                for tenant in TENANTS:
                    for key, cost, ratio in ratios(connection, pids, tenant, rounds, hits):
                        print(f"{store:7} {tenant + ' tenant':15} {key:12} {cost:5.0f} µs  {ratio:.3f}", flush=True)
                        worst = max(worst, ratio)
    return int(worst > MOST)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1000)
    parser.add_argument("--hits", type=int, default=10)
    raise SystemExit(main(**vars(parser.parse_args())))
