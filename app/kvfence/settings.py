"""The process's startup settings: `KVFENCE_*` variables, or the flags of `serve`."""

import json
import os
import re
import secrets
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, SecretStr, ValidationError, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from kvfence.errors import ConfigError

SECRET_SETTINGS = ("secret", "previous_secret", "redis_url", "database_url", "admin_key", "oidc_client_secret")
"""These have no flag, since other users can read a command line. Each may be given as `NAME_FILE`."""

MIN_SECRET_CHARS = 32
_MAX_SECRET_FILE_BYTES = 64 * 1024
_MAKE_A_SECRET = "make one with `openssl rand -hex 32`"
_SIZE = re.compile(r"(?P<number>[0-9][0-9_]{0,24}(?:\.[0-9]{1,2})?) ?(?:(?P<unit>[kmgt])(?P<binary>i)?)?b?")
_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[\w:.%]+)\]|(?P<host>[\w.-]*)):(?P<port>[0-9]{1,5})")
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9.:_\[\]-]+")
_ISSUER = r"(https://[^\s/?#@]+|http://(localhost|127\.0\.0\.1|\[::1\])(:[0-9]+)?)(/[^\s?#]*)?"

Networks = tuple[IPv4Network | IPv6Network, ...]


def parse_size(value: object) -> object:
    """Reads `256MiB`, `256Mi`, `1.5 GB` or plain bytes. Pydantic's own parser would take `1,000` for 1."""
    if not isinstance(value, str):
        return value
    size = _SIZE.fullmatch(value.strip().lower())
    if not size:
        raise ValueError("is not a size; write a number of bytes, or a number and a unit such as 32MiB")
    power = "kmgt".index(size["unit"]) + 1 if size["unit"] else 0
    return int(float(size["number"].replace("_", "")) * (1024 if size["binary"] else 1000) ** power)


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _parse_address(value: object) -> object:
    if not isinstance(value, str):
        return value
    address = _ADDRESS.fullmatch(value.strip())
    if not address or int(address["port"]) > 65535:
        raise ValueError("is not an address; write HOST:PORT, such as 127.0.0.1:8080, :8080 or [::1]:8080")
    return Address(address["ipv6"] or address["host"] or "0.0.0.0", int(address["port"]))


def _parse_origins(value: object) -> object:
    if not isinstance(value, str):
        return value
    # A browser leaves out the scheme's own port.
    origins = [
        re.sub(r"^(https://.*):443$|^(http://.*):80$", r"\1\2", one.lower().rstrip("/")) for one in _listed(value)
    ]
    if not all(map(_ORIGIN.fullmatch, origins)):
        raise ValueError("must list origins with commas between, such as https://app.example.com, or be *")
    return origins


def _parse_networks(value: object) -> object:
    try:
        return [ip_network(one, strict=False) for one in _listed(value)] if isinstance(value, str) else value
    except ValueError:
        raise ValueError("must list addresses or networks with commas between, such as 10.0.0.0/8,::1") from None


def _listed(text: str) -> list[str]:
    return text.replace(",", " ").split()


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="KVFENCE_", env_ignore_empty=True, frozen=True, hide_input_in_errors=True
    )

    policy: Path = Path("policies")
    secret: SecretStr = Field(default_factory=lambda: SecretStr(secrets.token_urlsafe(32)))
    previous_secret: SecretStr | None = None
    redis_url: str | None = Field(default=None, repr=False)
    database_url: str | None = Field(default=None, repr=False)
    state_dir: Path = Path(".kvfence")
    listen: Annotated[Address, NoDecode, BeforeValidator(_parse_address)] = Address("127.0.0.1", 8080)
    admin_listen: Annotated[Address | None, NoDecode, BeforeValidator(_parse_address)] = None
    admin_key: SecretStr | None = None
    oidc_issuer: str | None = None
    oidc_client_id: str | None = None
    oidc_client_secret: SecretStr | None = None
    oidc_groups_claim: str = "groups"
    tls_cert: Path | None = None
    tls_key: Path | None = None
    workers: Annotated[int, Field(ge=1, le=256)] = 1
    # Within the 30 s that a supervisor commonly allows. A process that it kills loses usage, and its audit chain's end.
    grace_seconds: Annotated[float, Field(ge=0, le=86_400)] = 25
    audit_log: Path | None = None
    max_body_bytes: Annotated[int, Field(ge=1, le=2**32), BeforeValidator(parse_size)] = 32 * 2**20
    max_memory: Annotated[int, Field(ge=2**24, le=2**44), BeforeValidator(parse_size)] | None = None
    cors_origins: Annotated[tuple[str, ...], NoDecode, BeforeValidator(_parse_origins)] = ()
    trusted_proxies: Annotated[Networks, NoDecode, BeforeValidator(_parse_networks)] = ()

    @property
    def store_memory(self) -> int:
        """The in-process store's part of the memory budget."""
        return self._memory_budget // 4

    @property
    def request_memory(self) -> int:
        """The part of the memory budget that is for requests and replies in flight."""
        return self._memory_budget - self.store_memory

    @property
    def _memory_budget(self) -> int:
        """By default it is 1 GiB, or more where the largest body that is allowed would not fit."""
        return self.max_memory or max(2**30, 32 * self.max_body_bytes)

    @field_validator("secret", "previous_secret")
    @classmethod
    def _long_enough(cls, secret: SecretStr | None) -> SecretStr | None:
        if secret is None:
            return None
        # Trimmed as a file's is, so that both ways of giving one secret derive the same keys.
        trimmed = secret.get_secret_value().strip()
        if len(trimmed) < MIN_SECRET_CHARS:
            raise ValueError(f"must have at least {MIN_SECRET_CHARS} characters; {_MAKE_A_SECRET}")
        return SecretStr(trimmed)

    @field_validator("admin_key")
    @classmethod
    def _fit_for_a_header(cls, key: SecretStr | None) -> SecretStr | None:
        if key and not re.fullmatch(r"[!-~]{16,}", key.get_secret_value().strip()):
            raise ValueError(f"must have at least 16 ASCII characters, and no space; {_MAKE_A_SECRET}")
        return key and SecretStr(key.get_secret_value().strip())

    @field_validator("oidc_issuer")
    @classmethod
    def _names_an_issuer(cls, url: str | None) -> str | None:
        """Whoever could alter the provider's keys on their way could sign on as anyone."""
        if url and not re.fullmatch(_ISSUER, url.strip()):
            raise ValueError("must be the provider's https:// URL, as in its tokens' `iss`; http:// is for loopback")
        return url and url.strip().removesuffix("/.well-known/openid-configuration")

    @field_validator("redis_url")
    @classmethod
    def _names_a_redis(cls, url: str | None) -> str | None:
        if url is None:
            return None
        url = url.strip()
        if not url.startswith(("redis://", "rediss://", "unix://", "redis+sentinel://", "redis+cluster://")):
            raise ValueError("must start with redis://, rediss://, unix://, redis+sentinel:// or redis+cluster://")
        try:
            _ = None if url.startswith("redis+") else urlsplit(url).port
        except ValueError:
            raise ValueError("has a bad host or port; percent-encode any / ? # [ or ] in its password") from None
        return url

    @field_validator("database_url")
    @classmethod
    def _names_a_database(cls, url: str | None) -> str | None:
        if url is None:
            return None
        url = re.sub(r"^postgres(ql)?(\+\w+)?://", "postgresql://", url.strip())
        if not re.match(r"postgresql://|sqlite:///(?!:memory:).", url):
            raise ValueError("must be sqlite:///PATH, or postgresql://USER:PASSWORD@HOST:5432/DATABASE")
        # libpq would take a piece of such a password for the host, and quote it in an error.
        if re.match(r"postgresql://[^?]*[@/][^?]*@", url):
            raise ValueError("has a bad host; percent-encode any @ or / in its password")
        return url

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.previous_secret and "secret" not in self.model_fields_set:
            raise ValueError("KVFENCE_PREVIOUS_SECRET needs KVFENCE_SECRET, the secret that takes its place")
        if self.redis_url and "secret" not in self.model_fields_set:
            raise ValueError(
                f"KVFENCE_SECRET is required with Redis, so that replicas and restarts share entries; {_MAKE_A_SECRET}"
            )
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError("KVFENCE_TLS_CERT and KVFENCE_TLS_KEY go together; set both, or neither")
        has_client = self.oidc_client_id or self.oidc_client_secret
        if (has_client or self.oidc_issuer) and not (self.oidc_issuer and self.oidc_client_id):
            raise ValueError("Single sign-on needs both KVFENCE_OIDC_ISSUER and KVFENCE_OIDC_CLIENT_ID")
        if self.workers > 1 and not self.redis_url:
            raise ValueError(
                "KVFENCE_WORKERS above 1 needs KVFENCE_REDIS_URL, so that workers share a cache and limits"
            )
        return self


def load_settings(**flags: Any) -> Settings:
    """Loads the settings. A flag overrides its variable, unless the flag is None."""
    given = {name: value for name, value in flags.items() if value is not None}
    from_files: dict[str, Any] = {
        name: value for name in SECRET_SETTINGS if (value := _read_secret_file(_variable(name)))
    }
    try:
        return Settings(**(from_files | given))
    except ValidationError as error:
        origins = {name: _variable(name) + "_FILE" for name in from_files}
        origins |= {name: f"--{name.replace('_', '-')} ({_variable(name)})" for name in given}
        raise ConfigError(_describe(error, origins)) from None


def _variable(name: str) -> str:
    return "KVFENCE_" + name.upper()


def _describe(error: ValidationError, origins: dict[str, str]) -> str:
    lines = []
    for fault in error.errors():
        subjects = [origins.get(str(name), _variable(str(name))) for name in fault["loc"][:1]]
        lines.append(" ".join([*subjects, re.sub(r"^(Value error,|Input) ", "", fault["msg"])]) + ".")
    return "\n".join(lines)


def _read_secret_file(variable: str) -> str | None:
    path = os.environ.get(variable + "_FILE")
    if not path:
        return None
    if os.environ.get(variable):
        raise ConfigError(f"{variable} and {variable}_FILE are both set; unset one of them.")
    # The path is left out of these messages, in case it is the secret itself.
    try:
        with Path(path).open("rb") as file:
            data = file.read(_MAX_SECRET_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{variable}_FILE cannot be read ({error.strerror}); set it to the file's path.") from None
    text = data.decode(json.detect_encoding(data), "replace").strip()
    if not text or "\ufffd" in text or len(data) > _MAX_SECRET_FILE_BYTES:
        raise ConfigError(f"{variable}_FILE names a file that is empty, not text, or over 64 KiB; put the value in it.")
    return text
