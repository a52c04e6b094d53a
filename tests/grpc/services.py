"""One echo service in every flavour. It reports what `current_tenant()` says, or asks the next service."""

import asyncio
import time

import grpc

from kvfence.grpc import current_tenant

messages, stubs = grpc.protos_and_services("tests/grpc/echo.proto")
SHAPES = ("UnaryUnary", "UnaryStream", "StreamUnary", "StreamStream")


def seen(ask):
    tenant = current_tenant()
    key = tenant.cache_key(ask.model, ask.prompt)
    return messages.Seen(
        tenant=tenant.id,
        user=tenant.user,
        request_id=tenant.request_id,
        cache_key=key,
        cache_salt=tenant.cache_salt,
        ask=ask,
    )


def spelt(ask):
    return [messages.Seen(ask={"prompt": character}) for character in ask.prompt]


class Threaded(stubs.EchoServicer):
    def __init__(self, following=None):
        self.handled, self.credentials, self.following = [], [], following

    def one(self, ask, context):
        self.handled.append(ask)
        self.credentials.append(str(context.invocation_metadata()))
        if ask.prompt == "missing":
            context.abort(grpc.StatusCode.NOT_FOUND, "no such thing")
        if ask.prompt == "crash":
            raise ValueError
        while ask.prompt == "hang" and context.is_active():
            time.sleep(0.01)
        time.sleep(0.001)
        return self.following.UnaryUnary(ask, metadata=context.invocation_metadata()) if self.following else seen(ask)

    def UnaryUnary(self, request, context):
        return self.one(request, context)

    def UnaryStream(self, request, context):
        if request.prompt.startswith("spell"):
            self.handled.append(request)
            yield from spelt(request)
            return
        yield seen(request)
        yield self.one(request, context)

    def StreamUnary(self, requests, context):
        return [self.one(request, context) for request in requests][-1]

    def StreamStream(self, requests, context):
        for request in requests:
            yield self.one(request, context)


class Async(stubs.EchoServicer):
    def __init__(self, following=None):
        self.handled, self.credentials, self.following = [], [], following

    async def one(self, ask, context):
        async def in_a_task():
            await asyncio.sleep(0.001)
            return await self.following.UnaryUnary(ask) if self.following else seen(ask)

        self.handled.append(ask)
        self.credentials.append(str(context.invocation_metadata()))
        if ask.prompt == "missing":
            await context.abort(grpc.StatusCode.NOT_FOUND, "no such thing")
        if ask.prompt == "degraded":
            context.set_code(grpc.StatusCode.UNAVAILABLE)
        if ask.prompt == "crash":
            raise ValueError
        if ask.prompt == "hang":
            await asyncio.Event().wait()
        return await asyncio.create_task(in_a_task())

    async def UnaryUnary(self, request, context):
        return await self.one(request, context)

    async def UnaryStream(self, request, context):
        if request.prompt.startswith("spell"):
            self.handled.append(request)
            for reply in spelt(request):
                yield reply
            return
        yield seen(request)
        yield await self.one(request, context)

    async def StreamUnary(self, requests, context):
        return [await self.one(request, context) async for request in requests][-1]

    async def StreamStream(self, requests, context):
        while (request := await context.read()) is not grpc.aio.EOF:
            await context.write(await self.one(request, context))


def start_call(stub, shape, asks, **options):
    return getattr(stub, shape)(iter(asks) if shape.startswith("Stream") else asks[-1], **options)


async def last_reply(call, shape):
    return [reply async for reply in call][-1] if shape.endswith("Stream") else await call
