"""Starts each contender on its core, in front of an upstream."""

import secrets
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from benchmarks.gateways.canned import MODEL
from benchmarks.gateways.machine import server
from tests.support.gateway import HIT, MISS, base_policy, key_of, merged
from tests.support.process import gateway_process
from tests.support.redis import free_port, redis_server

PEERS = Path(sys.prefix, "peers")
# With later releases of its server library, Portkey answers every stream with a 500.
PORTKEY = ("@portkey-ai/gateway@1.15.2", "@hono/node-server@1.13.8", "@hono/node-ws@1.2.0")
LITELLM = "litellm[proxy]==1.108.22"
VLLM_ROUTER = "vllm-router==0.1.17"
RELEASE = "8cc0a64"
_LIMITS = {"requests_per_minute": 10**8, "tokens_per_minute": 10**11, "max_concurrency": 10_000}


@dataclass(frozen=True)
class Contender:
    url: str
    pid: int = 0
    keys: tuple = ("unused",)
    """Requests take these in turn."""
    headers: dict = field(default_factory=dict)
    route_headers: dict = field(default_factory=dict)
    cache_header: str = "cache-status"
    on_hit: str = ""
    """That header's value: empty for none, and `*` for any."""
    on_miss: str = ""


@contextmanager
def kvfence(pinned, upstream, tenants=10, max_entries=10_000, canary=True, python=sys.executable):
    names = [f"tenant-{number}" for number in range(tenants)]
    policy = merged(
        base_policy(upstream, names),
        {
            "upstreams": {"main": {"engine": "vllm", "max_concurrency": 2000, "canary": {} if canary else False}},
            "cache_policy": {"default": {"max_entries": max_entries}},
            "limit_policy": {"default": _LIMITS},
        },
    )
    with redis_server() as redis, tempfile.TemporaryDirectory() as folder:
        settings = {"secret": secrets.token_hex(32), "admin_listen": "127.0.0.1:0", "redis_url": redis.url}
        if python == sys.executable:  # The release has no database.
            settings["database_url"] = f"sqlite:///{folder}/ledger"
        with gateway_process(policy, pinned, python, **settings) as gateway:
            yield Contender(gateway.url, gateway.process.pid, tuple(map(key_of, names)), on_hit=HIT, on_miss=MISS)


def release(pinned, upstream):
    """The first release, from this checkout's history."""
    checkout = Path(__file__).parents[2]
    programs = _installed("kvfence", f"kvfence @ git+{checkout.as_uri()}@{RELEASE}")
    return kvfence(pinned, upstream, canary=False, python=programs / "python")


@contextmanager
def bare_relay(pinned, upstream):
    port = free_port()
    with server([*pinned, sys.executable, "-m", "benchmarks.gateways.relay", str(port), upstream], port) as process:
        yield Contender(f"http://127.0.0.1:{port}", process.pid)


@contextmanager
def portkey(pinned, upstream):
    folder, port = PEERS / "portkey", free_port()
    script = folder / "node_modules/@portkey-ai/gateway/build/start-server.js"
    if not script.exists():
        subprocess.run(["npm", "install", "--prefix", folder, "--ignore-scripts", "--no-audit", *PORTKEY], check=True)
    headers = {"x-portkey-provider": "openai", "x-portkey-custom-host": f"{upstream}/v1"}
    with server([*pinned, "node", script, f"--port={port}", "--headless"], port, NODE_ENV="production") as process:
        yield Contender(
            f"http://127.0.0.1:{port}",
            process.pid,
            headers=headers,
            route_headers={"/v1/messages": {"x-portkey-provider": "anthropic"}},
            cache_header="x-portkey-cache-status",
            on_miss="DISABLED",
        )


@contextmanager
def litellm(pinned, upstream):
    program, port, key = _installed("litellm", LITELLM) / "litellm", free_port(), f"sk-{secrets.token_hex(16)}"
    model = {"model": f"openai/{MODEL}", "api_base": f"{upstream}/v1", "api_key": "unused"}
    with redis_server() as redis, tempfile.NamedTemporaryFile("w", suffix=".yaml") as config:
        cache = {"type": "redis", "host": "127.0.0.1", "port": redis.port}
        settings = {
            "model_list": [{"model_name": MODEL, "litellm_params": model}],
            "litellm_settings": {"cache": True, "cache_params": cache, "telemetry": False},
            "general_settings": {"master_key": key},
        }
        yaml.safe_dump(settings, config)
        command = [*pinned, program, "--config", config.name, "--host", "127.0.0.1", "--port", str(port)]
        quiet = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOG": "ERROR", "LITELLM_MODE": "PRODUCTION"}
        with server([*command, "--telemetry", "False"], port, **quiet) as process:
            url = f"http://127.0.0.1:{port}"
            yield Contender(url, process.pid, (key,), cache_header="x-litellm-cache-key", on_hit="*")


@contextmanager
def vllm_router(pinned, upstream):
    program, port = _installed("vllm-router", VLLM_ROUTER) / "vllm-router", free_port()
    addresses = [
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--prometheus-host",
        "127.0.0.1",
        "--prometheus-port",
        free_port(),
    ]
    options = [*addresses, "--worker-urls", upstream, "--policy", "round_robin", "--log-level", "error"]
    with server([*pinned, program, *map(str, options)], port) as process:
        yield Contender(f"http://127.0.0.1:{port}", process.pid)


def _installed(program, requirement):
    """Returns the folder of programs of a virtual environment that holds the requirement."""
    folder, uv = PEERS / program, [sys.executable, "-m", "uv"]
    if not (folder / "bin" / program).exists():
        subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, folder], check=True)
        install = [*uv, "pip", "install", "--compile-bytecode", "--python", folder / "bin/python", requirement]
        subprocess.run(install, check=True)
    return folder / "bin"
