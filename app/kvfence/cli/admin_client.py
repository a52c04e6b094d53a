"""Calls the admin API with the gateway's own settings."""

import ssl
from pathlib import Path
from typing import Any

import httpx

from kvfence.cli.arguments import checked
from kvfence.errors import ConfigError
from kvfence.policy.values import BaseUrl
from kvfence.settings import Address, Settings, load_settings

_SECONDS = 90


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
        # Beside the gateway, its own certificate is pinned, whatever name is on it.
        trust.check_hostname, trust.verify_flags = False, ssl.VERIFY_X509_PARTIAL_CHAIN
    return trust


def _refusal(base: str, code: int, message: str) -> str:
    if code == 401:
        return "The admin API answered 401. Set KVFENCE_ADMIN_KEY to the same value as on the gateway."
    if code == 404 and "KVFENCE_ADMIN_KEY" not in message:
        return f"{base} is not kvfence's admin port. Give --url the address in the gateway's KVFENCE_ADMIN_LISTEN."
    return f"The admin API answered {code}: {message}"
