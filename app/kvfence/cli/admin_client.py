"""Calls the admin API with the gateway's own settings."""

import json
import ssl
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from kvfence.cli.arguments import checked
from kvfence.cli.imports import hidden
from kvfence.errors import ConfigError
from kvfence.policy.values import BaseUrl, TenantName
from kvfence.settings import Settings, load_settings
from kvfence.upstream.commands import own_url

# With click at hand, httpx loads its own command line, which takes longer than the rest of it.
with hidden("click"):
    import httpx

_SECONDS = 90
_CREDENTIALS = "the same value as on the gateway, or to an operator's key or unexpired token"


class AdminRefusalError(ConfigError):
    def __init__(self, status: int, error: Mapping[str, str]) -> None:
        super().__init__(f"The admin API answered {status}: {error['message']}")
        self.code = error["code"]


def tenant_path(tenant: str) -> str:
    """An HTTP client would resolve a name such as `..`, so dots are escaped too."""
    return "/tenants/" + quote(checked("TENANT", TenantName, tenant), safe="").replace(".", "%2E")


class AdminClient:
    def __init__(self, url: str | None, ca_file: Path | None) -> None:
        checked("--url", BaseUrl, url)
        settings = load_settings()
        if settings.admin_key is None:
            raise ConfigError(f"KVFENCE_ADMIN_KEY is not set. Set it, or KVFENCE_ADMIN_KEY_FILE, to {_CREDENTIALS}.")
        self._base = (url or _own_url(settings)).rstrip("/")
        self._headers = {"authorization": f"Bearer {settings.admin_key.get_secret_value()}"}
        try:
            trust = _trust(ca_file, None if url else settings.tls_cert)
        except OSError as error:
            raise ConfigError(f"The certificate to trust cannot be loaded ({error}). Check --ca-file.") from None
        self._http = httpx.Client(verify=trust, timeout=_SECONDS, trust_env=False)

    def call(
        self,
        method: str,
        path: str,
        query: Mapping[str, str | None] | None = None,
        body: object = None,
        headers: Mapping[str, str] | None = None,
    ) -> dict[str, Any]:
        try:
            return dict(json.loads(b"".join(self.download(method, path, query, body, headers))))
        except (ValueError, TypeError):
            raise self._not_the_admin_port() from None

    def pages(self, path: str, items: str, **query: str) -> Iterator[dict[str, Any]]:
        after: str | None = ""
        while after is not None:
            page = self.call("GET", path, {**query, "after": after})
            yield from page[items]
            after = page["next"]

    def download(
        self,
        method: str,
        path: str,
        query: Mapping[str, str | None] | None = None,
        body: object = None,
        headers: Mapping[str, str] | None = None,
    ) -> list[bytes]:
        """Returns the whole reply, in pieces, since joining a large one would double its memory."""
        given = {name: value for name, value in (query or {}).items() if value is not None}
        try:
            headers = {**self._headers, **(headers or {})}
            with self._http.stream(method, self._base + path, params=given, json=body, headers=headers) as reply:
                if not reply.is_success:
                    raise self._refusal(reply.status_code, json.loads(reply.read())["error"])
                return list(reply.iter_bytes())
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            fix = "Check that the gateway is running."
            raise ConfigError(f"Cannot reach the admin API at {self._base} ({error}). {fix}") from None
        except (ValueError, LookupError, TypeError):
            raise self._not_the_admin_port() from None

    def _refusal(self, status: int, error: Mapping[str, str]) -> ConfigError:
        if status == 401:
            return ConfigError(f"The admin API answered 401. Set KVFENCE_ADMIN_KEY to {_CREDENTIALS}.")
        if error["code"] == "not_found" and "KVFENCE_ADMIN_KEY" not in error["message"]:
            return self._not_the_admin_port()
        return AdminRefusalError(status, error)

    def _not_the_admin_port(self) -> ConfigError:
        fix = "Give --url the address in the gateway's KVFENCE_ADMIN_LISTEN."
        return ConfigError(f"{self._base} is not kvfence's admin port. {fix}")


def _own_url(settings: Settings) -> str:
    if settings.admin_listen is None:
        raise ConfigError("The admin port is not known. Give --url, or set KVFENCE_ADMIN_LISTEN as on the gateway.")
    return own_url(settings, settings.admin_listen)


def _trust(ca_file: Path | None, own_certificate: Path | None) -> ssl.SSLContext:
    trust = ssl.create_default_context(cafile=ca_file or own_certificate)
    if own_certificate and not ca_file:
        # Without --url, the gateway's own certificate is pinned, so the host name on it does not matter.
        trust.check_hostname, trust.verify_flags = False, ssl.VERIFY_X509_PARTIAL_CHAIN
    return trust
