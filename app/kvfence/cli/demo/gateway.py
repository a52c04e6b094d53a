"""A gateway with two throwaway tenants."""

import asyncio
import secrets
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import httpx
import yaml
from pydantic import SecretStr, ValidationError
from pydantic_settings import PydanticBaseSettingsSource
from starlette.responses import PlainTextResponse

from kvfence.app import gateway_app
from kvfence.auth.keys import digest_of, new_api_key
from kvfence.cli.demo.engine import MODEL, SimulatedEngine
from kvfence.cli.demo.tour import DemoAdmin, compare, tour
from kvfence.cli.probe.endpoint import Target
from kvfence.errors import ConfigError
from kvfence.policy.models import UpstreamPolicy
from kvfence.server.listener import bind, listening
from kvfence.settings import Address, Settings

_LOOPBACK = "127.0.0.1"
_SECONDS_PER_TOKEN = 0.00008
_MODEL_LIST_SECONDS = 10
_PLANS = {
    "free": {"limit_policy": {"requests_per_minute": 60, "tokens_per_month": 100_000}},
    "pro": {"limit_policy": {"tokens_per_month": 50_000_000}, "cache_policy": {"ttl_seconds": 86_400}},
}


class _DemoSettings(Settings):
    """Settings that ignore `KVFENCE_*` variables, so that a demo never touches a deployment's Redis or audit log."""

    @classmethod
    def settings_customise_sources(cls, *_: Any, **sources: Any) -> tuple[PydanticBaseSettingsSource, ...]:
        return (sources["init_settings"],)


@asynccontextmanager
async def demo_gateway(upstream: str | None, engine: str, port: int, *, probe: bool = False) -> AsyncIterator[str]:
    """Serves until the block ends, and yields the text that tells the user what to try."""
    _require_free(port)
    key_a, key_b = new_api_key(), new_api_key()
    async with AsyncExitStack() as stack:
        if upstream is None:
            simulated = SimulatedEngine(seconds_per_token=_SECONDS_PER_TOKEN)
            engine_url = await stack.enter_async_context(listening(simulated, Address(_LOOPBACK, 0)))
        else:
            engine_url = upstream
        engine_url = _check_flags(engine_url, engine)
        model = MODEL if upstream is None else await _first_model(engine_url)

        policy = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvfence-demo-")), "policy.yaml")
        _write_policy(policy, engine_url, engine, {"tenant_a": key_a, "tenant_b": key_b})
        settings = _demo_settings(policy, port, admin_key := secrets.token_hex(16))
        if probe:
            await _open_with_probe(settings, Target(engine_url, model=model), key_a, key_b)
        app = await stack.enter_async_context(gateway_app(settings))
        url = await stack.enter_async_context(listening(app.public, settings.listen))
        admin_url = await stack.enter_async_context(listening(app.admin, Address(_LOOPBACK, 0)))
        admin = DemoAdmin(admin_url, admin_key, app.console.sign_in.link(), str(settings.audit_log))
        yield tour(url=url, upstream=upstream, model=model, key_a=key_a, key_b=key_b, admin=admin)


def _demo_settings(policy: Path, port: int, admin_key: str) -> Settings:
    return _DemoSettings(
        policy=policy,
        listen=Address(_LOOPBACK, port),
        admin_key=SecretStr(admin_key),
        database_url=f"sqlite:///{policy.with_name('kvfence.db')}",
        audit_log=policy.with_name("audit.jsonl"),
    )


async def _open_with_probe(settings: Settings, bare: Target, key_a: str, key_b: str) -> None:
    """Probes a separate gateway, so that the demo's gateway starts with an empty cache and audit log."""
    quiet = _DemoSettings(policy=settings.policy, audit_log=settings.policy.with_name("probe.jsonl"))
    async with (
        # This placeholder keeps the demo's port bound during the probe.
        listening(PlainTextResponse("The demo is still probing.\n", 503), settings.listen),
        gateway_app(quiet) as app,
        listening(app.public, Address(_LOOPBACK, 0), grace_seconds=1) as url,
    ):
        await compare(bare, Target(url, key_a, key_b, bare.model))


def _require_free(port: int) -> None:
    try:
        bind(Address(_LOOPBACK, port)).close()
    except ConfigError as error:
        raise ConfigError(f"{error} With --port 0, the demo picks a free one.") from None


def _check_flags(url: str, engine: str) -> str:
    """Returns the base URL. Errors name the flag; the policy loader's would name a file the user never wrote."""
    try:
        return UpstreamPolicy.model_validate({"url": url, "engine": engine}).url[0]
    except ValidationError as error:
        fault = error.errors()[0]
        flag = "--engine" if fault["loc"][0] == "engine" else "--upstream"
        raise ConfigError(f"{flag} {fault['msg'].removeprefix('Value error, ').removeprefix('Input ')}.") from None


async def _first_model(base_url: str) -> str:
    url = base_url + "/v1/models"
    try:
        async with asyncio.timeout(_MODEL_LIST_SECONDS), httpx.AsyncClient(timeout=None, trust_env=False) as client:
            reply = await client.get(url)
    except (httpx.HTTPError, httpx.InvalidURL, TimeoutError) as error:
        cause = str(error) or "no reply in time"
        raise ConfigError(f"Cannot reach {url} ({cause}). Start the engine, or leave out --upstream.") from None
    if reply.status_code in (401, 403):
        raise ConfigError(f"{url} wants a key. Use `kvfence init` and `kvfence serve`, with api_key_env in the policy.")
    try:
        return str(reply.json()["data"][0]["id"])
    except (ValueError, LookupError, TypeError):
        raise ConfigError(
            f"{url} lists no model (HTTP {reply.status_code}). Give --upstream an OpenAI-compatible server's URL."
        ) from None


def _write_policy(path: Path, url: str, engine: str, keys: dict[str, str]) -> None:
    tenants = {name: {"keys": [digest_of(key)]} for name, key in keys.items()}
    policy = {"upstreams": {"main": {"url": url, "engine": engine}}, "plans": _PLANS, "tenants": tenants}
    path.write_text(yaml.safe_dump(policy), encoding="utf-8")
