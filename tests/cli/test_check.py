import asyncio
import sys
from contextlib import aclosing

import pytest
from redis import Redis

from kvfence.cli.check.redis import check_redis
from kvfence.cli.check.run import results
from kvfence.policy import DEFAULT_ENTAILMENT_MODEL
from kvfence.policy.models import CachePolicy
from kvfence.semantic.meaning import runtime
from tests.support.gateway import base_policy, merged, write_policy
from tests.support.redis import documented_user, redis_server
from tests.support.upstream import held_answer


@pytest.fixture
def check(tmp_path, upstream):
    async def check(**changes):
        policy = merged(base_policy(upstream.url), {"upstreams": {"main": {"canary": True, **changes}}})
        write_policy(tmp_path / "policy.yaml", policy)
        command = [sys.executable, "-m", "kvfence", "check", "--policy", tmp_path]
        process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
        shown, _ = await process.communicate()
        return process.returncode, " ".join(shown.decode().split())

    return check


async def test_a_sound_setup_passes(check):
    status, shown = await check()
    assert (status, "fault" in shown, "ok isolated" in shown) == (0, False, True)


async def test_a_leak_is_a_fault_with_a_fix(check, upstream):
    upstream.engine.honours_salt = False
    status, shown = await check()
    assert (status, "fault leaking" in shown, "Fix:" in shown) == (1, True, True)


async def test_a_bad_policy_is_a_fault_with_its_place(check):
    status, shown = await check(dedicated_to="nobody")
    assert status == 1
    assert "upstreams.main.dedicated_to names a tenant that does not exist" in shown


async def test_a_missing_default_entailment_model_is_a_warning_with_a_fix(tmp_path, upstream, monkeypatch):
    found = runtime.model_file
    monkeypatch.setattr(runtime, "model_file", lambda *at: None if DEFAULT_ENTAILMENT_MODEL in at else found(*at))
    policy = merged(base_policy(upstream.url), {"cache_policy": {"default": {"semantic": True}}})
    write_policy(tmp_path / "policy.yaml", policy)
    (result,) = [result async for result in results(tmp_path) if result.subject == "semantic"]
    assert (result.level, "embedder.entailment_model" in result.fix) == ("warning", True)


@pytest.mark.parametrize(
    ("maxmemory", "eviction", "level", "words"),
    [
        ("0", "noeviction", "ok", "Reachable"),
        ("100mb", "noeviction", "ok", "Reachable"),
        ("100mb", "allkeys-lru", "warning", "evicts across tenants"),
        ("20mb", "volatile-lru", "warning", "evicts across tenants"),
        ("20mb", "noeviction", "ok", "has 16 MiB for entries, so each tenant is sure of 6.00 MiB"),
    ],
)
async def test_redis_is_weighed_against_the_sum_of_the_quotas(maxmemory, eviction, level, words):
    with redis_server("--maxmemory", maxmemory, "--maxmemory-policy", eviction) as server:
        (result,) = await check_redis(server.url, [CachePolicy(max_bytes="10MiB", max_entries=100)] * 2)
    assert (result.level, words in result.finding, bool(result.fix)) == (level, True, level != "ok")
    assert (await check_redis(server.url, []))[0].level == "fault"


@pytest.mark.parametrize(
    ("rights", "levels"),
    [
        ("", ["ok"]),
        ("-publish", ["ok", "warning"]),
        ("resetchannels", ["ok", "warning"]),
        *[(denied, ["fault"]) for denied in ("-@read -@write", "-get", "-set", "-evalsha", "-zadd", "-hrandfield")],
        ("-hscan", ["fault"]),
        ("resetkeys ~other:*", ["fault"]),
    ],
)
async def test_a_redis_user_must_be_able_to_do_what_the_gateway_does(rights, levels):
    with redis_server(config=documented_user(rights)) as server, Redis.from_url(server.url) as redis:
        found = await check_redis(server.url.replace("//", "//kvfence:PASSWORD@"), [])
        assert [result.level for result in found] == levels
        assert "PASSWORD" not in str(found)
        assert "fault" in levels or redis.keys() == []


async def test_a_redis_without_maxmemory_is_weighed_against_its_host(redis_url):
    (result,) = await check_redis(redis_url, [CachePolicy(max_bytes=2**50)])
    assert (result.level, "Set maxmemory" in result.fix) == ("warning", True)


async def test_the_in_process_store_is_weighed_against_the_sum_of_the_quotas():
    (result,) = await check_redis(None, [CachePolicy()] * 4, 2**28)
    assert (result.level, "each tenant is sure of 48 MiB" in result.finding) == ("ok", True)


async def test_a_full_redis_is_a_fault():
    with redis_server("--maxmemory", "1") as server:
        (result,) = await check_redis(server.url, [])
    assert (result.level, "maxmemory" in result.finding) == ("fault", True)


async def test_offline_needs_no_engine_key_or_store_and_still_finds_a_mistake(tmp_path, upstream, monkeypatch):
    monkeypatch.setenv("KVFENCE_DATABASE_URL", f"sqlite:///{tmp_path}/absent/kvfence.db")
    policy = merged(base_policy(upstream.url), {"upstreams": {"main": {"api_key_env": "ABSENT"}}})
    for changes, level in [({}, "ok"), ({"tenants": {"a": {"plan": "none"}}}, "fault"), ({"upstreams": None}, "fault")]:
        write_policy(tmp_path / "policy.yaml", merged(policy, changes))
        assert [result.level async for result in results(tmp_path, offline=True)] == ["ok", level]
    assert upstream.polled == []


async def test_each_result_comes_before_the_slower_ones_are_done(tmp_path, upstream, monkeypatch):
    monkeypatch.setenv("KVFENCE_DATABASE_URL", f"sqlite:///{tmp_path}/absent/kvfence.db")
    write_policy(tmp_path / "policy.yaml", merged(base_policy(upstream.url), {"upstreams": {"main": {"canary": True}}}))
    upstream.pages["/v1/responses"] = held = held_answer()
    found = {}
    async with aclosing(results(tmp_path)) as coming:
        async for result in coming:
            found[result.subject.split()[-1]] = result.level
            if "/v1/chat/completions" in found:
                break
    held.release.set()
    assert (found["database"], found["/v1/chat/completions"]) == ("fault", "ok")
