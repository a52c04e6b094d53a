import asyncio
import json
import secrets
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health, health_pb2_grpc

from kvfence.grpc import AsyncTenantInterceptor, Method, TenantInterceptor
from tests.grpc.services import SHAPES, Async, Threaded, last_reply, messages, start_call, stubs
from tests.support.gateway import base_policy, eventually, key_of, merged, write_policy

FIELDS = {"model": "model", "text": ["prompt", "turns.content"], "salt": "kv.cache_salt"}


@dataclass
class Served:
    address: str
    channel: grpc.aio.Channel
    servicer: object
    interceptor: object
    folder: Path

    def start(self, shape="UnaryUnary", *asks, tenant="a", channel=None, **options):
        options.setdefault("metadata", [("authorization", f"Bearer {key_of(tenant)}")])
        asks = [messages.Ask(**{"model": "m", **ask}) for ask in asks or [{"prompt": "Hello"}]]
        return start_call(stubs.EchoStub(channel or self.channel), shape, asks, **options)

    async def call(self, shape="UnaryUnary", *asks, **options):
        return await last_reply(self.start(shape, *asks, **options), shape)

    async def code(self, shape="UnaryUnary", *asks, **options):
        """By the blocking client: grpc.aio's says INTERNAL if a refusal overtakes a message that it is writing."""

        def call():
            with grpc.insecure_channel(self.address) as channel:
                reply = self.start(shape, *asks, channel=channel, **options)
                return list(reply) if shape.endswith("Stream") else reply

        try:
            await asyncio.to_thread(call)
        except grpc.RpcError as error:
            return error.code().name
        return "OK"

    async def audit(self, count):
        def records():
            lines = (self.folder / "audit").read_text().split("\n")[:-1]
            return [record for record in map(json.loads, lines) if record["event"] == "request"]

        await eventually(lambda: len(records()) >= count)
        return records()


@pytest.fixture
def serve(stack, tmp_path, monkeypatch):
    async def serve(flavour, policy=None, *, following=None, cached=False, redis_url="", tenants="ab", **options):
        (folder := tmp_path / secrets.token_hex(4)).mkdir()
        write_policy(folder / "policy.yaml", merged({"tenants": base_policy("", tenants)["tenants"]}, policy or {}))
        settings = {
            "POLICY": folder,
            "AUDIT_LOG": folder / "audit",
            "SECRET": secrets.token_hex(32),
            "REDIS_URL": redis_url,
        }
        for name, value in settings.items():
            monkeypatch.setenv(f"KVFENCE_{name}", str(value))
        methods = {
            f"/kvfence.test.Echo/{shape}": Method(**FIELDS, cached=cached and shape == "UnaryUnary") for shape in SHAPES
        }
        pool = stack.enter_context(ThreadPoolExecutor(4))
        if flavour == "threaded":
            interceptor = TenantInterceptor.from_env(methods=methods, **options)
            server = grpc.server(pool, interceptors=[interceptor])
            stack.callback(interceptor.close)
            stack.push_async_callback(lambda: asyncio.to_thread(server.stop(0).wait))
        else:
            interceptor = AsyncTenantInterceptor.from_env(methods=methods, **options)
            server = grpc.aio.server(pool, interceptors=[interceptor])
            stack.push_async_callback(interceptor.close)
            stack.push_async_callback(server.stop, 0)
        servicer = (Async if flavour == "aio" else Threaded)(following)
        stubs.add_EchoServicer_to_server(servicer, server)
        health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start() if flavour == "threaded" else await server.start()
        channel = await stack.enter_async_context(grpc.aio.insecure_channel(address))
        return Served(address, channel, servicer, interceptor, folder)

    return serve
