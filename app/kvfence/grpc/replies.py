"""Caches the replies of unary methods, in the tenant's partition."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from kvfence.cache.outcome import Outcome, Reason
from kvfence.cache.responses import ResponseCache
from kvfence.cache.retention import Retention
from kvfence.cache.rules import CacheControl, why_never_cached
from kvfence.grpc.call import Call, code_set_on
from kvfence.grpc.methods import string_spots
from kvfence.grpc.service import Service, Terms
from kvfence.store.opening import open_store
from kvfence.telemetry.tasks import start_supervised


class ReplyCache:
    """Must be made on the server's event loop."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._store = open_store(
            service.settings.redis_url, service.reporter.log, time.time, service.settings.store_memory
        )
        self._cache = ResponseCache(self._store, time.time)
        retention, loop = Retention(self._store), asyncio.get_running_loop()

        def apply(terms: Terms) -> None:
            loop.call_soon_threadsafe(retention.apply, terms.directory.tenants.values())

        service.on_reload = apply
        apply(service.terms.current)
        self._retaining = start_supervised("Retention", retention.run, service.reporter.log)

    async def answer(self, call: Call, request: Any, context: Any, handle: Callable[[], Awaitable[Any]]) -> Any:
        """The request has been sanitized, and still holds the client's own salt, if any."""
        record, scope, method = call.record, call.identity.scope(), str(call.record.route)
        material = (method.encode(), call.sanitizer.fingerprint, request.SerializeToString(deterministic=True))
        # The service applies the system prompt, so a changed one makes the stored replies stale.
        pinned = call.identity.tenant.sanitize_policy.system_prompt
        entry_id = scope.entry_id(*material, *([pinned.encode()] if pinned else []))
        bypass = why_never_cached(scope, flagged=bool(record.findings))
        lookup = await self._cache.look_up(scope, [entry_id], CacheControl(), bypass)
        record.cache, record.cache_reason = lookup.outcome, lookup.reason
        if lookup.reason is Reason.BROKEN_SEAL:
            self._service.reporter.broken_seal(record)
        if lookup.outcome is Outcome.HIT:
            record.stored_by = lookup.entries[0].stored_by
            return self._service.reply_classes[method].FromString(lookup.entries[0].payload)
        reply = await handle()
        if lookup.will_keep and reply is not None and code_set_on(context) is None:
            payload = reply.SerializeToString()
            texts = [spot.read() for spot in string_spots(reply)]
            if await call.identity.tenant.offloader.run(len(payload), lambda: call.sanitizer.is_clean_answer(texts)):
                await self._cache.keep(lookup, [payload], record.request_id)
            else:
                lookup.reason = Reason.UNSAFE_ANSWER
            record.cache_reason = lookup.reason
        return reply

    async def close(self) -> None:
        self._service.on_reload = None
        self._retaining.cancel()
        await self._store.close()
