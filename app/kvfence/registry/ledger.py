"""The usage ledger. Requests are summed in memory, and a thread adds the sums to the database, each exactly once."""

import secrets
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from datetime import date
from itertools import islice
from operator import add
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, select

from kvfence.auth.keys import Keyring
from kvfence.auth.registration import split_subject, subject_of
from kvfence.errors import DatabaseUnavailableError
from kvfence.registry.database import Database, WriteLock, next_revision, upsert
from kvfence.registry.people import MAX_NAME_BYTES, tagged, without_erased
from kvfence.registry.schema import AMOUNTS, COST, FLUSHES, KEY_SEPARATOR, MONTHS, PICOS_PER_MICRO, SUMMED, USAGE
from kvfence.registry.usage import cost_shown
from kvfence.telemetry.logs import Log, describe_crash
from kvfence.telemetry.tally import RequestSums, Tally

FLUSH_SECONDS = 0.5
CLOSE_SECONDS = 4
ROWS_PER_FLUSH = 2000
MAX_WAITING_ROWS = 200_000
"""Past this many, a new row is counted under `OTHER_MODELS`, since some engines answer to any model name."""
OTHER_MODELS = "(other)"
_MOST_TOKENS = 2**40
"""No batch of requests has this many, and an engine's mad count must not overflow a column and so block every flush."""
_MOST_COST = 10**22
"""Ten billion of the currency. A batch that costs more, or has a mad count, is left unpriced, where it shows."""


class _RowKey(Struct, frozen=True, gc=False):
    day: date
    subject: str
    model: str
    alias_of: str
    key_id: str
    key_name: str
    user: str


class Ledger:
    def __init__(self, database: Database, keyring: Keyring, log: Log) -> None:
        self.is_failing = False
        """Whether the last flush failed."""
        self._database, self._keyring, self._log = database, keyring, log
        self.confirmed: Callable[[str], str] = lambda incarnation: incarnation
        """Returns the incarnation to bill, for one that a tenant had while the database was away."""
        self.catch_up: Callable[[], None] = lambda: None
        """Adds the requests that have ended, and are not counted yet."""
        self._writer = secrets.token_hex(12)
        self._waiting: dict[_RowKey, tuple[int, ...]] = {}
        self._batch: list[dict[str, Any]] = []
        """The rows of the flush that is not confirmed yet. They are sent again, under the same number, until it is."""
        self._number = 0
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._deadline = float("inf")
        self._thread = threading.Thread(target=self._run, name="kvfence-ledger", daemon=True)
        self._thread.start()

    @property
    def waiting_rows(self) -> int:
        self.catch_up()
        return len(self._waiting) + len(self._batch)

    def add(self, tally: Tally) -> None:
        """Counts the requests that were answered, or that cost the engine tokens."""
        with self._lock:
            for kind, sums in tally.items():
                if kind.cache is not None and (kind.has_prompt_tokens or kind.status == 200):
                    labels = kind.model, kind.alias_of, kind.key_id, kind.key_name, kind.user
                    key = _RowKey(kind.day, kind.subject, *(label or "" for label in labels))
                    self._add_row(key, _amounts_of(sums, is_hit=kind.cache == "hit"))

    def _add_row(self, key: _RowKey, amounts: tuple[int, ...]) -> None:
        if len(self._waiting) >= MAX_WAITING_ROWS and key not in self._waiting:
            key = replace(key, model=OTHER_MODELS, alias_of="")
        before = self._waiting.get(key)
        self._waiting[key] = tuple(map(add, before, amounts)) if before else amounts

    def close(self) -> list[dict[str, Any]]:
        """Returns the rows that the database has not confirmed, for the audit log, and so with no person's name."""
        self.catch_up()
        self._deadline = time.monotonic() + CLOSE_SECONDS
        self._closing.set()
        self._thread.join(CLOSE_SECONDS)
        with self._lock:
            rows = [*self._batch, *(_row(key, amounts) for key, amounts in self._waiting.items())]
        return [_readable(tagged(self._keyring, row)) for row in rows]

    def _run(self) -> None:
        while not self._closing.wait(FLUSH_SECONDS):
            self._flush_all()
        while not self._flush_all() and time.monotonic() < self._deadline:
            time.sleep(FLUSH_SECONDS / 2)

    def _flush_all(self) -> bool:
        try:
            while self.flush() == ROWS_PER_FLUSH:
                pass
        except DatabaseUnavailableError:
            if not self.is_failing:
                self._log.error("usage_flush_failed", cause=self._database.cause, rows=self.waiting_rows)
            self.is_failing = True
            return False
        except Exception as error:
            self._log.error("task_crashed", task="Ledger", **describe_crash(error))
            self.is_failing = True
            return False
        if self.is_failing:
            self._log.info("usage_flush_recovered")
        self.is_failing = False
        return not self.waiting_rows

    def flush(self) -> int:
        """Returns how many rows it has written."""
        self.catch_up()
        with self._lock:
            if not self._batch and self._waiting:
                keys = list(islice(self._waiting, ROWS_PER_FLUSH))
                self._batch, self._number = [_row(key, self._waiting.pop(key)) for key in keys], self._number + 1
        if batch := [row | {"incarnation": self.confirmed(row["incarnation"])} for row in self._batch]:
            with self._database.writing(WriteLock.USAGE) as connection:
                self._write_once(connection, batch)
            self._batch = []
        return len(batch)

    def _write_once(self, connection: Connection, rows: list[dict[str, Any]]) -> None:
        if connection.scalar(select(FLUSHES.c.number).where(FLUSHES.c.writer == self._writer)) == self._number:
            return  # It did commit, and only the confirmation was lost.
        upsert(connection, FLUSHES, [{"writer": self._writer, "number": self._number}])
        upsert(connection, USAGE, without_erased(connection, self._keyring, rows), adding=SUMMED)
        _add_to_months(connection, rows)


def _add_to_months(connection: Connection, rows: list[dict[str, Any]]) -> None:
    months: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for row in rows:
        subject = subject_of(row["tenant"], row["incarnation"])
        amounts = {"tokens": row["prompt_tokens"] + row["completion_tokens"], **{name: row[name] for name in COST}}
        months[subject, row["day"][:7]].update(amounts)
        # Every API key's month is kept, so that a budget that is set later counts all of it. A token's id has a colon.
        if row["key_id"].isalnum():
            months[subject + KEY_SEPARATOR + row["key_id"], row["day"][:7]].update(amounts)
    totals = [
        {"subject": subject, "month": month, **sums, "revision": revision}
        for revision, ((subject, month), sums) in enumerate(months.items(), next_revision(connection, MONTHS))
    ]
    upsert(connection, MONTHS, totals, adding=("tokens", *COST))


def _amounts_of(sums: RequestSums, is_hit: bool) -> tuple[int, ...]:
    """Returns them in the order of `SUMMED`."""
    if is_hit:
        saved = min(sums.prompt_tokens + sums.completion_tokens, _MOST_TOKENS)
        return sums.requests, sums.requests, 0, 0, 0, saved, 0, 0, 0
    tokens = sums.prompt_tokens, sums.cached_tokens, sums.completion_tokens
    is_mad = max(tokens) > _MOST_TOKENS or sums.cost > _MOST_COST
    pricing = (0, 0, 0) if is_mad else (sums.priced, *divmod(sums.cost, PICOS_PER_MICRO))
    return sums.requests, 0, *[min(count, _MOST_TOKENS) for count in tokens], 0, *pricing


def _row(key: _RowKey, amounts: tuple[int, ...]) -> dict[str, Any]:
    tenant, incarnation = split_subject(key.subject)
    model = _storable(key.model[:256])
    alias_of = _storable(key.alias_of).encode()[:MAX_NAME_BYTES].decode(errors="ignore")
    return {
        "day": key.day.isoformat(),
        "tenant": tenant,
        "incarnation": incarnation,
        "model": model,
        "alias_of": "" if alias_of == model else alias_of,
        "key_id": _storable(key.key_id[:128]),
        "key_name": _storable(key.key_name),
        "user": key.user,
        **dict(zip(SUMMED, amounts, strict=True)),
    }


def _readable(row: dict[str, Any]) -> dict[str, Any]:
    """Returns a row as `GET /usage` would show it."""
    shown = {name: row[name] for name in ("day", "tenant", "incarnation", "model", "key_id", *AMOUNTS)}
    shown |= {"key_name": row["key_name"] or None, "user": row["user"] or None}
    unpriced = row["requests"] - row["hits"] - row["priced"]
    cost = cost_shown(unpriced, row["priced"], *(row[name] for name in COST))
    return shown | {"engine_model": row["alias_of"] or row["model"], "cost": cost, "unpriced_requests": unpriced}


def _storable(text: str) -> str:
    """PostgreSQL's text cannot hold a NUL."""
    return text.replace("\0", "\ufffd")
