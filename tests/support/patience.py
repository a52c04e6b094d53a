"""Keeps a stalled machine from passing for a Redis that is down."""

import signal
from contextlib import contextmanager

import pytest

from kvfence.store.redis import store, topology

USUAL_SECONDS, PATIENT_SECONDS = topology.TIMEOUT_SECONDS, 10


@pytest.fixture(autouse=True)
def patient_with_redis(monkeypatch):
    """It applies to each folder whose `conftest.py` imports it."""
    monkeypatch.setattr(topology, "TIMEOUT_SECONDS", PATIENT_SECONDS)
    monkeypatch.setattr(store, "WRITE_SECONDS", 60)


def freeze(server, redis_store):
    """Stops the server, which the store has used before. Returns the store's client of it, now on the usual timeout."""
    clients = redis_store._router._clients
    (client,) = [one for (_, port), one in clients.items() if port == server.port] or clients.values()  # or a relay's
    client._timeout = USUAL_SECONDS
    server.process.send_signal(signal.SIGSTOP)
    return client


@contextmanager
def frozen(server, redis_store):
    client = freeze(server, redis_store)
    yield
    client._timeout = PATIENT_SECONDS
    server.process.send_signal(signal.SIGCONT)
