"""The database as the event loop uses it. Each call runs in a thread, and has a deadline."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from kvfence.auth.erasures import Erasure
from kvfence.auth.keys import Keyring
from kvfence.auth.registration import is_unconfirmed, split_subject
from kvfence.auth.roster import Roster
from kvfence.errors import DatabaseUnavailableError
from kvfence.registry.database import Database
from kvfence.registry.erasures import record_erasure
from kvfence.registry.follower import RosterFollower
from kvfence.registry.ledger import Ledger
from kvfence.registry.notices import notice
from kvfence.registry.receipts import keep_receipt, receipts
from kvfence.registry.tenants import TenantTable
from kvfence.registry.usage import UsagePage, UsageSelection, usage_page
from kvfence.telemetry.logs import Log

CALL_SECONDS, GLANCE_SECONDS = 10, 2
THREADS = 3
"""The operator's calls have this many, and all tenants' calls as many again."""

Result = TypeVar("Result")


class Registry:
    def __init__(self, url: str, roster: Roster, keyring: Keyring, log: Log, clock: Callable[[], float]) -> None:
        self._database, self._keyring = Database(url), keyring
        self._tenants = TenantTable(self._database)
        self._operator_threads, self._tenant_threads = asyncio.Semaphore(THREADS), asyncio.Semaphore(THREADS)
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self.follower = RosterFollower(self._database, roster, keyring, log, clock, is_gateway=True)
        self.ledger = Ledger(self._database, keyring, log)
        self.ledger.confirmed = self.follower.confirmed

    @property
    def is_read_only(self) -> bool:
        return self._database.is_read_only

    @property
    def is_working(self) -> bool:
        return self.follower.is_up and not self.is_read_only and not self.ledger.is_failing

    async def write(self, work: Callable[[TenantTable], Result]) -> Result:
        """When this returns, the change is in force in this process."""

        def write_and_read_back() -> Result:
            # The write must not build on a row that a restore or an edit of the files has outdated.
            self.follower.catch_up()
            return self._read_back(partial(work, self._tenants))

        return await self._call(write_and_read_back)

    async def catch_up(self) -> None:
        """Reads what other processes have written. A database that is away, or slow, is not waited for."""
        if self.follower.is_up:
            with suppress(DatabaseUnavailableError):
                await self._call(self.follower.catch_up, seconds=GLANCE_SECONDS)

    async def notice(self, name: str, value: bytes = b"", seconds: float = 0, replace: bool = True) -> bytes | None:
        """As the store's. A database that is away has none."""
        if self.follower.is_up:
            with suppress(DatabaseUnavailableError):
                return await self._call(partial(notice, self._database, name, value, seconds, replace))
        return None

    async def keep_receipt(self, subject: str, by_operator: bool, receipt: dict[str, Any]) -> None:
        keep = partial(keep_receipt, self._database, subject, by_operator, receipt)
        await self._call(keep, None if by_operator else subject)

    async def receipts(self, only: Mapping[str, Sequence[str]], before: int | None, limit: int) -> list[dict[str, Any]]:
        return await self._call(partial(receipts, self._database, only, before, limit))

    async def record_erasure(self, erasure: Erasure, by_operator: bool) -> None:
        if is_unconfirmed(split_subject(erasure.subject)[1]):
            raise DatabaseUnavailableError  # What the tenant stored before is under an incarnation not known yet.
        record = partial(record_erasure, self._database, self._keyring, erasure)
        await self._call(partial(self._read_back, record), None if by_operator else erasure.subject)

    def _read_back(self, write: Callable[[], Result]) -> Result:
        result = write()
        with suppress(DatabaseUnavailableError):
            self.follower.catch_up()
        return result

    async def usage(self, selection: UsageSelection, caller: str | None = None) -> AsyncIterator[UsagePage]:
        """Yields at least one page. Any of them may be empty."""
        after = None
        while True:
            yield (page := await self._call(partial(usage_page, self._database, selection, after), caller))
            if (after := page.next_after) is None:
                return

    def close(self) -> list[dict[str, Any]]:
        """Returns the usage that could not be saved."""
        unsaved = self.ledger.close()
        self.follower.stop()
        return unsaved

    async def _call(
        self, work: Callable[[], Result], caller: str | None = None, seconds: float | None = None
    ) -> Result:
        """A tenant, as `caller`, has one call at a time, so none can take the threads from the others."""
        threads = self._tenant_threads if caller else self._operator_threads
        turn = self._turns.setdefault(caller, asyncio.Lock()) if caller else nullcontext()
        try:
            async with asyncio.timeout(seconds or CALL_SECONDS), turn:
                await threads.acquire()
                job = asyncio.wrap_future(_in_daemon_thread(work))
                job.add_done_callback(lambda _: threads.release())
                return await asyncio.shield(job)
        except TimeoutError:
            message = "The database did not answer in time. A change may still take effect, and is safe to send again."
            raise DatabaseUnavailableError(message) from None


def _in_daemon_thread(work: Callable[[], Result]) -> Future[Result]:
    """A pool's threads are joined at exit, so a frozen database would keep the process from ending."""
    done: Future[Result] = Future()

    def run() -> None:
        try:
            done.set_result(work())
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=run, name="kvfence-database", daemon=True).start()
    return done
