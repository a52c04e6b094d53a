"""What the gRPC interceptor adds to a call with a 4 KB prompt: `python -m benchmarks.grpc_overhead`."""

import asyncio
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import grpc
import yaml
from google.protobuf.wrappers_pb2 import StringValue

from kvfence.auth.keys import digest_of
from kvfence.grpc import AsyncTenantInterceptor, Method, TenantInterceptor

CALLS, WARM_UP, PROMPT_BYTES, TARGET_MS = 3000, 200, 4096, 1.0
KEY = "kvf_benchmark"
METHODS = {"/kvfence.test.Echo/UnaryUnary": Method(model="model", text=["prompt"], salt="kv.cache_salt")}
WORDS = "the river runs past a stone garden, and each morning we walk to market with some paper and silver."

messages = grpc.protos("tests/grpc/echo.proto")


def add_service(server, behaviour):
    handler = grpc.unary_unary_rpc_method_handler(behaviour, messages.Ask.FromString, StringValue.SerializeToString)
    service = grpc.method_handlers_generic_handler("kvfence.test.Echo", {"UnaryUnary": handler})
    server.add_generic_rpc_handlers([service])
    return server.add_insecure_port("127.0.0.1:0")


def serve_threaded(guarded, pipe):
    interceptors = [TenantInterceptor.from_env(methods=METHODS)] if guarded else []
    server = grpc.server(ThreadPoolExecutor(4), interceptors=interceptors)
    port = add_service(server, lambda request, context: StringValue(value="Done."))
    server.start()
    pipe.send(port)
    pipe.recv()
    server.stop(1).wait()
    for interceptor in interceptors:
        interceptor.close()


def serve_aio(guarded, pipe):
    async def answer(request, context):
        return StringValue(value="Done.")

    async def serve():
        interceptors = [AsyncTenantInterceptor.from_env(methods=METHODS)] if guarded else []
        server = grpc.aio.server(interceptors=interceptors)
        port = add_service(server, answer)
        await server.start()
        pipe.send(port)
        await asyncio.to_thread(pipe.recv)
        await server.stop(1)
        for interceptor in interceptors:
            await interceptor.close()

    asyncio.run(serve())


@contextmanager
def running(serve, guarded):
    """Yields the method of a server in a process of its own."""
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    process = spawn.Process(target=serve, args=(guarded, theirs), daemon=True)
    process.start()
    theirs.close()
    with grpc.insecure_channel(f"127.0.0.1:{ours.recv()}") as channel:
        yield channel.unary_unary(*METHODS, messages.Ask.SerializeToString, StringValue.FromString)
    ours.send("stop")
    process.join()


def measure(serve):
    """Milliseconds per call, without and with the interceptor. Every prompt is new, and the two take turns."""
    chance, times = random.Random(0), ([], [])
    with ExitStack() as stack:
        methods = [stack.enter_context(running(serve, guarded)) for guarded in (False, True)]
        for _ in range(WARM_UP + CALLS):
            prompt = " ".join(chance.choices(WORDS.split(), k=PROMPT_BYTES // 2))[:PROMPT_BYTES]
            request = messages.Ask(model="m", prompt=prompt)
            for side in chance.sample((0, 1), 2):
                start = time.perf_counter()
                methods[side](request, metadata=[("authorization", f"Bearer {KEY}")], timeout=30)
                times[side].append((time.perf_counter() - start) * 1000)
    return [statistics.quantiles(side[WARM_UP:], n=100) for side in times]


def main():
    print("| Flavour | Without, p50 / p99 | With, p50 / p99 | Added, p50 / p99 | Target |\n|---|---|---|---|---|")
    for flavour, serve in (("Threaded", serve_threaded), ("`grpc.aio`", serve_aio)):
        with tempfile.TemporaryDirectory() as folder:
            policy, audit = Path(folder, "policy.yaml"), Path(folder, "audit")
            policy.write_text(yaml.safe_dump({"tenants": {"a": {"keys": [digest_of(KEY)]}}}))
            os.environ.update(KVFENCE_POLICY=str(policy), KVFENCE_AUDIT_LOG=str(audit))
            bare, guarded = measure(serve)
            statuses = [json.loads(line).get("grpc_status") for line in audit.read_text().splitlines()]
        assert statuses.count("OK") == WARM_UP + CALLS, "some calls were not audited"
        added = [ours - theirs for ours, theirs in zip(guarded, bare, strict=True)]
        cells = " | ".join(f"{row[49]:.2f} / {row[98]:.2f} ms" for row in (bare, guarded, added))
        print(f"| {flavour} | {cells} | {'Met' if added[98] < TARGET_MS else 'Missed'} |")


if __name__ == "__main__":
    main()
