"""Connections to PostgreSQL that give up on a server that has gone silent."""

import time
from typing import Any

import psycopg
from psycopg.abc import PQGen

from kvfence.errors import ConfigError

STATEMENT_SECONDS = 10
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

    def wait(self, gen: PQGen[Any], *arguments: Any, **options: Any) -> Any:
        return super().wait(self._until_deadline(gen), *arguments, **options)

    def _until_deadline(self, steps: PQGen[Any]) -> PQGen[Any]:
        """psycopg resumes this ten times a second, whether or not the socket is ready."""
        deadline = time.monotonic() + STATEMENT_SECONDS
        try:
            wanted = next(steps)
            while time.monotonic() < deadline:
                wanted = steps.send((yield wanted))
        except StopIteration as done:
            return done.value
        self.pgconn.finish()
        raise psycopg.OperationalError(f"no reply within {STATEMENT_SECONDS} s")


def connect(url: str) -> psycopg.Connection[Any]:
    try:
        options: dict[str, Any] = {**_DEFAULTS, **psycopg.conninfo.conninfo_to_dict(url)}
    except psycopg.ProgrammingError:
        # Its message can quote the password.
        raise ConfigError("KVFENCE_DATABASE_URL is malformed; percent-encode its password.") from None
    # PgBouncer may run each transaction on another connection, which would lack a prepared statement.
    return _ImpatientConnection.connect(prepare_threshold=None, **options)
