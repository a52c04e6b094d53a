"""Turns a URL into a client, without I/O."""

import re
from typing import Any
from urllib.parse import urlsplit

from redis.asyncio import ConnectionPool, Redis
from redis.asyncio.connection import parse_url
from redis.exceptions import RedisError

from kvfence.errors import ConfigError

TIMEOUT_SECONDS = 1.0
"""To connect, and for each write and read. `socket_connect_timeout` and `socket_timeout` in the URL override it."""


def client_for(url: str) -> Redis:
    """The client never retries, since a script whose reply was lost may have run."""
    options: dict[str, Any] = {"socket_timeout": TIMEOUT_SECONDS, "socket_connect_timeout": TIMEOUT_SECONDS}
    url = url.strip()
    _check_shape(url)
    try:
        options |= {"protocol": 2, **parse_url(url), "decode_responses": False}
        pool = ConnectionPool(**options)
        pool.connection_class(**pool.connection_kwargs)
    except (TypeError, ValueError, RedisError):
        # The library's message can quote any part of the URL.
        raise _bad_url("has an unknown option after '?', or a wrong value for one") from None
    return Redis.from_pool(pool)


def _check_shape(url: str) -> None:
    try:
        parts = urlsplit(url)
        _ = parts.port
    except ValueError:
        raise _bad_url("has a malformed host or port") from None
    if not url.lower().startswith(("redis://", "rediss://", "unix://")):
        raise _bad_url("does not start with redis://, rediss:// or unix://")
    if parts.fragment:
        raise _bad_url("holds a '#'")
    if parts.scheme == "unix":
        if parts.hostname or not parts.path:
            raise _bad_url("does not give the socket's absolute path")
    elif not parts.hostname:
        raise _bad_url("names no host")
    elif not re.fullmatch(r"/?[0-9]*/?", parts.path):
        raise _bad_url("has a path that is not a database number")


def _bad_url(fault: str) -> ConfigError:
    return ConfigError(
        f"KVFENCE_REDIS_URL {fault}. Write it as redis://:PASSWORD@HOST:6379/0 or unix:///PATH, "
        "and percent-encode any punctuation in the password."
    )
