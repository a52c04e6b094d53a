"""Connections, transactions and migrations, the same on SQLite and PostgreSQL. Every call here blocks its thread."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import IntEnum
from importlib import import_module
from typing import Any

from sqlalchemy import Connection, QueuePool, Table, create_engine, event, func, inspect, select
from sqlalchemy.exc import DBAPIError, InvalidatePoolError
from sqlalchemy.pool import ConnectionPoolEntry

from kvfence.errors import ConfigError, DatabaseUnavailableError
from kvfence.registry.schema import FORMAT, METADATA, VERSION

CONNECTIONS = 8
LOCK_SECONDS = 8
READ_ONLY_SECONDS = 1
"""How long connections to a read-only server are kept before the primary is looked for again."""


class WriteLock(IntEnum):
    """The writers of one kind take turns, so their revisions rise in the order in which they commit."""

    SCHEMA = 0
    TENANTS = 1
    ERASURES = 2
    USAGE = 3
    NOTICES = 4


class _SoleConnection(sqlite3.Connection):
    """On a full disk SQLite cannot make the file through which connections share a database. One alone needs none."""


class Database:
    def __init__(self, url: str) -> None:
        self.is_sqlite = url.startswith("sqlite:")
        self.cause = ""
        """Why the last call failed, in the driver's words. It is for the operator, not for a reply."""
        self.is_read_only = False
        """Whether the last call reached a server that takes no writes, such as a standby."""
        self._url = url
        options: dict[str, Any] = {"pool_size": CONNECTIONS, "pool_pre_ping": True, "hide_parameters": True}
        dialect, connect = ("sqlite", self._sqlite) if self.is_sqlite else ("postgresql+psycopg", self._postgresql)
        self._engine = create_engine(f"{dialect}://", creator=connect, poolclass=QueuePool, **options)
        if self.is_sqlite:
            event.listen(self._engine, "checkin", _close_if_sole)
        else:
            event.listen(self._engine, "checkout", self._leave_read_only_server)

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        try:
            with self._engine.connect() as connection:
                yield connection
        except DBAPIError as error:
            self.cause = str(error.orig).partition("\n")[0][:300]
            raise DatabaseUnavailableError from None

    @contextmanager
    def writing(self, lock: WriteLock) -> Iterator[Connection]:
        """One transaction, which commits if the block raises nothing."""
        with self.reading() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE" if self.is_sqlite else _beginning(lock))
            yield connection
            connection.commit()

    def migrate(self) -> None:
        """Alembic and the dialects that it loads hold 5 MB for good, so only another format calls for it."""
        with self.writing(WriteLock.SCHEMA) as connection:
            if not inspect(connection).has_table(VERSION.name):
                METADATA.create_all(connection, checkfirst=False)
                connection.execute(VERSION.insert().values(version_num=FORMAT))
            elif connection.scalar(select(VERSION)) != FORMAT:
                _upgrade(connection)

    def close(self) -> None:
        self._engine.dispose()

    def _sqlite(self) -> sqlite3.Connection:
        path, kind = self._url.removeprefix("sqlite:///"), sqlite3.Connection
        deadline = time.monotonic() + LOCK_SECONDS
        while True:
            try:
                return _open_sqlite(path, kind)
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode == sqlite3.SQLITE_IOERR_SHMSIZE and kind is not _SoleConnection:
                    kind = _SoleConnection
                # Choosing the journal does not wait for a lock, and gateways that start together all do it.
                elif error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def _postgresql(self) -> Any:
        from kvfence.registry.postgresql import connect

        return connect(self._url)

    def _leave_read_only_server(self, connection: Any, entry: ConnectionPoolEntry, _proxy: object) -> None:
        """A demoted server keeps its connections, and only a new one can find where the URL leads after a failover."""
        from kvfence.registry.postgresql import is_read_only

        self.is_read_only, now = is_read_only(connection), time.monotonic()
        if self.is_read_only and now - entry.info.setdefault("read_only_since", now) > READ_ONLY_SECONDS:
            raise InvalidatePoolError  # The pool replaces every connection, and this call gets a new one.


def _upgrade(connection: Connection) -> None:
    from alembic import command
    from alembic.config import Config
    from alembic.util import CommandError

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "kvfence.registry:migrations")
    try:
        with _unhurried(connection):
            command.upgrade(config, "head")
    except CommandError:
        raise ConfigError("The database has the format of a later kvfence. Upgrade this gateway.") from None


def _unhurried(connection: Connection) -> AbstractContextManager[None]:
    """A migration may rewrite the whole ledger, and one that ran out of time would fail again at every try."""
    if connection.dialect.name == "sqlite":
        return nullcontext()
    from kvfence.registry.postgresql import unhurried

    return unhurried(connection.connection.driver_connection)


def _open_sqlite(path: str, kind: type[sqlite3.Connection]) -> sqlite3.Connection:
    connection = sqlite3.connect(path, LOCK_SECONDS, isolation_level=None, check_same_thread=False, factory=kind)
    try:
        if kind is _SoleConnection:
            connection.execute("PRAGMA locking_mode=EXCLUSIVE").close()
        connection.execute("PRAGMA journal_mode=WAL").close()
    except sqlite3.Error:
        connection.close()
        raise
    return connection


def _close_if_sole(connection: object, entry: ConnectionPoolEntry) -> None:
    """It keeps all others out for as long as it is open."""
    if isinstance(connection, _SoleConnection):
        entry.invalidate()


def lock(connection: Connection, *locks: WriteLock) -> None:
    """Takes further locks in a transaction. Only erases do, so no two writers can wait for each other."""
    if connection.dialect.name != "sqlite":
        connection.exec_driver_sql("; ".join(map(_locking, locks)))


def _locking(lock: WriteLock) -> str:
    return f"SELECT pg_advisory_xact_lock({int.from_bytes(b'kvf')}, {lock.value})"


def _beginning(lock: WriteLock) -> str:
    """A gateway that freezes in a transaction loses it, so that it cannot keep the lock from the others."""
    return (
        "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; "
        f"SET LOCAL lock_timeout = '{LOCK_SECONDS}s'; SET LOCAL idle_in_transaction_session_timeout = '5s'; "
        f"{_locking(lock)}"
    )


def upsert(connection: Connection, table: Table, rows: list[dict[str, Any]], adding: tuple[str, ...] = ()) -> None:
    """Inserts each row, or overwrites the one with its key. The columns in `adding` are added to instead."""
    insert = import_module(f"sqlalchemy.dialects.{connection.dialect.name}").insert(table)
    changes = {
        column.name: column + insert.excluded[column.name] if column.name in adding else insert.excluded[column.name]
        for column in table.columns
        if not column.primary_key
    }
    connection.execute(insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=changes), rows)


def last_revision(connection: Connection, table: Table) -> int:
    return connection.scalar(select(func.max(table.c.revision))) or 0


def next_revision(connection: Connection, table: Table) -> int:
    """Revisions follow the clock, so they keep rising after the database has been restored from a backup."""
    return max(last_revision(connection, table) + 1, time.time_ns() // 1000)
