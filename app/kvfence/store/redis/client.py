"""Turns a URL into a topology, without I/O."""

import re
from typing import Any
from urllib.parse import urlsplit

from redis.asyncio.connection import SSLConnection, parse_url
from redis.exceptions import RedisError

from kvfence.errors import ConfigError
from kvfence.store.redis.topology import Address, Cluster, Sentinel, Standalone, Topology

TIMEOUT_SECONDS = 1.0
"""To connect, and for each write and read. `socket_connect_timeout` and `socket_timeout` in the URL override it."""

FORMS = {
    "redis": "redis://:PASSWORD@HOST:6379/0",
    "rediss": "rediss://:PASSWORD@HOST:6379/0",
    "unix": "unix:///PATH",
    "redis+sentinel": "redis+sentinel://:PASSWORD@HOST:26379,HOST:26379/SERVICE/0",
    "redis+cluster": "redis+cluster://:PASSWORD@HOST:6379,HOST:6379",
}


class _FaultError(Exception):
    """Quotes nothing of the URL, as the libraries' messages can."""


def client_for(url: str) -> Topology:
    """Its connections never retry, since a script whose reply was lost may have run."""
    url = url.strip()
    scheme = url.partition("://")[0].lower()
    try:
        topology = _topology(scheme, url)
        topology.check_options()
    except _FaultError as error:
        fault = str(error)
    except (TypeError, ValueError, RedisError):
        fault = "has an unknown option after '?', or a wrong value for one"
    else:
        return topology
    raise ConfigError(
        f"KVFENCE_REDIS_URL {fault}. Write it as {FORMS.get(scheme, FORMS['redis'])}, "
        "and percent-encode any punctuation in the password."
    )


def _topology(scheme: str, url: str) -> Topology:
    if scheme not in FORMS:
        raise _FaultError("does not start with " + ", ".join(f"{name}://" for name in FORMS))
    if "#" in url:
        raise _FaultError("holds a '#'")
    authority, rest = re.findall(r"(?s)://([^/?]*)(.*)", url)[0] if "://" in url else ("", "")
    login, _, hosts = authority.rpartition("@")
    path, _, query = rest.partition("?")
    if scheme == "unix":
        if hosts or not path:
            raise _FaultError("does not give the socket's absolute path")
        return Standalone([("", 0)], _options(url))
    if scheme == "redis+sentinel":
        seeds = [_address(host, 26379) for host in hosts.split(",")]
        service, _, database = path[1:].partition("/")
        if not service:
            raise _FaultError("names no service")
        return Sentinel(seeds, _options(f"redis://{login}@{_database('/' + database)}?{query}"), service)
    if scheme == "redis+cluster":
        seeds = [_address(host, 6379) for host in hosts.split(",")]
        options = _options(f"redis://{login}@{_database(path)}?{query}")
        if options.get("db"):
            raise _FaultError("names a database, but a Cluster has only database 0")
        return Cluster(seeds, options)
    return Standalone([_address(hosts, 6379)], _options(f"{scheme}://{login}@{_database(path)}?{query}"))


def _address(text: str, default_port: int) -> Address:
    try:
        parts = urlsplit(f"//{text}")
        port = parts.port or default_port
    except ValueError:
        raise _FaultError("has a malformed host or port") from None
    if not parts.hostname:
        raise _FaultError("names no host")
    return parts.hostname, port


def _database(path: str) -> str:
    if not re.fullmatch(r"/?[0-9]*/?", path):
        raise _FaultError("has a path that is not a database number")
    return path


def _options(url: str) -> dict[str, Any]:
    options: dict[str, Any] = {"socket_timeout": TIMEOUT_SECONDS, "socket_connect_timeout": TIMEOUT_SECONDS}
    options |= {"protocol": 2, **parse_url(url), "decode_responses": False}
    if not options.get("replicas", "0").isdecimal():
        raise ValueError
    tls = options.pop("ssl", "false").lower()
    if tls not in ("true", "false") or (tls == "true" and "path" in options):
        raise ValueError
    if tls == "true":
        options["connection_class"] = SSLConnection
    return options
