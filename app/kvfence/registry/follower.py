"""Keeps the roster in step with the database. It reads only what has changed."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, Table, select

from kvfence.auth.roster import Registration, Roster
from kvfence.errors import ConfigError, DatabaseUnavailableError
from kvfence.registry.database import Database, last_revision
from kvfence.registry.schema import CHANGES, ERASURES, MONTHS, TENANTS
from kvfence.registry.tenants import load
from kvfence.store.limits import month_of
from kvfence.telemetry.logs import Log, describe_crash

POLL_SECONDS = 0.4
START_SECONDS = 30
SILENT_SECONDS = 5
PAGE = 500


class RosterFollower:
    def __init__(self, database: Database, roster: Roster, log: Log, clock: Callable[[], float]) -> None:
        self.on_change: Callable[[list[str]], object] = lambda names: None
        """It is called with the names of the tenants that have changed, on whichever thread has read them."""
        self._database, self._roster, self._log, self._clock = database, roster, log, clock
        self._revisions: dict[Table, int] = {}
        self._lock = threading.Lock()
        self._answered_at = float("-inf")
        self._failure: Exception | None = None
        self._tried, self._stopped = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="kvfence-registry", daemon=True)

    @property
    def is_up(self) -> bool:
        return self._failure is None and time.monotonic() - self._answered_at < SILENT_SECONDS

    def start(self) -> None:
        """Waits for the first reading. A PostgreSQL that is away may come back, so the gateway starts without it."""
        self._roster.erasures.unknown_before = int(self._clock() * 1000)
        self._thread.start()
        self._tried.wait(START_SECONDS)
        if isinstance(self._failure, ConfigError):
            raise self._failure
        if self._failure and self._database.is_sqlite:
            fix = "Name a file in a writable folder, as in sqlite:////var/lib/kvfence/kvfence.db."
            raise ConfigError(f"KVFENCE_DATABASE_URL cannot be used ({self._database.cause}). {fix}")

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(1)
        self._database.close()

    def catch_up(self) -> None:
        with self._lock, self._database.reading() as connection:
            self._read_tenants(connection)

    def _run(self) -> None:
        while not self._stopped.is_set():
            try:
                self._poll()
            except Exception as error:
                self._report(error)
            else:
                if self._failure:
                    self._log.info("database_recovered")
                self._failure, self._answered_at = None, time.monotonic()
            self._tried.set()
            self._stopped.wait(POLL_SECONDS)

    def _report(self, error: Exception) -> None:
        if type(error) is not type(self._failure):
            if isinstance(error, DatabaseUnavailableError | ConfigError):
                self._log.error("database_unavailable", cause=self._database.cause or str(error))
            else:
                self._log.error("task_crashed", task="RosterFollower", **describe_crash(error))
        self._failure = error

    def _poll(self) -> None:
        # A database that has been away may be back empty, or from an old backup.
        if self._failure or not self._roster.is_complete:
            self._database.migrate()
        month = month_of(self._clock())
        with self._database.reading() as connection:
            for row in self._new_rows(connection, ERASURES):
                self._roster.erasures.of(row.subject).note(row.target, row.erased_at)
            for row in self._new_rows(connection, MONTHS, MONTHS.c.month >= month):
                self._roster.monthly_tokens[row.subject] = row.month, row.tokens
        self.catch_up()
        self._roster.erasures.unknown_before = 0

    def _new_rows(self, connection: Connection, table: Table, *where: ColumnElement[bool]) -> Iterator[Row[Any]]:
        while True:
            newer = select(table).where(table.c.revision > self._revisions.get(table, 0), *where)
            rows = connection.execute(newer.order_by(table.c.revision).limit(PAGE)).all()
            yield from rows
            if rows:
                self._revisions[table] = rows[-1].revision
            if len(rows) < PAGE:
                return

    def _read_tenants(self, connection: Connection) -> None:
        while (seen := self._revisions.get(CHANGES)) is not None:
            since = select(CHANGES).where(CHANGES.c.revision >= seen).order_by(CHANGES.c.revision).limit(PAGE)
            rows = connection.execute(since).all()
            if seen and not (rows and rows[0].revision == seen):
                break  # The database has lost a change that this process has seen.
            if names := list({row.tenant for row in rows if row.revision > seen}):
                self._adopt(names, load(connection, names))
                self._revisions[CHANGES] = rows[-1].revision
            if len(rows) < PAGE:
                return
        self._read_every_tenant(connection)

    def _read_every_tenant(self, connection: Connection) -> None:
        revision, unseen, last = last_revision(connection, CHANGES), set(self._roster.registrations), ""
        in_order = select(TENANTS.c.name).order_by(TENANTS.c.name).limit(PAGE)
        while names := connection.scalars(in_order.where(TENANTS.c.name > last)).all():
            self._adopt(names, load(connection, names, is_range=True))
            unseen.difference_update(names)
            last = names[-1]
        self.on_change([name for name in unseen if self._roster.put(name, None)])
        self._revisions[CHANGES] = revision

    def _adopt(self, names: Sequence[str], found: dict[str, Registration]) -> None:
        self.on_change([name for name in names if self._roster.put(name, found.get(name))])
