import pytest

from tests.support.redis import patient


@pytest.fixture(scope="session")
def redis_url(redis_url):
    return patient(redis_url)
