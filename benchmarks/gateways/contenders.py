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
_LIMITS = {"requests_per_minute": 10**8, "tokens_per_minute": 10**11, "max_concurrency": 10_000}


@dataclass(frozen=True)
class Contender:
    url: str
    pid: int = 0
    keys: tuple = ("unused",)
    """Requests take these in turn."""
    headers: dict = field(default_factory=dict)
    cache_header: str = "cache-status"
    on_hit: str = ""
    """That header's value: empty for none, and `*` for any."""
    on_miss: str = ""


@contextmanager
def kvfence(pinned, upstream, tenants=10, max_entries=10_000):
    names = [f"tenant-{number}" for number in range(tenants)]
    policy = merged(
        base_policy(upstream, names),
        {
            "upstreams": {"main": {"engine": "vllm", "max_concurrency": 2000}},
            "cache_policy": {"default": {"max_entries": max_entries}},
            "limit_policy": {"default": _LIMITS},
        },
    )
    settings = {"secret": secrets.token_hex(32), "admin_listen": "127.0.0.1:0"}
    with redis_server() as redis, gateway_process(policy, pinned, redis_url=redis.url, **settings) as gateway:
        yield Contender(gateway.url, gateway.process.pid, tuple(map(key_of, names)), on_hit=HIT, on_miss=MISS)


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
        url = f"http://127.0.0.1:{port}"
        yield Contender(url, process.pid, headers=headers, cache_header="x-portkey-cache-status", on_miss="DISABLED")


@contextmanager
def litellm(pinned, upstream):
    program, port, key = _installed_litellm(), free_port(), f"sk-{secrets.token_hex(16)}"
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


def _installed_litellm():
    folder, uv = PEERS / "litellm", [sys.executable, "-m", "uv"]
    if not (folder / "bin/litellm").exists():
        subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, folder], check=True)
        subprocess.run(
            [*uv, "pip", "install", "--compile-bytecode", "--python", folder / "bin/python", LITELLM], check=True
        )
    return folder / "bin/litellm"
