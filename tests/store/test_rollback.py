"""Two gateways share a Redis that forgets an erase. One of them has had no request since before the erase."""

from contextlib import suppress

import pytest
from redis.exceptions import ResponseError

from kvfence.auth.scope import Scope
from kvfence.cache import retention
from kvfence.store.redis import shard_router, store
from kvfence.store.redis.generations import CHANNEL
from tests.store.support import root_of
from tests.support.gateway import HIT, MISS, chat, eventually
from tests.support.redis import documented_user, kill

HOST = "127.0.0.1"
NEVER = 600


@pytest.fixture
def sync_every(monkeypatch):
    monkeypatch.setattr(shard_router, "REFRESH_SECONDS", 0.1)
    monkeypatch.setattr(retention, "RESTORE_SECONDS", NEVER)
    return lambda seconds: monkeypatch.setattr(store, "SYNC_SECONDS", seconds)


@pytest.fixture
def join(start):
    return lambda url: start(redis_url=url, secret="s" * 32, cache={"ttl_seconds": 10**8})


def scope_in(gateway):
    return Scope(gateway.app.policy.current.directory.find("a"))


def known_to(gateway):
    """Looks without a call to Redis, from which the gateway would learn."""
    return gateway.app._store._generations.current(scope_in(gateway)).hex().encode()


def held_by(redis, gateway):
    return redis.get(root_of(scope_in(gateway)) + "generation")


async def warmed(join, url, redis, subscribers=2):
    eraser, idle = await join(url), await join(url)
    assert [await eraser.status_of(), await idle.status_of()] == [MISS, HIT]
    await eventually(lambda: redis.pubsub_numsub(CHANNEL)[0][1] == subscribers)
    return eraser, idle


async def erase(eraser, idle):
    receipt = (await eraser.request("DELETE", "/v1/cache")).json()
    assert receipt["entries"] == 1
    await eventually(lambda: known_to(idle) == known_to(eraser))
    return receipt


async def reconnected(gateway):
    """By another tenant's requests, which tell the gateway nothing of the erased one."""

    async def hit():
        return await gateway.status_of(chat("Back?"), "b") == HIT

    await eventually(hit)


@pytest.mark.parametrize("has_snapshot", [True, False])
async def test_an_erase_outlasts_a_restart(serve, join, upstream, tmp_path, sync_every, has_snapshot):
    sync_every(NEVER)
    options = ("--dir", str(tmp_path))
    server, redis = serve(*options, config=documented_user())
    eraser, idle = await warmed(join, server.url.replace("//", "//kvfence:PASSWORD@"), redis)
    if has_snapshot:
        redis.save()
    await erase(eraser, idle)
    kill(server)
    _, redis = serve(*options, port=server.port, config=documented_user())
    assert len(redis.keys("*:e:*")) == has_snapshot

    await reconnected(idle)
    assert await idle.status_of() == MISS
    assert upstream.salts[-1] != upstream.salts[0]
    assert held_by(redis, idle) == known_to(eraser)
    await reconnected(eraser)
    assert await eraser.status_of() == HIT


async def test_the_erase_is_put_back_with_no_request_and_no_announcement(serve, join, tmp_path, sync_every):
    sync_every(0.05)
    options, config = ("--dir", str(tmp_path)), documented_user("-publish -subscribe")
    server, redis = serve(*options, config=config)
    url = server.url.replace("//", "//kvfence:PASSWORD@")
    eraser, idle = await warmed(join, url, redis, subscribers=0)
    redis.save()
    await erase(eraser, idle)
    erased_in = known_to(eraser)
    kill(server)
    _, redis = serve(*options, port=server.port, config=config)
    await eventually(lambda: held_by(redis, idle) == erased_in and not redis.keys("*:e:*"))
    assert await (await join(url)).status_of() == MISS


async def test_an_erase_outlasts_a_failover_to_a_replica_that_was_away(serve, join, upstream, sync_every):
    sync_every(NEVER)
    primary, redis = serve("--repl-diskless-sync-delay", "0", config="user copier on >p +@all\n")
    replica, copy = serve("--replicaof", HOST, str(primary.port), "--masteruser", "copier", "--masterauth", "p")
    await eventually(lambda: copy.info("replication")["master_link_status"] == "up")
    watch = f"sentinel monitor main {HOST} {primary.port} 1\nsentinel failover-timeout main 4000\n"
    sentinel, warden = serve("--sentinel", config=watch)
    await eventually(lambda: warden.sentinel_slaves("main"))
    eraser, idle = await warmed(join, f"redis+sentinel://{HOST}:{sentinel.port}/main", redis)
    await eventually(lambda: copy.keys("*:e:*"))
    redis.acl_deluser("copier")
    await eventually(lambda: redis.info("replication")["connected_slaves"] == 0)

    receipt = await erase(eraser, idle)
    assert (receipt["redis_replicas"], receipt["redis_replicas_confirmed"]) == (1, 0)
    kill(primary)
    assert copy.keys("*:e:*")

    def failed_over():
        with suppress(ResponseError):  # The sentinel has yet to hear from the replica, or has begun already.
            warden.sentinel_failover("main")
        return warden.sentinel_master("main")["port"] == replica.port

    await eventually(failed_over)
    await reconnected(idle)
    assert await idle.status_of() == MISS
    assert upstream.salts[-1] != upstream.salts[0]
    assert held_by(copy, idle) == known_to(eraser)


async def test_a_standalone_replica_that_has_gone_is_counted(serve, open_store, tenants):
    (primary, redis), scope = serve("--repl-diskless-sync-delay", "0"), tenants.scope()
    replica, _ = serve("--replicaof", HOST, str(primary.port))
    witness = open_store(primary.url)
    await eventually(lambda: redis.info("replication")["connected_slaves"])
    await witness.begin(scope, [])
    await witness._replication.count_all()
    kill(replica)
    await eventually(lambda: redis.info("replication")["connected_slaves"] == 0)
    stores = [witness, *(open_store(primary.url + query) for query in ("", "?replicas=2"))]
    assert [await each.replicate(scope) for each in stores] == [(0, 1), (0, 0), (0, 2)]
