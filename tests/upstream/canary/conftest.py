import pytest

from kvfence.upstream import heartbeat
from kvfence.upstream.canary import runner, target


@pytest.fixture
def _quick(monkeypatch):
    """Beats, looks and retries come within a twentieth of a second. Checks stay five minutes apart."""
    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 0.02)
    monkeypatch.setattr(runner, "TICK_SECONDS", 0.02)
    monkeypatch.setattr(runner, "WAITING_TICK_SECONDS", 0.02)
    monkeypatch.setattr(target, "LOOK_SECONDS", 0.05)
    monkeypatch.setattr(target, "RETRY_SECONDS", 0.05)
