"""Caches the replies of unary methods, in the tenant's partition."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from kvfence.cache.lookup import CacheControl, Lookup, why_bypass, why_unsafe
from kvfence.cache.responses import ResponseCache
from kvfence.cache.retention import Retention
from kvfence.grpc.call import RpcCall, code_set_on
from kvfence.grpc.methods import string_refs
from kvfence.grpc.service import Service, ServiceSnapshot
from kvfence.pipeline.caching import CacheSteps
from kvfence.store.opening import open_store
from kvfence.telemetry.tasks import start_supervised


class ReplyCache:
    """Must be created on the server's event loop."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._store = open_store(service.settings, service.reporter.log, time.time)
        self._steps = CacheSteps(self._store, ResponseCache(self._store, time.time))
        retention, loop = Retention(self._store), asyncio.get_running_loop()

        def apply(snapshot: ServiceSnapshot) -> None:
            loop.call_soon_threadsafe(retention.apply, snapshot.directory.in_use())

        service.on_reload = apply
        apply(service.snapshot.current)
        self._retaining = start_supervised("Retention", retention.run, service.reporter.log)
        self._upkeep = start_supervised("Store", self._store.run, service.reporter.log)

    async def answer(self, call: RpcCall, request: Any, context: Any, handle: Callable[[], Awaitable[Any]]) -> Any:
        """`request` has been sanitized, and still holds the client's own salt, if any."""
        record, scope, method = call.record, call.identity.scope(), str(call.record.route)
        material = (method.encode(), call.sanitizer.fingerprint, request.SerializeToString(deterministic=True))
        # The service applies the system prompt, so a changed one makes the stored replies stale.
        pinned = call.identity.tenant.sanitize_policy.system_prompt
        entry_id = scope.entry_id(*material, *([pinned.encode()] if pinned else []))
        lookup = Lookup(scope, [entry_id], CacheControl(), why_bypass(scope, bool(record.findings)))
        await self._steps.look_up(lookup)
        call.results.lookup = lookup
        if lookup.is_hit:
            return self._service.reply_classes[method].FromString(lookup.entries[0].payload)
        reply = await handle()
        if lookup.will_store and reply is not None and code_set_on(context) is None:
            payload, texts = reply.SerializeToString(), [ref.read() for ref in string_refs(reply)]
            flaw = await scope.cpu.run(len(payload), lambda: why_unsafe(call.sanitizer, texts))
            await self._steps.store(lookup, [payload], flaw, record.request_id)
        return reply

    async def close(self) -> None:
        self._service.on_reload = None
        self._retaining.cancel()
        self._upkeep.cancel()
        await self._store.close()
