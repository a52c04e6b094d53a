import pytest
import structlog
from redis import Redis

from kvfence.store.memory import MemoryStore
from kvfence.store.redis import RedisStore
from tests.store.support import FakeClock, Tenants


@pytest.fixture
def redis(redis_url):
    with Redis.from_url(redis_url) as client:
        yield client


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
