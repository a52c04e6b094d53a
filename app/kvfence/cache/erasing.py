"""Erases a tenant, one of its end users, or what one request stored."""

import asyncio
import math
import re
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Annotated, Any, NamedTuple, Protocol, Self
from weakref import WeakValueDictionary

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from kvfence.auth.erasures import ANY_USER, EVERYTHING, Erasure, name_target, request_target, user_tag, user_target
from kvfence.auth.operators import Operator
from kvfence.auth.scope import Scope, is_by_user
from kvfence.auth.tenant import Tenant
from kvfence.cache.receipt import receipt_time
from kvfence.errors import DatabaseUnavailableError, RequestError
from kvfence.store.contract import CacheSize, Clock, Store
from kvfence.telemetry.audit import AuditLog
from kvfence.upstream.block_freeing import EngineEraser
from kvfence.upstream.plugin.status import SALT_IGNORING_CONNECTORS

MEMBERS_WAIT_SECONDS = 3600
"""How long a salt that the whole tenant shares is kept from its members' erases."""
_PAUSE_FACTOR, _MAX_PAUSE_SECONDS = 9, 10
_COPIES_UNREACHABLE = "Copies that a KV connector has offloaded become unreachable, and are not wiped."
_COPIES_REACHABLE = "Copies that a KV connector has offloaded are not wiped, and stay reachable, since {}."


class ErasureBook(Protocol):
    """The database, as an erase uses it."""

    async def record_erasure(self, erasure: Erasure, by_operator: bool) -> None: ...

    async def keep_receipt(self, subject: str, by_operator: bool, receipt: dict[str, Any]) -> None: ...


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


class _ErasePlan(NamedTuple):
    targets: Sequence[str]
    """Their entries are deleted."""
    marks: Mapping[str, str | None]
    """All that is noted, each with the name that it takes out of the database, if any."""


def _plan(tenant: Tenant, query: EraseQuery, by_member: bool) -> _ErasePlan:
    subject, user = tenant.subject, query.user
    if not user:
        target = request_target(subject, query.request_id) if query.request_id else EVERYTHING
        return _ErasePlan([target], {target: None})
    # After an earlier erase, the person's keys store under the tag.
    targets = [user_target(subject, name) for name in (user, user_tag(tenant.keys, subject, user))]
    marks: dict[str, str | None] = dict.fromkeys(targets)
    if not (by_member and is_by_user(tenant, names_person=True)):
        marks[ANY_USER] = None
    if not by_member:
        marks[name_target(subject, user)] = user
    return _ErasePlan(targets, marks)


class Eraser:
    def __init__(
        self, store: Store, engines: EngineEraser, audit: AuditLog, book: ErasureBook | None, clock: Clock
    ) -> None:
        self._store = store
        self._engines = engines
        self._audit = audit
        self._book = book
        self._clock = clock
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def __call__(
        self, tenant: Tenant, by: Operator | str, query: EraseQuery | None = None, by_member: bool = False
    ) -> dict[str, Any]:
        """Returns the receipt, which is audited too. `by` is an operator, or the id of the tenant's own request."""
        query, scope = query or EraseQuery(), Scope(tenant)
        plan = _plan(tenant, query, by_member)
        target = plan.targets[0]
        # The log names no user. The tag ties its event to the receipt.
        what = {"tenant": tenant.id, "user_tag": query.user and scope.tag_of(target), "request_id": query.request_id}
        by_operator = isinstance(by, Operator)
        who = by.in_audit(tenant.id) if isinstance(by, Operator) else {"by": by}
        try:
            async with nullcontext() if by_operator else self._paced(tenant):
                if by_member and ANY_USER in plan.marks:
                    await self._require_old_salt(scope)
                done = await self._erase_and_record(tenant, plan, by_operator)
        except RequestError as error:
            self._audit.event("erase_failed", **what, **who, error=error.code)
            raise
        receipt = {
            **what,
            "erased": ["responses", "vectors", *["engine_salt"] * (query.request_id is None)],
            **done,
            "offloaded_copies": self._fate_of_copies(tenant, done["engines"], query.request_id is None),
            "recorded": self._book is not None,
            "erased_at": receipt_time(),
        }
        self._audit.event("erase", **who, **receipt)
        if self._book:
            # The erase is done and audited, so the caller gets its receipt all the same.
            with suppress(DatabaseUnavailableError):
                await self._book.keep_receipt(tenant.subject, by_operator, {**receipt, **who})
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

    async def _require_old_salt(self, scope: Scope) -> None:
        """Keeps members from holding the whole tenant's prefixes cold."""
        await self._store.begin(scope, ())  # It learns of other gateways' erases.
        wait = math.ceil(scope.erasures.times.get(ANY_USER, 0) / 1000 + MEMBERS_WAIT_SECONDS - self._clock())
        if wait > 0:
            message = (
                "Erasing a user starts this whole tenant's prefixes cold, so a member may do it only an hour after "
                f"the last such erase. Try again in {wait} s, or ask an owner, who need not wait."
            )
            headers = {"retry-after": str(wait), "x-should-retry": "false"}
            raise RequestError(429, "rate_limit_exceeded", message, headers=headers)

    async def _erase_and_record(self, tenant: Tenant, plan: _ErasePlan, by_operator: bool) -> dict[str, Any]:
        """It is recorded even if the store fails, and before the engines are asked, which may take long."""
        scope = Scope(tenant)
        try:
            erased = await self._delete(scope, plan)
            acknowledged, replicas = await self._store.replicate(scope)
        finally:
            is_recorded = await self._record(tenant, plan, by_operator)
        # The salt has changed by now, so no new request can fill the engines with the old one.
        engines = await self._engines(tenant) if EVERYTHING in plan.targets else []
        if not is_recorded:
            message = "The erase could not be recorded in the database, so it may not last. Erase again."
            raise DatabaseUnavailableError(message)
        return {
            "entries": erased.entries,
            "bytes": erased.bytes,
            "redis_replicas": replicas,
            "redis_replicas_confirmed": acknowledged,
            "engine_replicas": len(engines),
            "engine_replicas_confirmed": sum(engine["confirmed"] for engine in engines),
            "engines": engines,
        }

    async def _record(self, tenant: Tenant, plan: _ErasePlan, by_operator: bool) -> bool:
        """Returns False if the database is away."""
        try:
            for mark, user in plan.marks.items():
                if self._book and (at := tenant.erasures.times.get(mark)):
                    await self._book.record_erasure(Erasure(tenant.subject, mark, at, user), by_operator)
        except DatabaseUnavailableError:
            return False
        return True

    async def _delete(self, scope: Scope, plan: _ErasePlan) -> CacheSize:
        async with scope.erasures.under_way:
            began = time.monotonic()
            # Together, so that this process notes each even if the store is away.
            await asyncio.gather(*(self._store.mark_erased(scope, mark) for mark in plan.marks))
            erased = CacheSize()
            for target in plan.targets:
                erased += await (self._store.erase(scope) if target == EVERYTHING else self._store.purge(scope, target))
            erased += await self._store.restore_erasures(scope)
            scope.erasures.last_seconds = time.monotonic() - began
            return erased
