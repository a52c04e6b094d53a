"""The kinds of value in a policy. Every scalar arrives as text, and no message here quotes it: it may be a secret."""

import re
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from fnmatch import fnmatchcase
from typing import Annotated, TypeVar
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ByteSize, Field, TypeAdapter, ValidationError

from kvfence.apis.engines import AUTO, ENGINES
from kvfence.apis.omissions import NEVER_FORWARDED
from kvfence.settings import parse_size

T = TypeVar("T")

ADMIN = "admin"
"""The audit log's name for whoever holds KVFENCE_ADMIN_KEY."""
_MAX_NAME_CHARS = 128
_LOOKS_LIKE_A_KEY = re.compile(r"kvf_[\w-]{20}|\bsk-[\w-]{20}")
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_HOST = re.compile(r"[a-z0-9*_.-]+|[0-9a-f.]*:[0-9a-f.]*:[0-9a-f:.]*")


def _as_list(value: object) -> object:
    if isinstance(value, str):
        return [value]
    return [] if value is None else value


def _lower_case(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _whole(value: object) -> object:
    # Pydantic would take `10.000` for ten.
    if isinstance(value, str) and not re.fullmatch(r"[+-]?[0-9][0-9_]*(\.00?)?", value.strip()):
        raise ValueError("must be a whole number in plain digits, with no unit or separator, such as 3600")
    return value


def _name(name: str) -> str:
    if _LOOKS_LIKE_A_KEY.search(name):
        raise ValueError("looks like an API key; use a name here")
    printable = re.sub("[\\u200c\\u200d]", "", name).isprintable()  # Persian and emoji need the joiners.
    if not 0 < len(name) <= _MAX_NAME_CHARS or not printable or name != name.strip():
        raise ValueError(f"must be a name of 1 to {_MAX_NAME_CHARS} printable characters, with no space at either end")
    return name


def _tenant_name(name: str) -> str:
    if name == "default":
        raise ValueError("is reserved for the defaults of each *_policy section; give the tenant another name")
    return _name(name)


def _operator_name(name: str) -> str:
    if name in (ADMIN, "policy"):
        raise ValueError("is the audit log's name for KVFENCE_ADMIN_KEY or the files; give the operator another")
    return _name(name)


def _digest(text: str) -> str:
    digest = text.strip().lower()
    if not _DIGEST.fullmatch(digest):
        raise ValueError(
            "must be the key's digest, `sha256:` and 64 hex digits, never the key itself; "
            "give the SHA-256 of yours, or remove this one and make another"
        )
    return digest


def _expiry(value: object) -> datetime:
    """Parses an expiry. A bare date lasts to the end of that day, and a time without a zone is in UTC."""
    text = str(value).strip()
    with suppress(ValueError, OverflowError):
        return datetime.combine(date.fromisoformat(text) + timedelta(days=1), time(), UTC)
    with suppress(ValueError):
        moment = datetime.fromisoformat(text)
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    raise ValueError("must be a day such as 2027-06-30, or a time such as 2027-06-30T12:00:00Z")


def expiry_text(moment: datetime) -> str:
    """Writes an expiry as it is read: one at midnight, UTC, is the day that ends then."""
    if moment.time() == time() and not moment.utcoffset() and moment.date() > date.min:
        return (moment.date() - timedelta(days=1)).isoformat()
    return moment.isoformat().replace("+00:00", "Z")


def _day(value: object) -> date:
    with suppress(ValueError):
        return date.fromisoformat(str(value).strip())
    raise ValueError("must be a day such as 2027-06-30")


def base_url(text: str) -> str:
    advice = "must be a URL such as http://127.0.0.1:8000, with no query or fragment"
    if "@" in text:
        raise ValueError("may not hold credentials; put the upstream's key in a variable, and name it in api_key_env")
    try:
        url = urlsplit(text.strip())
        reachable = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        raise ValueError(advice) from None
    if not reachable or re.search(r"[\s,?#$]", text.strip()):
        raise ValueError(advice)
    path = url.path.rstrip("/")
    if path.endswith(("/completions", "/embeddings", "/v1/models")):
        raise ValueError("names a route; cut it off after /v1")
    return f"{url.scheme}://{url.netloc}{path.removesuffix('/v1')}"


def _proxy_url(text: str) -> str:
    if "@" in text:
        raise ValueError("may not hold credentials; put USER:PASSWORD in a variable, and name it in proxy_auth_env")
    if not re.fullmatch(r"https?://[^\s/,?#$]+/?", text.strip()):
        raise ValueError("must be an HTTP proxy's URL, such as http://egress:3128")
    return base_url(text)


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) or _LOOKS_LIKE_A_KEY.search(name):
        raise ValueError("must be the name of an environment variable, such as VLLM_API_KEY: no `$`, and not the key")
    return name


def _host_pattern(text: str) -> str:
    host = text.strip().lower().removeprefix("[").removesuffix("]")
    if not _HOST.fullmatch(host):
        raise ValueError(
            "must be one ASCII host name, such as images.example.com or *.example.com; drop any scheme, port or path"
        )
    return host


def _extra_field(name: str) -> str:
    if name in NEVER_FORWARDED:
        raise ValueError(f"cannot admit {name}, which would undo the isolation of tenants; remove it")
    return name


def _single(text: str) -> str:
    if "," in text:
        raise ValueError("holds a comma; write several as a list, such as [first, second]")
    return text.strip()


def _model_name(text: str) -> str:
    if not 0 < len(text.strip()) <= 256 or "*" in text:
        raise ValueError("must be one model's name, of 1 to 256 characters and with no wildcard")
    return text.strip()


def _rule_id(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", name):
        raise ValueError("must be 1 to 64 ASCII letters, digits, dots, dashes and underscores")
    return name


def _web_url(text: str) -> str:
    if not re.fullmatch(r"https?://[^\s/?#]+\S*", text.strip()):
        raise ValueError("must be a URL that starts with https:// or http://")
    return text.strip()


def _engine_name(name: str) -> str:
    if name not in (AUTO, *ENGINES):
        raise ValueError("must be one of: " + ", ".join([AUTO, *ENGINES]))
    return name


def _switch(value: object) -> object:
    if isinstance(value, dict | BaseModel):
        return value
    try:
        return {} if TypeAdapter(bool).validate_python(value) else None
    except ValidationError:
        raise ValueError("must be true, false, or settings indented beneath it") from None


Switch = BeforeValidator(_switch)
"""Validates a section that `true` turns on with its defaults, and `false` turns into None."""
AnyCase = BeforeValidator(_lower_case)
Whole = Annotated[int, BeforeValidator(_whole)]
Seconds = Annotated[float, Field(gt=0, le=86_400, allow_inf_nan=False)]
Size = Annotated[ByteSize, Field(le=2**50), BeforeValidator(parse_size), Field(ge=0)]
Name = Annotated[str, AfterValidator(_name)]
TenantName = Annotated[str, AfterValidator(_tenant_name)]
OperatorName = Annotated[str, AfterValidator(_operator_name)]
Digest = Annotated[str, AfterValidator(_digest)]
Expiry = Annotated[datetime, BeforeValidator(_expiry)]
Day = Annotated[date, BeforeValidator(_day)]
BaseUrl = Annotated[str, AfterValidator(base_url)]
ProxyUrl = Annotated[str, AfterValidator(_proxy_url)]
VariableName = Annotated[str, AfterValidator(_variable_name)]
HostPattern = Annotated[str, AfterValidator(_host_pattern)]
ModelName = Annotated[str, AfterValidator(_model_name)]
ModelPattern = Annotated[str, AfterValidator(_single)]
ExtraField = Annotated[str, AfterValidator(_single), AfterValidator(_extra_field)]
EngineName = Annotated[str, AfterValidator(_engine_name), AnyCase]
RuleId = Annotated[str, AfterValidator(_rule_id)]
WebUrl = Annotated[str, AfterValidator(_web_url)]

Many = Annotated[tuple[T, ...], BeforeValidator(_as_list)]
"""A list, which may be left empty or written as its only item."""


def matches_any(name: str, patterns: Collection[str]) -> bool:
    return "*" in patterns or name in patterns or any(fnmatchcase(name, pattern) for pattern in patterns)
