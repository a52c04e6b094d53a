"""`kvfence status` and `kvfence erase`: clients of the admin API."""

import json
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

from typer import Argument, Exit, Option, echo

from kvfence.cli.arguments import checked
from kvfence.errors import ConfigError

_SECONDS = 90
Url = Annotated[
    str | None, Option(help="The admin port, such as http://127.0.0.1:8081.", show_default="from KVFENCE_ADMIN_LISTEN")
]
CaFile = Annotated[Path | None, Option(help="Verify the admin port's certificate against this bundle.")]


def status(
    url: Url = None, ca_file: CaFile = None, as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False
) -> None:
    """Show each tenant's figures and each upstream's state. Needs KVFENCE_ADMIN_KEY."""
    from kvfence.cli.tables import show_status

    figures = {**_call("GET", "/upstreams", url, ca_file), **_call("GET", "/tenants", url, ca_file)}
    if as_json:
        echo(json.dumps(figures, indent=2))
    else:
        show_status(figures)


def erase(
    tenant: Annotated[str, Argument(help="It need not be in the policy any more.")],
    url: Url = None,
    ca_file: CaFile = None,
) -> None:
    """Erase a tenant's cached answers and vectors, change its salt, and print the receipt. Needs KVFENCE_ADMIN_KEY."""
    receipt = _call("DELETE", f"/tenants/{quote(tenant, safe='')}/cache", url, ca_file)
    echo(json.dumps(receipt, indent=2))
    if not receipt["in_policy"] and not receipt["entries"]:
        echo("That tenant is not in the policy, and had nothing stored. Check the name.", err=True)
    if receipt["redis_replicas_confirmed"] < receipt["redis_replicas"]:
        echo("Not every Redis replica confirmed the erase in time. Run it again.", err=True)
        raise Exit(1)


def _call(method: str, path: str, url: str | None, ca_file: Path | None) -> dict[str, Any]:
    import ssl

    import httpx

    from kvfence.policy.values import BaseUrl
    from kvfence.settings import load_settings

    checked("--url", BaseUrl, url)
    settings = load_settings()
    if settings.admin_key is None:
        raise ConfigError("KVFENCE_ADMIN_KEY is not set. Set it, or KVFENCE_ADMIN_KEY_FILE, as on the gateway.")
    if not url and settings.admin_listen is None:
        raise ConfigError("The admin port is not known. Give --url, or set KVFENCE_ADMIN_LISTEN as on the gateway.")
    base = url or f"{'https' if settings.tls_cert else 'http'}://{settings.admin_listen}".replace(
        "0.0.0.0", "127.0.0.1"
    ).replace("[::]", "[::1]")
    try:
        trust = ssl.create_default_context(cafile=ca_file or (None if url else settings.tls_cert))
        if settings.tls_cert and not (url or ca_file):
            # Beside the gateway, its own certificate is pinned, whatever name is on it.
            trust.check_hostname, trust.verify_flags = False, ssl.VERIFY_X509_PARTIAL_CHAIN
        headers = {"authorization": f"Bearer {settings.admin_key.get_secret_value()}"}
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


def _refusal(base: str, code: int, message: str) -> str:
    if code == 401:
        return "The admin API answered 401. Set KVFENCE_ADMIN_KEY to the same value as on the gateway."
    if code == 404 and "KVFENCE_ADMIN_KEY" not in message:
        return f"{base} is not kvfence's admin port. Give --url the address in the gateway's KVFENCE_ADMIN_LISTEN."
    return f"The admin API answered {code}: {message}"
