"""Keeps a stalled machine from passing for a store that is down."""

import signal
from contextlib import contextmanager

from kvfence.auth import listing
from kvfence.registry import registry
from kvfence.store.redis import store, topology

USUAL_SECONDS, PATIENT_SECONDS = topology.TIMEOUT_SECONDS, 10


def be_patient(monkeypatch):
    """A gateway goes on without a Redis or a database that is slow, and on a busy machine either may be."""
    monkeypatch.setattr(topology, "TIMEOUT_SECONDS", PATIENT_SECONDS)
    monkeypatch.setattr(store, "WRITE_SECONDS", 60)
    monkeypatch.setattr(listing, "SETTLE_SECONDS", PATIENT_SECONDS)
    monkeypatch.setattr(registry, "GLANCE_SECONDS", PATIENT_SECONDS)


def patient(url):
    """For a gateway in another process, which no patch reaches."""
    return f"{url}?socket_timeout={PATIENT_SECONDS}&socket_connect_timeout={PATIENT_SECONDS}"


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
