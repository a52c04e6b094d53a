"""Connections to PostgreSQL that prefer a server that takes writes, and give up on one that has gone silent."""

import os
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg.abc import PQGen

from kvfence.errors import ConfigError

STATEMENT_SECONDS = 10
MIGRATION_SECONDS = 3600
_LIBPQ_CA_FILE = "~/.postgresql/root.crt"
_DEFAULTS = {
    "application_name": "kvfence",
    "connect_timeout": 3,
    "tcp_user_timeout": 5000,
    "keepalives_idle": 2,
    "keepalives_interval": 1,
    "keepalives_count": 3,
}


class _ImpatientConnection(psycopg.Connection[Any]):
    """Keepalives find a lost host, but not a stuck backend or pooler, whose kernel still answers."""

    is_migrating = False

    def wait(self, gen: PQGen[Any], *arguments: Any, **options: Any) -> Any:
        return super().wait(self._until_deadline(gen), *arguments, **options)

    def _until_deadline(self, steps: PQGen[Any]) -> PQGen[Any]:
        """psycopg resumes this ten times a second, whether or not the socket is ready."""
        seconds = MIGRATION_SECONDS if self.is_migrating else STATEMENT_SECONDS
        deadline = time.monotonic() + seconds
        try:
            wanted = next(steps)
            while time.monotonic() < deadline:
                wanted = steps.send((yield wanted))
        except StopIteration as done:
            return done.value
        self.pgconn.finish()
        raise psycopg.OperationalError(f"no reply within {seconds} s")


@contextmanager
def unhurried(connection: Any) -> Iterator[None]:
    connection.is_migrating = True
    try:
        yield
    finally:
        connection.is_migrating = False


def connect(url: str) -> psycopg.Connection[Any]:
    """Settles for a read-only server if the URL leads to no other, since revocations can still be read from it."""
    options = _options(url)
    connection = _open(options)
    if is_read_only(connection) and "target_session_attrs" not in options:
        with suppress(psycopg.OperationalError):
            primary = _open({**options, "target_session_attrs": "read-write"})
            connection.close()
            return primary
    return connection


def is_read_only(connection: psycopg.Connection[Any]) -> bool:
    """Asks the server, since a pooler may not pass on the status that it reports by itself."""
    answer = connection.execute("SHOW transaction_read_only").fetchone()
    connection.rollback()
    return answer in (("on",), (b"on",))  # A database in SQL_ASCII gives bytes.


def _open(options: dict[str, Any]) -> psycopg.Connection[Any]:
    # PgBouncer may run each transaction on another connection, which would lack a prepared statement.
    return _ImpatientConnection.connect(prepare_threshold=None, **options)


def _options(url: str) -> dict[str, Any]:
    try:
        options: dict[str, Any] = {**_DEFAULTS, **psycopg.conninfo.conninfo_to_dict(url)}
    except psycopg.ProgrammingError:
        # Its message can quote the password.
        raise ConfigError("KVFENCE_DATABASE_URL is malformed; percent-encode its password.") from None
    # The wheel's own OpenSSL may look for the system's CAs in the wrong place, so Python's says where they are.
    if _needs_system_cas(options) and (bundle := ssl.get_default_verify_paths().cafile):
        options |= {"sslmode": "verify-full", "sslrootcert": bundle}
    return options


def _needs_system_cas(options: dict[str, Any]) -> bool:
    """Never for `verify-ca`, which ignores the host's name, and so would accept anybody's public certificate."""
    mode, named = (options.get(name) or os.environ.get(f"PG{name.upper()}") for name in ("sslmode", "sslrootcert"))
    if named:
        return named == "system" and mode in (None, "verify-full")
    has_service = "service" in options or "PGSERVICE" in os.environ  # Its file may name a CA.
    # Path's methods would raise for a user whose home is unknown or unreadable.
    has_own_file = os.path.exists(os.path.expanduser(_LIBPQ_CA_FILE))  # noqa: PTH110, PTH111
    return mode == "verify-full" and not has_service and not has_own_file
