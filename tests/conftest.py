import gc
import os
import time
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import lru_cache
from types import SimpleNamespace

import httpx
import pytest
from fastapi.dependencies import models as fastapi_models

from kvfence.auth.keys import Keyring
from kvfence.sanitize import vocabulary
from kvfence.server.listener import listening
from kvfence.upstream import own_calls, special_tokens
from kvfence.upstream.canary import client
from tests.support.gateway import ADMIN_KEY, ANY_PORT, base_policy, merged, running_gateway
from tests.support.patience import be_patient, patient
from tests.support.postgresql import postgres_server
from tests.support.redis import redis_server
from tests.support.upstream import Upstream


@pytest.fixture(autouse=True)
def _no_settings_from_outside(monkeypatch, tmp_path_factory):
    for name in [name for name in os.environ if name.startswith("KVFENCE_") and "_TEST_" not in name]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("KVFENCE_STATE_DIR", str(tmp_path_factory.getbasetemp() / f"state-{os.urandom(8).hex()}"))


@pytest.fixture(autouse=True)
def _no_pause_between_own_calls(monkeypatch):
    monkeypatch.setattr(own_calls, "PAUSES", [0] * len(own_calls.PAUSES))


@pytest.fixture(autouse=True)
def _patient_with_stores(monkeypatch):
    be_patient(monkeypatch)


@pytest.fixture
def _salts_are_new(monkeypatch):
    """A salt turns over at a moment that the random secret picks. Here each has its whole TTL ahead of it."""
    keys_of, began = Keyring.keys_of, int(time.time())
    monkeypatch.setattr(Keyring, "keys_of", lambda *args: replace(keys_of(*args), phase=-began))


@pytest.fixture(autouse=True, scope="module")
def _survivors_frozen():
    """Imports and reports pile up through the run, and the collection before each test would walk them all."""
    free_stopped_gateways()
    gc.freeze()


@pytest.fixture(autouse=True)
def _stopped_gateways_freed():
    free_stopped_gateways()


def free_stopped_gateways():
    """One that loaded a model holds 300 MB, in reference cycles and in FastAPI's caches of route functions."""
    for cache in vars(fastapi_models).values():
        if hasattr(cache, "cache_clear"):
            cache.cache_clear()
    gc.collect()


@pytest.fixture(scope="session")
def compiled_finders():
    return lru_cache(16)(lambda kind, tokens, *rest: kind(tokens, *rest))


@pytest.fixture
def _finders_shared(compiled_finders, monkeypatch):
    """Compiling the control tokens is most of a gateway's start, and a finder never changes."""
    for kind in (vocabulary.TokenFinder, vocabulary.BrokenTokenFinder):
        monkeypatch.setattr(
            vocabulary, kind.__name__, lambda tokens, *rest, kind=kind: compiled_finders(kind, frozenset(tokens), *rest)
        )


@pytest.fixture
def _no_noise(monkeypatch):
    """The canary's calls take no time, so it does not go after the machine's load as if that were reuse."""
    monkeypatch.setattr(client, "time", SimpleNamespace(perf_counter=lambda: 0, time=time.time))


@pytest.fixture
def _small_vocabulary(monkeypatch):
    """The simulated engine has a few hundred tokens, and each gateway would ask it for thousands at a time."""
    monkeypatch.setattr(special_tokens, "_IDS_PER_CALL", 1024)


@pytest.fixture(scope="session")
def redis_url():
    """Shared by all tests. Each uses a secret of its own, and so has keys of its own."""
    with redis_server() as server:
        yield patient(server.url)


@pytest.fixture(params=["memory", "redis"])
def either_store(request):
    return {"redis_url": request.getfixturevalue("redis_url")} if request.param == "redis" else {}


@pytest.fixture(scope="session")
def postgres():
    with postgres_server() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/kvfence.db"
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def new_upstream(stack):
    async def start(**options):
        upstream = Upstream(**options)
        upstream.url = await stack.enter_async_context(listening(upstream, ANY_PORT, grace_seconds=1))
        return upstream

    return start


@pytest.fixture
async def upstream(new_upstream):
    return await new_upstream()


@pytest.fixture
def start(stack, upstream, tmp_path, _finders_shared, _salts_are_new, _small_vocabulary):
    """Starts a gateway. `cache`, `sanitize` and `main` change the default sections and the upstream."""

    async def start(policy=None, *, cache=None, sanitize=None, main=None, **settings):
        shorthands = {
            "cache_policy": {"default": cache or {}},
            "sanitize_policy": {"default": sanitize or {}},
            "upstreams": {"main": main or {}},
        }
        whole = merged(merged(base_policy(upstream.url), shorthands), policy or {})
        return await stack.enter_async_context(running_gateway(tmp_path, whole, **settings))

    return start


@pytest.fixture
async def gateway(start):
    return await start()


@pytest.fixture
def visit(stack):
    """Signs in to a gateway's console, with a client that keeps cookies."""

    async def visit(gateway, key=ADMIN_KEY, url="http://admin"):
        browser = httpx.AsyncClient(transport=httpx.ASGITransport(gateway.app.admin), base_url=url)
        await stack.enter_async_context(browser)
        browser.console = gateway.app.console
        browser.welcome = await browser.post("/console/sign-in", data={"key": key})
        return browser

    return visit
