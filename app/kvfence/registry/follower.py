"""Keeps the roster in step with the database. It reads only what has changed, and writes back what a restore undid."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, Table, select

from kvfence.auth.accounts import Spend
from kvfence.auth.erasures import EVERYTHING
from kvfence.auth.keys import Keyring
from kvfence.auth.registration import Registration, is_unconfirmed
from kvfence.auth.roster import Roster
from kvfence.errors import ConfigError, DatabaseUnavailableError
from kvfence.registry.claims import Claims
from kvfence.registry.database import Database, last_revision
from kvfence.registry.erasures import has_erasure, record_lost_erasures
from kvfence.registry.schema import CHANGES, ERASURES, KEY_SEPARATOR, MONTHS, PICOS_PER_MICRO, TENANTS
from kvfence.registry.tenants import Amendment, TenantTable, load
from kvfence.registry.withdrawals import Withdrawals
from kvfence.store.limits import month_of
from kvfence.telemetry.logs import Log, describe_crash

POLL_SECONDS = 0.4
START_SECONDS = 30
SILENT_SECONDS = 5
PAGE = 500


class Restore(NamedTuple):
    """What this process wrote back after the database had lost changes. Another may have been quicker."""

    noticed_at: float
    tenants: int
    erases: int


class RosterFollower:
    def __init__(
        self,
        database: Database,
        roster: Roster,
        keyring: Keyring,
        log: Log,
        clock: Callable[[], float],
        is_gateway: bool = False,
    ) -> None:
        self.on_restore: Callable[[Restore], object] = lambda restore: None
        self.last_restore: Restore | None = None
        self.on_change: Callable[[list[str]], object] = lambda names: None
        """It is called with the names of the tenants that have changed, on whichever thread has read them."""
        self._database, self._roster, self._log, self._clock = database, roster, log, clock
        self._keyring = keyring
        self._revisions: dict[Table, int] = {}
        self._withdrawals = Withdrawals()
        self._undone: set[str] = set()
        """The names whose rows lack a withdrawal."""
        self._last_erasure: tuple[str, str, int] | None = None
        self._was_restored = False
        self._is_gateway, self._is_at_start, self._must_settle = is_gateway, True, True
        self._settled_key_ids: Mapping[str, frozenset[str]] = {}
        self._confirmed: dict[str, str] = {}
        """The incarnation that each unconfirmed one has turned out to be."""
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
        if self._is_gateway:
            self._roster.listing.await_database()
        self._thread.start()
        self._tried.wait(START_SECONDS)
        if isinstance(self._failure, ConfigError):
            raise self._failure
        if self._failure and self._database.is_sqlite and not self._roster.is_complete:
            fix = "Name a file in a writable folder, as in sqlite:////var/lib/kvfence/kvfence.db."
            raise ConfigError(f"KVFENCE_DATABASE_URL cannot be used ({self._database.cause}). {fix}")

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(1)
        self._database.close()

    def catch_up(self) -> None:
        with self._lock:
            self._read()
            self._write()

    def confirmed(self, incarnation: str) -> str:
        """Returns the incarnation to bill. If the database has yet to say which that is, it is asked first."""
        if not is_unconfirmed(incarnation):
            return incarnation
        with self._lock:
            if incarnation not in self._confirmed and not self._roster.listing.is_settled:
                self._read()
                self._write()
            return self._confirmed.get(incarnation, incarnation)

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
        with self._lock:
            self._read()
            self._read_months()
            try:
                self._write()
            finally:
                self._roster.erasures.unknown_before = 0

    def _read(self) -> None:
        with self._database.reading() as connection:
            if self._last_erasure and not has_erasure(connection, *self._last_erasure):
                self._start_over()
            self._read_erasures(connection)
            if not self._read_changed_tenants(connection):
                self._read_erasures(connection)
                self._read_every_tenant(connection)

    def _read_months(self) -> None:
        with self._database.reading() as connection:
            for row in self._new_rows(connection, MONTHS, MONTHS.c.month >= month_of(self._clock())):
                subject, _, key_id = row.subject.partition(KEY_SEPARATOR)
                if not self._roster.has_ended(subject):
                    total = Spend(row.tokens, row.cost_micros * PICOS_PER_MICRO + row.cost_picos)
                    self._roster.spending.read_from_ledger(subject, key_id, row.month, total)

    def _start_over(self) -> None:
        """The database has lost something that this process has seen, so it has been restored, or has failed over."""
        self._was_restored, self._last_erasure = True, None
        self._revisions.clear()

    def _read_erasures(self, connection: Connection) -> None:
        for row in self._new_rows(connection, ERASURES):
            self._roster.erasures.of(row.subject).note(row.target, row.erased_at)
            self._last_erasure = row.subject, row.target, row.erased_at

    def _new_rows(self, connection: Connection, table: Table, *where: ColumnElement[bool]) -> Iterator[Row[Any]]:
        while True:
            newer = select(table).where(table.c.revision > self._revisions.get(table, 0), *where)
            rows = connection.execute(newer.order_by(table.c.revision).limit(PAGE)).all()
            yield from rows
            if rows:
                self._revisions[table] = rows[-1].revision
            if len(rows) < PAGE:
                return

    def _read_changed_tenants(self, connection: Connection) -> bool:
        """Returns False if there is no telling which have changed."""
        while (seen := self._revisions.get(CHANGES)) is not None:
            since = select(CHANGES).where(CHANGES.c.revision >= seen).order_by(CHANGES.c.revision).limit(PAGE)
            rows = connection.execute(since).all()
            if seen and not (rows and rows[0].revision == seen):
                self._start_over()
                break
            if names := list({row.tenant for row in rows if row.revision > seen}):
                self._adopt(names, load(connection, names))
                self._revisions[CHANGES] = rows[-1].revision
            if len(rows) < PAGE:
                return True
        return False

    def _read_every_tenant(self, connection: Connection) -> None:
        revision, unseen, last = last_revision(connection, CHANGES), set(self._withdrawals.names), ""
        in_order = select(TENANTS.c.name).order_by(TENANTS.c.name).limit(PAGE)
        while names := connection.scalars(in_order.where(TENANTS.c.name > last)).all():
            self._adopt(names, load(connection, names, is_range=True))
            unseen.difference_update(names)
            last = names[-1]
        self._adopt(list(unseen), {})
        self._revisions[CHANGES] = revision

    def _adopt(self, names: Sequence[str], found: dict[str, Registration]) -> None:
        self._must_settle = self._must_settle or not self._roster.listing.names.isdisjoint(names)
        self.on_change([name for name in names if self._adopt_row(name, found.get(name))])

    def _adopt_row(self, name: str, found: Registration | None) -> bool:
        """A withdrawal that the row lacks holds here at once, whether or not it can be written back."""
        row, former = self._withdrawals.applied_to(name, found), self._roster.holder_of(name)
        if row != found:
            self._undone.add(name)
        if row is None:
            return self._roster.put(name, None)
        if former and former.in_files and row.replaced(former):
            # An erase by name reaches only the last holder, so what the former has stored goes now.
            self._roster.erasures.of(former.subject).note_new(EVERYTHING, int(self._clock() * 1000))
        self._withdrawals.learn(former if former and former == row else row)
        return self._roster.put(name, row)

    def _write(self) -> None:
        if self._was_restored or self._undone:
            self._write_back()
        listing = self._roster.listing
        if self._must_settle or not listing.is_settled or listing.key_ids is not self._settled_key_ids:
            self._settle_files()

    def _write_back(self) -> None:
        tenants = self._amend(list(self._undone), self._withdrawals.applied_to)
        erases = record_lost_erasures(self._database, self._keyring, self._roster.erasures)
        self._was_restored, self._undone = False, set()
        self.last_restore = Restore(time.time(), tenants, erases)
        fix = "make again the tenants, keys and changes that are missing"
        self._log.error("database_restored", tenants=tenants, erases=erases, fix=fix)
        self.on_restore(self.last_restore)
        self._read()

    def _settle_files(self) -> None:
        claims = Claims(self._roster, self._is_gateway, self._is_at_start)
        try:
            if names := claims.unmet():
                self._amend(names, claims.applied_to)
                self._read()
        except DatabaseUnavailableError:
            self._adopt_holders(claims.settle(is_written=False))
            raise
        self._adopt_holders(claims.settle(is_written=True))
        self._is_at_start, self._settled_key_ids = False, claims.key_ids
        self._must_settle = bool(Claims(self._roster, self._is_gateway, is_at_start=False).unmet())

    def _adopt_holders(self, formers: dict[str, Registration | None]) -> None:
        for name, former in formers.items():
            holder, key_ids = self._roster.others.get(name), self._roster.listing.key_ids.get(name, frozenset())
            if former and is_unconfirmed(former.incarnation) and holder and holder.admits(key_ids):
                self._confirmed[former.incarnation] = holder.incarnation
        self.on_change(list(formers))

    def _amend(self, names: Sequence[str], amendment: Amendment) -> int:
        table = TenantTable(self._database)
        return sum(table.amend(names[start : start + PAGE], amendment) for start in range(0, len(names), PAGE))
