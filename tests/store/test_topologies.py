"""Real servers are frozen, killed, failed over and resharded under a store and a gateway."""

import asyncio
import signal
import subprocess

import pytest
from redis.crc import key_slot

from kvfence.auth.scope import Scope
from kvfence.errors import ConfigError, StoreUnavailableError
from kvfence.store.contract import CacheSize, ReadResult
from kvfence.store.redis import shard_client, shard_router, topology
from kvfence.store.redis.inspection import memory_of_each_primary, missing_permissions, try_each_primary
from tests.store.support import many, present, put, root_of
from tests.support.gateway import HIT, MISS, chat, eventually
from tests.support.patience import USUAL_SECONDS, frozen
from tests.support.redis import documented_user, free_port, kill

HOST = "127.0.0.1"
SHARDS = [range(5000), range(5000, 11000), range(11000, 16384)]


@pytest.fixture(autouse=True)
def _quick_refresh(monkeypatch):
    monkeypatch.setattr(shard_router, "REFRESH_SECONDS", 0.1)


@pytest.fixture
def _usual_timeout(monkeypatch):
    monkeypatch.setattr(topology, "TIMEOUT_SECONDS", USUAL_SECONDS)


@pytest.fixture
def tls(tmp_path):
    """A server's configuration, the URL's options, and a client's."""
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:{HOST}"
    subprocess.run([*request.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    config = f"tls-cert-file {cert}\ntls-key-file {key}\ntls-ca-cert-file {cert}\ntls-auth-clients no\n"
    return config + "tls-replication yes\n", f"ssl=true&ssl_ca_certs={cert}", {"ssl": True, "ssl_ca_certs": str(cert)}


def serve_tls(serve, tls, *args, config="", **login):
    port = free_port()
    return serve("--port", "0", "--tls-port", str(port), *args, port=port, config=tls[0] + config, login=tls[2] | login)


def slot_of(scope):
    return key_slot(root_of(scope).encode())


async def hits_return(gateway, question):
    """Every request on the way must be answered."""

    async def hit():
        return await gateway.status_of(chat(question)) == HIT

    await eventually(hit)


async def reachable_again(store, scope):
    async def reachable():
        return (await store.begin(scope, [])).reachable

    await eventually(reachable)


async def cluster(serve):
    config = "cluster-enabled yes\ncluster-require-full-coverage no\n" + documented_user(
        "+cluster|slots +cluster|nodes"
    )
    buses = [free_port() for _ in SHARDS]
    nodes = [serve("--cluster-port", str(bus), config=config) for bus in buses]
    for epoch, ((_, client), slots) in enumerate(zip(nodes, SHARDS, strict=True), 1):
        client.execute_command("CLUSTER", "SET-CONFIG-EPOCH", epoch)
        client.execute_command("CLUSTER", "ADDSLOTS", *slots)
    for index, (_, client) in enumerate(nodes):
        client.execute_command("CLUSTER", "MEET", HOST, nodes[index - 1][0].port, buses[index - 1])
    ready = (b"cluster_state:ok", b"cluster_slots_ok:16384")
    await eventually(lambda: all(word in c.execute_command("CLUSTER", "INFO") for _, c in nodes for word in ready))
    return nodes, "redis+cluster://kvfence:PASSWORD@" + ",".join(f"{HOST}:{server.port}" for server, _ in nodes[:2])


def tenant_on(tenants, shard, gateway):
    """It has another slot than the gateway's tenant."""
    taken = slot_of(Scope(gateway.app.policy.current.directory.find("a")))
    scopes = (tenants.scope(f"t{number}") for number in range(1000))
    return next(scope for scope in scopes if slot_of(scope) in SHARDS[shard] and slot_of(scope) != taken)


async def test_tls_with_the_documented_acl_user(serve, tls, start):
    server, _ = serve_tls(serve, tls, config="user default off\n" + documented_user())
    address = f"rediss://kvfence:PASSWORD@{HOST}:{server.port}/2"
    gateway = await start(redis_url=f"{address}?{tls[1]}")
    assert await gateway.status_of() == MISS
    await hits_return(gateway, "Hello?")
    assert (await gateway.request("DELETE", "/v1/cache")).status_code == 200
    assert len(await memory_of_each_primary(f"{address}?{tls[1]}")) == 1
    with pytest.raises(ConfigError, match="ConnectionError"):
        await memory_of_each_primary(address)  # The certificate is not trusted.


@pytest.mark.usefixtures("_usual_timeout")
async def test_a_gateway_starts_without_redis_and_outlives_a_pause_and_a_kill(serve, start):
    port = free_port()
    gateway = await start(redis_url=f"redis://{HOST}:{port}")
    assert await gateway.status_of() != HIT
    server, client = serve(port=port)
    await hits_return(gateway, "started")
    server.process.send_signal(signal.SIGSTOP)
    assert HIT not in [await gateway.status_of(chat("started")) for _ in range(5)]
    server.process.send_signal(signal.SIGCONT)
    await hits_return(gateway, "started")
    client.flushall()
    await hits_return(gateway, "flushed")
    kill(server)
    assert await gateway.status_of(chat("flushed")) != HIT
    serve(port=port)
    await hits_return(gateway, "restarted")


@pytest.mark.usefixtures("_usual_timeout")
async def test_a_pool_of_one_connection_is_enough_to_recover(serve, start):
    server, _ = serve()
    gateway = await start(redis_url=server.url + "?max_connections=1")
    await hits_return(gateway, "started")
    server.process.send_signal(signal.SIGSTOP)
    assert await gateway.status_of(chat("started")) != HIT
    server.process.send_signal(signal.SIGCONT)
    await hits_return(gateway, "started")


async def test_an_open_breaker_stops_all_but_an_erase(serve, open_store, tenants, monkeypatch):
    monkeypatch.setattr(shard_client, "PROBE_SECONDS", 600)
    (server, _), scope = serve(), tenants.scope()
    store = open_store(server.url)
    await put(store, scope, {"x": b"v"})
    with frozen(server, store), pytest.raises(StoreUnavailableError):
        await store.erase(tenants.scope("b"))
    assert not (await store.begin(scope, ["x"])).reachable
    assert (store.health.errors, store.health.is_down) == (2, True)
    assert await store.erase(scope) == CacheSize(1, 1)
    assert not store.health.is_down


async def test_the_waiting_calls_are_bounded(redis_store, tenants, monkeypatch):
    monkeypatch.setattr(shard_client, "MAX_WAITING", 5)
    scope = tenants.scope()
    await redis_store.begin(scope, [])
    found = await asyncio.gather(*(redis_store.begin(scope, []) for _ in range(8)))
    assert [one.reachable for one in found] == [True] * 5 + [False] * 3


async def test_a_demoted_primary_is_dropped(serve, open_store, tenants):
    (server, client), (other, _), scope = serve(), serve(), tenants.scope()
    store = open_store(server.url + "?client_name=gateway")
    await put(store, scope, {"x": b"v"})
    before = {c["id"] for c in client.client_list() if c["name"] == "gateway"}
    client.replicaof(HOST, other.port)
    assert (await put(store, scope, {"y": b"v"})).stored == 0
    await eventually(lambda: before.isdisjoint(c["id"] for c in client.client_list()))
    client.replicaof("NO", "ONE")
    await reachable_again(store, scope)
    assert (await put(store, scope, {"y": b"v"})).stored == 1


async def test_a_sentinel_failover_over_tls(serve, tls, open_store, start, tenants):
    config = "repl-diskless-sync-delay 0\n" + documented_user()
    primary, _ = serve_tls(serve, tls, config=config)
    replica, client = serve_tls(serve, tls, "--replicaof", HOST, str(primary.port), config=config)
    await eventually(lambda: client.info("replication")["master_link_status"] == "up")
    watch = f"requirepass s3\nsentinel monitor main {HOST} {primary.port} 1\nsentinel failover-timeout main 4000\n"
    sentinel, warden = serve_tls(serve, tls, "--sentinel", config=watch, password="s3")
    gone, _ = serve()
    kill(gone)
    hosts = f"{HOST}:{gone.port},{HOST}:{sentinel.port}"
    url = f"redis+sentinel://kvfence:PASSWORD@{hosts}/main/1?sentinel_password=s3&{tls[1]}"
    store, gateway, scope = open_store(url), await start(redis_url=url), tenants.scope()
    await hits_return(gateway, "before")
    await reachable_again(store, scope)
    assert len(await memory_of_each_primary(url)) == 1

    replica.process.send_signal(signal.SIGSTOP)
    await put(store, scope, {"x": b"v"})
    assert await store.replicate(scope) == (0, 1)
    replica.process.send_signal(signal.SIGCONT)

    async def replicated():
        return await store.replicate(scope) == (1, 1)

    await eventually(replicated)
    await eventually(lambda: warden.sentinel_slaves("main"))
    kill(primary)
    warden.sentinel_set("main", "down-after-milliseconds", 1000)
    await hits_return(gateway, "after")
    await reachable_again(store, scope)
    assert await present(store, scope, "x") == ["x"]


async def test_a_cluster_is_resharded_and_loses_a_node(serve, open_store, start, tenants):
    nodes, url = await cluster(serve)
    store, stale, gateway = open_store(url), open_store(url), await start(redis_url=url)
    assert len(await memory_of_each_primary(url)) == 3
    await try_each_primary(url)
    assert await missing_permissions(url) == []
    assert all("cmdstat_hrandfield" in client.info("commandstats") for _, client in nodes)
    await hits_return(gateway, "before")
    moving, staying, doomed = (tenant_on(tenants, shard, gateway) for shard in range(3))
    await stale.begin(moving, [])
    await store.erase(moving)
    for scope in (moving, staying, doomed):
        await put(store, scope, many(5))
    generation = (await store.begin(moving, [])).generation

    async def only_misses():
        assert await store.begin(moving, ["id0"]) == ReadResult(generation, [None], reachable=False)
        assert not (await stale.begin(moving, ["id0"])).reachable
        with pytest.raises(StoreUnavailableError):
            await store.erase(moving)

    await migrate(slot_of(moving), nodes[0], nodes[1], only_misses)
    for gateway_store in (stale, store):
        await reachable_again(gateway_store, moving)
        assert await gateway_store.begin(moving, list(many(5))) == ReadResult(generation, [b"v"] * 5)

    async def answered():
        assert await gateway.status_of(chat("before")) != HIT

    ours = {slot_of(scope) for scope in (moving, staying, doomed)}
    for source, target in zip(nodes, (nodes[1], nodes[0], nodes[0]), strict=True):
        for slot in {key_slot(key) for key in source[1].keys("*:e:*")} - ours:
            ours.add(slot)
            await migrate(slot, source, target, answered)
    await hits_return(gateway, "before")

    nodes[2][0].process.send_signal(signal.SIGSTOP)
    patient = open_store(url)
    stuck = asyncio.create_task(patient.begin(doomed, []))
    assert await present(patient, staying, ["id0"]) == ["id0"]
    assert not stuck.done()
    kill(nodes[2][0])
    assert not (await stuck).reachable
    assert await present(patient, staying, ["id0"]) == ["id0"]
    await hits_return(gateway, "after")


async def test_a_cluster_failover_over_tls(serve, tls, open_store, tenants):
    config = "cluster-enabled yes\ntls-cluster yes\nrepl-diskless-sync-delay 0\n" + f"cluster-announce-ip {HOST}\n"
    buses = [free_port(), free_port()]
    (primary, old), (_, new) = (serve_tls(serve, tls, "--cluster-port", str(bus), config=config) for bus in buses)
    old.execute_command("CLUSTER", "ADDSLOTS", *range(16384))
    new.execute_command("CLUSTER", "MEET", HOST, primary.port, buses[0])
    await eventually(lambda: new.execute_command("CLUSTER", "SLOTS"))
    new.execute_command("CLUSTER", "REPLICATE", old.execute_command("CLUSTER", "MYID"))
    store, scope = open_store(f"redis+cluster://{HOST}:{primary.port}?{tls[1]}"), tenants.scope()
    await reachable_again(store, scope)
    await put(store, scope, {"x": b"v"})

    async def replicated():
        return await store.replicate(scope) == (1, 1)

    await eventually(replicated)
    await eventually(lambda: store._router.topology._discovery_clients.keys() - {(HOST, primary.port)})
    kill(primary)
    assert not (await store.begin(scope, ["x"])).reachable
    new.execute_command("CLUSTER", "FAILOVER", "TAKEOVER")
    await reachable_again(store, scope)
    assert await present(store, scope, "x") == ["x"]
    await eventually(lambda: not store.health.is_down)


async def test_a_cluster_replica_that_is_away_is_counted(serve, open_store, tenants):
    config, buses = "cluster-enabled yes\nrepl-diskless-sync-delay 0\n", [free_port(), free_port()]
    (primary, client), (replica, follower) = (serve("--cluster-port", str(bus), config=config) for bus in buses)
    client.execute_command("CLUSTER", "ADDSLOTS", *range(16384))
    follower.execute_command("CLUSTER", "MEET", HOST, primary.port, buses[0])
    await eventually(lambda: follower.execute_command("CLUSTER", "SLOTS"))
    follower.execute_command("CLUSTER", "REPLICATE", client.execute_command("CLUSTER", "MYID"))
    await eventually(lambda: b"slave" in client.execute_command("CLUSTER", "NODES"))
    kill(replica)
    await eventually(lambda: client.info("replication")["connected_slaves"] == 0)
    store, scope = open_store(f"redis+cluster://{HOST}:{primary.port}"), tenants.scope()
    await reachable_again(store, scope)
    assert await store.replicate(scope) == (0, 1)


async def migrate(slot, source, target, meanwhile):
    """One key at a time, as `redis-cli --cluster reshard` does, with a check at each step."""
    (_, giver), (server, taker) = source, target
    giver_id, taker_id = (client.execute_command("CLUSTER", "MYID") for client in (giver, taker))
    taker.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", giver_id)
    giver.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", taker_id)
    await meanwhile()
    while keys := giver.execute_command("CLUSTER", "GETKEYSINSLOT", slot, 1):
        giver.migrate(HOST, server.port, keys, 0, 5000)
        await meanwhile()
    for client in (taker, giver):
        client.execute_command("CLUSTER", "SETSLOT", slot, "NODE", taker_id)
