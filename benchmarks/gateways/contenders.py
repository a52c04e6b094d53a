"""Starts each contender on its core, in front of an upstream."""

import json
import secrets
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import yaml

from benchmarks.gateways import peers
from benchmarks.gateways.canned import MODEL
from benchmarks.gateways.machine import START_SECONDS, server
from tests.support.gateway import CHAT, HIT, MISS, base_policy, key_of, merged
from tests.support.process import gateway_process
from tests.support.redis import free_port, redis_server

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
        settings["database_url"] = f"sqlite:///{folder}/ledger"
        with (
            gateway_process(policy, pinned, python, **settings) as gateway,
            proven(gateway.folder / "audit") if canary else nullcontext(),
        ):
            yield Contender(gateway.url, gateway.process.pid, tuple(map(key_of, names)), on_hit=HIT, on_miss=MISS)


def release(pinned, upstream, **options):
    return kvfence((*pinned, *peers.ISOLATED), upstream, python=peers.release_python(), **options)


@contextmanager
def proven(audit_log):
    """Waits until the canary has proven chat, and stops the run at the end if any verdict was not `isolated`.

    A request on another route waits for that route's verdict, in the round that only warms up.
    """
    deadline = time.monotonic() + START_SECONDS
    while CHAT not in _isolated_routes(audit_log):
        if time.monotonic() > deadline:
            raise SystemExit("The canary gave no verdict.")
        time.sleep(0.1)
    yield
    _isolated_routes(audit_log)


def _isolated_routes(audit_log):
    """Reads each check of the prefix cache, since only that verdict decides whether a prompt gets a marker."""
    with audit_log.open("rb") as lines:
        records = [json.loads(line) for line in lines if b'"canary"' in line and line.endswith(b"\n")]
    checks = [record for record in records if record["event"] == "canary" and record["channel"] == "prefix"]
    for check in checks:
        if check["verdict"] != "isolated":
            raise SystemExit(f"The canary's verdict on {check['route']} was {check['verdict']}: {check['reason']}")
    return {check["route"] for check in checks}


@contextmanager
def bare_relay(pinned, upstream):
    port = free_port()
    with server([*pinned, sys.executable, "-m", "benchmarks.gateways.relay", str(port), upstream], port) as process:
        yield Contender(f"http://127.0.0.1:{port}", process.pid)


@contextmanager
def portkey(pinned, upstream):
    script = peers.portkey_script()
    port = free_port()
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
    program = [*peers.ISOLATED, peers.python_program("litellm", peers.LITELLM)]
    port = free_port()
    key = f"sk-{secrets.token_hex(16)}"
    model = {"model": f"openai/{MODEL}", "api_base": f"{upstream}/v1", "api_key": "unused"}
    with redis_server() as redis, tempfile.NamedTemporaryFile("w", suffix=".yaml") as config:
        cache = {"type": "redis", "host": "127.0.0.1", "port": redis.port}
        settings = {
            "model_list": [{"model_name": MODEL, "litellm_params": model}],
            "litellm_settings": {"cache": True, "cache_params": cache, "telemetry": False},
            "general_settings": {"master_key": key},
        }
        yaml.safe_dump(settings, config)
        command = [*pinned, *program, "--config", config.name, "--host", "127.0.0.1", "--port", str(port)]
        quiet = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOG": "ERROR", "LITELLM_MODE": "PRODUCTION"}
        with server([*command, "--telemetry", "False"], port, **quiet) as process:
            url = f"http://127.0.0.1:{port}"
            yield Contender(url, process.pid, (key,), cache_header="x-litellm-cache-key", on_hit="*")


@contextmanager
def vllm_router(pinned, upstream):
    program = [*peers.ISOLATED, peers.python_program("vllm-router", peers.VLLM_ROUTER)]
    port = free_port()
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
    with server([*pinned, *program, *map(str, options)], port) as process:
        yield Contender(f"http://127.0.0.1:{port}", process.pid)
