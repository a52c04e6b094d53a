import secrets

import pytest

from kvfence.registry import follower, ledger
from tests.support.gateway import ADMIN_KEY, merged
from tests.support.holders import Site
from tests.support.postgresql import postgres_server

PLANS = {
    "free": {"limit_policy": {"tokens_per_month": 20}, "models": ["m"]},
    "pro": {"cache_policy": {"ttl_seconds": 900, "max_entries": 50}, "limit_policy": {"requests_per_minute": 600}},
}


@pytest.fixture(autouse=True)
def _brisk(monkeypatch):
    monkeypatch.setattr(follower, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(ledger, "FLUSH_SECONDS", 0.05)


@pytest.fixture
def own_postgres():
    """One that the test may kill."""
    with postgres_server() as server:
        yield server


@pytest.fixture
def launch(start, request):
    """Starts a gateway with a database and plans. All that one test starts share their secret."""
    secret = secrets.token_hex(32)

    async def launch(policy=None, **settings):
        if "database_url" not in settings:
            settings["database_url"] = request.getfixturevalue("database_url")
        return await start(
            merged({"plans": PLANS}, policy or {}), **{"secret": secret, "admin_key": ADMIN_KEY, **settings}
        )

    return launch


@pytest.fixture
async def gateway(launch, database_url):
    return await launch()


@pytest.fixture
async def pair(launch, database_url, redis_url):
    return await launch(redis_url=redis_url), await launch(redis_url=redis_url)


@pytest.fixture
def site(tmp_path, upstream, _finders_shared):
    return Site(tmp_path, upstream.url)


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/kvfence.db"
