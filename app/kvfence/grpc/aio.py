"""The server interceptor for `grpc.aio`. Each call has a task of its own, and so its own `current_tenant()`."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any

import grpc
from grpc import StatusCode

from kvfence.errors import RequestError
from kvfence.grpc import threaded
from kvfence.grpc.call import Limit, RpcCall
from kvfence.grpc.current import CURRENT
from kvfence.grpc.replies import ReplyCache
from kvfence.grpc.service import Interceptor, behaviour_of, with_behaviour


class AsyncTenantInterceptor(Interceptor, grpc.aio.ServerInterceptor):  # type: ignore[misc]
    _replies: ReplyCache | None = None

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        handler = await continuation(handler_call_details)
        if handler is None or self._service.is_exempt(handler_call_details.method):
            return handler
        call, behaviour = RpcCall(self._service, handler_call_details, handler), behaviour_of(handler)
        if inspect.isasyncgenfunction(behaviour):
            return with_behaviour(handler, _wrap_generator(call, handler))
        if not inspect.iscoroutinefunction(behaviour):
            return threaded.guarded(handler, call)
        if call.method.cached and self._replies is None:
            self._replies = ReplyCache(self._service)
        return with_behaviour(handler, _wrap_coroutine(call, handler, self._replies if call.method.cached else None))

    async def close(self) -> None:
        """Stops watching the policy, closes the store, and flushes the audit log."""
        if self._replies:
            await self._replies.close()
        await asyncio.to_thread(self._service.close)


class _CheckedContext:
    """Wraps the servicer context, so that messages that pass through its `read` and `write` are checked too."""

    def __init__(self, call: RpcCall, context: Any) -> None:
        self._call = call
        self._context = context
        self._is_first = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    async def read(self) -> Any:
        message = await self._context.read()
        if message is not grpc.aio.EOF:
            await self.check(message)
            await _await_limit(self._call, self._context, self._call.limit_message)
            self._call.salt(message)
        return message

    async def write(self, reply: Any) -> None:
        for ready in self._call.outgoing(reply):
            await self._context.write(ready)

    async def messages(self) -> AsyncIterator[Any]:
        while (message := await self.read()) is not grpc.aio.EOF:
            yield message

    async def check(self, message: Any) -> None:
        call, is_first, self._is_first = self._call, self._is_first, False
        size = message.ByteSize() if call.method.text else 0
        try:
            await call.identity.tenant.cpu.run(size, lambda: call.check(message, is_first))
        except RequestError as error:
            await self._context.abort(*call.refusal(error, self._context))


async def _await_limit(call: RpcCall, context: Any, limit: Limit) -> None:
    try:
        if decision := limit():
            await asyncio.shield(asyncio.wrap_future(decision))
    except RequestError as error:
        await context.abort(*call.refusal(error, context))


@asynccontextmanager
async def _admitted(call: RpcCall, handler: Any, request: Any, context: Any) -> AsyncIterator[Callable[[], Any]]:
    """Admits the call, yields a function that starts the handler, and audits the call however it ends."""
    outcome, checked = StatusCode.UNKNOWN, _CheckedContext(call, context)

    def start() -> Any:
        if handler.request_streaming:
            return behaviour_of(handler)(checked.messages(), checked)
        call.salt(request)
        return behaviour_of(handler)(request, checked if handler.response_streaming else context)

    try:
        call.record_peer(context)
        try:
            CURRENT.set(call.admit(await call.snapshot.directory.identify(call.credential)))
        except RequestError as error:
            await context.abort(*call.refusal(error, context))
        if not handler.request_streaming:
            await checked.check(request)
        # A hit needs no slot and no tokens, so a cached method takes them only when it misses.
        await _await_limit(call, context, partial(call.limit, "never" if call.method.cached else "always"))
        yield start
        for reply in call.replies.rest():
            await context.write(reply)
        outcome = StatusCode.OK
    except (asyncio.CancelledError, GeneratorExit):
        outcome = StatusCode.CANCELLED
        raise
    finally:
        call.end(context, outcome)


def _wrap_coroutine(call: RpcCall, handler: Any, replies: ReplyCache | None) -> Callable[[Any, Any], Awaitable[Any]]:
    async def behaviour(request: Any, context: Any) -> Any:
        async with _admitted(call, handler, request, context) as start:

            async def on_miss() -> Any:
                await _await_limit(call, context, call.limit)
                return await start()

            reply = await (replies.answer(call, request, context, on_miss) if replies else start())
            return call.outgoing(reply)[0]

    return behaviour


def _wrap_generator(call: RpcCall, handler: Any) -> Callable[[Any, Any], Awaitable[None]]:
    """Wraps a generator handler in a coroutine that writes each reply, so that cancellation reaches it at any await."""

    async def behaviour(request: Any, context: Any) -> None:
        async with _admitted(call, handler, request, context) as start, aclosing(start()) as replies:
            async for reply in replies:
                for ready in call.outgoing(reply):
                    await context.write(ready)

    return behaviour
