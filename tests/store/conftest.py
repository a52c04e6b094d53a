import time
from contextlib import ExitStack

import pytest
import structlog
from redis import Redis

from kvfence.store.memory import MemoryStore
from kvfence.store.redis import RedisStore
from tests.store.support import FakeClock, Tenants
from tests.support.redis import redis_server


@pytest.fixture
def redis(redis_url):
    with Redis.from_url(redis_url) as client:
        yield client


@pytest.fixture
def serve():
    """Returns a server and a client of it."""
    with ExitStack() as servers:

        def serve(*args, login=None, **options):
            server = servers.enter_context(redis_server(*args, **options))
            return server, servers.enter_context(Redis("127.0.0.1", server.port, protocol=2, **login or {}))

        yield serve


@pytest.fixture
def open_store(serve, stack):
    def open_store(url, clock=time.time):
        store = RedisStore(url, structlog.get_logger(), clock)
        stack.push_async_callback(store.close)
        return store

    return open_store


@pytest.fixture
def tenants():
    return Tenants()


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
async def redis_store(redis_url, clock):
    store = RedisStore(redis_url, structlog.get_logger(), clock)
    yield store
    await store.close()


@pytest.fixture(params=["memory", "redis"])
async def store(request, redis_url, clock):
    store = MemoryStore(clock) if request.param == "memory" else RedisStore(redis_url, structlog.get_logger(), clock)
    yield store
    await store.close()
