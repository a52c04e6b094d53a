import asyncio
from types import SimpleNamespace

import pytest
import uvloop

from kvfence.upstream import transport


def pytest_asyncio_loop_factories(item):
    """The transport is tested on both loops, which differ in how they close a connection that has bytes queued."""
    loops = {"asyncio": asyncio.new_event_loop}
    return loops | {"uvloop": uvloop.new_event_loop} if item.path.name == "test_transport.py" else loops


@pytest.fixture
def _breaks_at_once(monkeypatch):
    """A stall must not make a connection seem to have broken too late for its request to be sent again."""
    monkeypatch.setattr(transport, "time", SimpleNamespace(monotonic=lambda: 0))
