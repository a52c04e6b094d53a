"""Every exception that kvfence raises on purpose. No message holds a prompt, an answer, a key or a salt."""

from collections.abc import Mapping


class KvfenceError(Exception):
    """The base class of kvfence's exceptions."""


class ConfigError(KvfenceError):
    """A setting or the policy is wrong. The message says where, and how to fix it."""


class RequestError(KvfenceError):
    """A request cannot be answered. The message is for the client, and names the cause and the remedy."""

    def __init__(
        self, status: int, code: str, message: str, param: str | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param
        self.headers = headers or {}


class BadRequestError(RequestError):
    def __init__(self, code: str, message: str, param: str | None = None) -> None:
        super().__init__(400, code, message, param)


class UpstreamError(RequestError):
    """The engine failed, timed out or refused the request."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
        *,
        is_outage: bool = False,
        never_sent: bool = False,
    ) -> None:
        super().__init__(status, code, message, param, headers)
        self.never_sent = never_sent
        self.is_outage = is_outage
        """True if the upstream is down, as opposed to up and refusing the request."""
        self.upstream_status: int | None = None
        self.was_refused = False
        """True if the host said that nothing listens on the port."""

    @property
    def is_transient(self) -> bool:
        """Whether the same call is likely to work a little later."""
        return self.is_outage or self.status in (429, 504)


class StoreUnavailableError(RequestError):
    def __init__(self) -> None:
        super().__init__(503, "store_unavailable", "The cache store cannot be reached. Try again shortly.")


class DatabaseUnavailableError(RequestError):
    def __init__(self, message: str = "The database cannot be reached. Try again shortly.") -> None:
        super().__init__(503, "database_unavailable", message, headers={"retry-after": "1"})


def tenant_not_found() -> RequestError:
    return RequestError(404, "tenant_not_found", "There is no such tenant. GET /tenants lists them.")


def key_not_found() -> RequestError:
    return RequestError(404, "key_not_found", "This tenant has no such key. Its /keys route lists them.")


def needs_database() -> RequestError:
    return RequestError(501, "no_database", "This needs a database. The operator can set KVFENCE_DATABASE_URL.")


def admin_api_off() -> RequestError:
    return RequestError(
        404, "not_found", "The admin API is off. Set KVFENCE_ADMIN_KEY, or add `operators` to the policy."
    )
