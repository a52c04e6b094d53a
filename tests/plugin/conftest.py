import pytest

from kvfence.upstream import heartbeat
from kvfence.upstream.canary import runner, target
from kvfence.upstream.plugin import monitor


@pytest.fixture(autouse=True)
def _quick_polls(monkeypatch):
    monkeypatch.setattr(monitor, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(monitor, "POLL_ABSENT_SECONDS", 0.05)


@pytest.fixture(autouse=True)
def _calls_take_no_time(_no_noise):
    """The simulated engine spends none."""


@pytest.fixture
def _quick_looks(monkeypatch):
    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 0.02)
    monkeypatch.setattr(runner, "TICK_SECONDS", 0.02)
    monkeypatch.setattr(target, "LOOK_SECONDS", 0.05)
