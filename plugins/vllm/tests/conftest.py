import time

import pytest
import stub_engine  # noqa: F401
from stub_engine.model import LAYOUTS

from kvfence_vllm.adapter.install import install

SETUPS = {
    "plain": {},
    "async": {"async_scheduling": True},
    "priority": {"scheduling_policy": "priority"},
    "offload": {"kv_offloading_size": 0.01, "async_scheduling": True},
}


@pytest.fixture(scope="session", autouse=True)
def _installed():
    install()


@pytest.fixture(params=LAYOUTS)
def layout(request):
    return request.param


@pytest.fixture(params=SETUPS)
def setup(request):
    return SETUPS[request.param]


@pytest.fixture
def clock(monkeypatch):
    """Stands still until it is moved."""

    class Clock:
        now = int(time.time())

    monkeypatch.setattr(time, "time", lambda: Clock.now)
    return Clock
