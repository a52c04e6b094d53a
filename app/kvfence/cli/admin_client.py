"""Calls the admin API with the gateway's own settings, and prints its figures as tables."""

import ssl
from pathlib import Path
from typing import Any

import httpx
from rich import box, filesize
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvfence.cli.arguments import checked
from kvfence.errors import ConfigError
from kvfence.policy.values import BaseUrl
from kvfence.settings import Address, Settings, load_settings

_SECONDS = 90
_COUNTS = {
    "Requests": "requests",
    "Tokens used": "tokens_used",
    "Tokens saved": "tokens_saved",
    "Findings": "findings",
    "Refusals": "refusals",
}
_STYLES = {"isolated": "green", "leaking": "bold red", "down": "red"}


def call(method: str, path: str, url: str | None, ca_file: Path | None) -> dict[str, Any]:
    checked("--url", BaseUrl, url)
    settings = load_settings()
    if settings.admin_key is None:
        raise ConfigError("KVFENCE_ADMIN_KEY is not set. Set it, or KVFENCE_ADMIN_KEY_FILE, as on the gateway.")
    base, headers = url or _own_url(settings), {"authorization": f"Bearer {settings.admin_key.get_secret_value()}"}
    try:
        trust = _trust(ca_file, None if url else settings.tls_cert)
        reply = httpx.request(
            method, base.rstrip("/") + path, headers=headers, verify=trust, timeout=_SECONDS, trust_env=False
        )
        body: dict[str, Any] = reply.json()
        if not reply.is_success:
            raise ConfigError(_refusal(base, reply.status_code, body["error"]["message"]))
    except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
        raise ConfigError(
            f"Cannot reach the admin API at {base} ({error}). Check that the gateway is running."
        ) from None
    except (ValueError, LookupError, TypeError):
        raise ConfigError(f"{base} is not kvfence's admin port. Check --url.") from None
    return body


def _own_url(settings: Settings) -> str:
    if settings.admin_listen is None:
        raise ConfigError("The admin port is not known. Give --url, or set KVFENCE_ADMIN_LISTEN as on the gateway.")
    host, port = settings.admin_listen
    address = Address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)
    return f"{'https' if settings.tls_cert else 'http'}://{address}"


def _trust(ca_file: Path | None, own_certificate: Path | None) -> ssl.SSLContext:
    trust = ssl.create_default_context(cafile=ca_file or own_certificate)
    if own_certificate and not ca_file:
        # Without --url, the gateway's own certificate is pinned, so the host name on it does not matter.
        trust.check_hostname, trust.verify_flags = False, ssl.VERIFY_X509_PARTIAL_CHAIN
    return trust


def _refusal(base: str, code: int, message: str) -> str:
    if code == 401:
        return "The admin API answered 401. Set KVFENCE_ADMIN_KEY to the same value as on the gateway."
    if code == 404 and "KVFENCE_ADMIN_KEY" not in message:
        return f"{base} is not kvfence's admin port. Give --url the address in the gateway's KVFENCE_ADMIN_LISTEN."
    return f"The admin API answered {code}: {message}"


def wide_console() -> Console:
    """Returns a console that is 200 columns wide, not 80, when output goes to a pipe or a file."""
    console = Console()
    return console if console.is_terminal else Console(width=200)


def show_stale_policy(policy: dict[str, Any]) -> None:
    if policy["stale"]:
        headline = f"The policy is stale: its files have been rejected since {policy['since']}."
        lines = [policy["reason"], *(f"In force all the same: {change}." for change in policy["withdrawn"])]
        wide_console().print(Text(headline, "bold red"), *map(Text, lines), sep="\n")


def show_status(figures: dict[str, Any]) -> None:
    tenants = Table("Tenant", "Entries", "Size", "Hit rate", *_COUNTS, box=box.SIMPLE_HEAD)
    for one in figures["tenants"]:
        tenants.add_row(
            Text(one["tenant"] + " (disabled)" * one["disabled"]),
            f"{one['entries']:,} / {one['max_entries']:,}",
            f"{filesize.decimal(one['bytes'])} / {filesize.decimal(one['max_bytes'])}",
            "-" if one["hit_rate"] is None else f"{one['hit_rate']:.0%}",
            *[f"{one[name]:,}" for name in _COUNTS.values()],
        )
    upstreams = Table("Upstream", "Engine", "Running", "Queued", "Replica", "State", "Why", box=box.SIMPLE_HEAD)
    for one in figures["upstreams"]:
        load = (
            Text(one["upstream"]),
            one["engine"],
            f"{one['running']} / {one['max_concurrency']}",
            str(one["queued"]),
        )
        for replica in one["replicas"] or [{"url": "no address", "state": "down", "canary": []}]:
            why = next((check["reason"] for check in replica["canary"] if check["verdict"] == replica["state"]), "")
            upstreams.add_row(
                *load, Text(replica["url"]), Text(replica["state"], _STYLES.get(replica["state"], "yellow")), Text(why)
            )
    wide_console().print(tenants, upstreams, _plugins(figures["upstreams"]))


def _plugins(upstreams: list[dict[str, Any]]) -> Table:
    table = Table("Replica", "vLLM plugin", "Tenant", "Resident tokens", box=box.SIMPLE_HEAD)
    for replica in (replica for upstream in upstreams for replica in upstream["replicas"]):
        plugin = replica["plugin"] or {"active": False, "reason": "", "resident_tokens": {}}
        off = f"off: {plugin['reason']}" if replica["plugin"] else "no answer"
        state = f"active, with {plugin['pool_tokens']:,} tokens" if plugin["active"] else off
        table.add_row(Text(replica["url"]), Text(state))
        for tenant, tokens in plugin["resident_tokens"].items():
            table.add_row("", "", Text(tenant), f"{tokens:,}")
    return table
