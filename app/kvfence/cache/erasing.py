"""Erases a tenant, one of its end users, or what one request stored."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, nullcontext
from datetime import UTC, datetime
from typing import Annotated, Any, Self
from weakref import WeakValueDictionary

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from kvfence.auth.erasures import ANY_USER, EVERYTHING, Erasure, request_target, user_target
from kvfence.auth.operators import Operator
from kvfence.auth.scope import Scope
from kvfence.auth.tenant import Tenant
from kvfence.errors import DatabaseUnavailableError, RequestError
from kvfence.store.contract import CacheSize, Store
from kvfence.telemetry.audit import AuditLog
from kvfence.upstream.block_freeing import EngineEraser
from kvfence.upstream.plugin import SALT_IGNORING_CONNECTORS

RecordErasure = Callable[[Erasure, bool], Awaitable[None]]
"""Writes an erase to the database. The last argument is whether the operator asked."""
_PAUSE_FACTOR, _MAX_PAUSE_SECONDS = 9, 10
_COPIES_UNREACHABLE = "Copies that a KV connector has offloaded become unreachable, and are not wiped."
_COPIES_REACHABLE = "Copies that a KV connector has offloaded are not wiped, and stay reachable, since {}."


def _request_id(text: str) -> str:
    if not re.fullmatch(r"req_[0-9a-f]{24}", text):
        raise ValueError("must be the X-Request-Id of a reply: req_ and 24 hex digits")
    return text


class EraseQuery(BaseModel):
    """With neither field, the whole tenant is erased."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    user: Annotated[str, Field(min_length=1)] | None = None
    request_id: Annotated[str, AfterValidator(_request_id)] | None = None

    @model_validator(mode="after")
    def _names_one(self) -> Self:
        if self.user and self.request_id:
            raise ValueError("takes either user or request_id, and not both")
        return self

    def target_in(self, tenant: Tenant) -> str:
        if self.user:
            return user_target(tenant.subject, self.user)
        return request_target(tenant.subject, self.request_id) if self.request_id else EVERYTHING


class Eraser:
    def __init__(self, store: Store, engines: EngineEraser, audit: AuditLog, record: RecordErasure | None) -> None:
        self._store = store
        self._engines = engines
        self._audit = audit
        self._record = record
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def __call__(self, tenant: Tenant, by: Operator | str, query: EraseQuery | None = None) -> dict[str, Any]:
        """Returns the receipt, which is audited too. `by` is an operator, or the id of the tenant's own request."""
        query, scope = query or EraseQuery(), Scope(tenant)
        target = query.target_in(tenant)
        marks = (target, ANY_USER) if query.user else (target,)
        # The log names no user. The tag ties its event to the receipt.
        what = {"tenant": tenant.id, "user_tag": query.user and scope.tag_of(target), "request_id": query.request_id}
        by_operator = isinstance(by, Operator)
        who = by.in_audit(tenant.id) if isinstance(by, Operator) else {"by": by}
        try:
            async with nullcontext() if by_operator else self._paced(tenant):
                done = await self._erase_and_record(tenant, marks, query.user, by_operator)
        except RequestError as error:
            self._audit.event("erase_failed", **what, **who, error=error.code)
            raise
        receipt = {
            **what,
            "erased": ["responses", "vectors", *["engine_salt"] * (query.request_id is None)],
            **done,
            "offloaded_copies": self._fate_of_copies(tenant, done["engines"], query.request_id is None),
            "recorded": self._record is not None,
            "erased_at": datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        }
        self._audit.event("erase", **who, **receipt)
        return receipt

    def _fate_of_copies(self, tenant: Tenant, engines: list[dict[str, Any]], has_new_salt: bool) -> str | None:
        """Returns None if no plugin has named a connector."""
        connectors = self._engines.connectors_for(tenant).union(*(engine["connectors"] for engine in engines))
        if not connectors:
            return None
        if connectors & SALT_IGNORING_CONNECTORS:
            return _COPIES_REACHABLE.format("it ignores the salt")
        return _COPIES_UNREACHABLE if has_new_salt else _COPIES_REACHABLE.format("the salt is unchanged")

    @asynccontextmanager
    async def _paced(self, tenant: Tenant) -> AsyncIterator[None]:
        """A tenant's own erases take turns, with pauses, so that they use at most a tenth of the store's time."""
        turn, loop = self._turns.setdefault(tenant.subject, asyncio.Lock()), asyncio.get_running_loop()
        await turn.acquire()
        try:
            yield
        finally:
            loop.call_later(min(_PAUSE_FACTOR * tenant.erasures.last_seconds, _MAX_PAUSE_SECONDS), turn.release)

    async def _erase_and_record(
        self, tenant: Tenant, marks: Sequence[str], user: str | None, by_operator: bool
    ) -> dict[str, Any]:
        """Each of the two is done even if the other fails. The first of `marks` is the target to delete."""
        try:
            return await self._erase(tenant, marks)
        finally:
            try:
                for mark in marks:
                    if self._record and (at := tenant.erasures.times.get(mark)):
                        await self._record(
                            Erasure(tenant.subject, mark, at, None if mark == ANY_USER else user), by_operator
                        )
            except DatabaseUnavailableError:
                message = "The erase could not be recorded in the database, so it may not last. Erase again."
                raise DatabaseUnavailableError(message) from None

    async def _erase(self, tenant: Tenant, marks: Sequence[str]) -> dict[str, Any]:
        scope, target = Scope(tenant), marks[0]
        erased = await self._delete(scope, marks)
        acknowledged, replicas = await self._store.replicate(scope)
        # The salt has changed by now, so no new request can fill the engines with the old one.
        engines = await self._engines(tenant) if target == EVERYTHING else []
        return {
            "entries": erased.entries,
            "bytes": erased.bytes,
            "redis_replicas": replicas,
            "redis_replicas_confirmed": acknowledged,
            "engine_replicas": len(engines),
            "engine_replicas_confirmed": sum(engine["confirmed"] for engine in engines),
            "engines": engines,
        }

    async def _delete(self, scope: Scope, marks: Sequence[str]) -> CacheSize:
        target = marks[0]
        async with scope.erasures.under_way:
            began = time.monotonic()
            # Together, so that this process notes each even if the store is away.
            await asyncio.gather(*(self._store.mark_erased(scope, mark) for mark in marks))
            erased = await (self._store.erase(scope) if target == EVERYTHING else self._store.purge(scope, target))
            erased += await self._store.restore_erasures(scope)
            scope.erasures.last_seconds = time.monotonic() - began
            return erased
