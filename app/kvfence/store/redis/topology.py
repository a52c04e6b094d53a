"""Turns a Redis URL into a topology, which finds out which server is the primary for which keys.

redis-py's `Sentinel` and `RedisCluster` cannot do this. They run SENTINEL MASTERS and COMMAND, which the documented
ACL user may not, and they look for a new primary only after an error.
"""

import asyncio
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit

from redis.asyncio import ConnectionPool, Redis
from redis.asyncio.connection import SSLConnection, parse_url
from redis.crc import REDIS_CLUSTER_HASH_SLOTS as SLOTS
from redis.crc import key_slot
from redis.exceptions import ClusterDownError, MasterDownError, RedisError

from kvfence.errors import ConfigError
from kvfence.settings import parse_size

NodeAddress = tuple[str, int]
TIMEOUT_SECONDS = 1.0
"""The default for `socket_connect_timeout` and `socket_timeout` (each read and write). The URL can set both."""

FORMS = {
    "redis": "redis://:PASSWORD@HOST:6379/0",
    "rediss": "rediss://:PASSWORD@HOST:6379/0",
    "unix": "unix:///PATH",
    "redis+sentinel": "redis+sentinel://:PASSWORD@HOST:26379,HOST:26379/SERVICE/0",
    "redis+cluster": "redis+cluster://:PASSWORD@HOST:6379,HOST:6379",
}


@dataclass(slots=True)
class Routes:
    by_slot: list[NodeAddress | None]
    """The primary of each hash slot, or just one for them all. It is None where none is known."""
    primaries: list[NodeAddress] = field(init=False)

    def __post_init__(self) -> None:
        self.primaries = list(filter(None, dict.fromkeys(self.by_slot)))

    def primary_of(self, key: str) -> NodeAddress | None:
        return self.by_slot[key_slot(key.encode()) if len(self.by_slot) > 1 else 0]

    def moved(self, slot: int, primary: NodeAddress) -> "Routes":
        by_slot = self.by_slot * (SLOTS // len(self.by_slot))
        by_slot[slot] = primary
        return Routes(by_slot)


class Topology(ABC):
    replica_list_permission = ""

    def __init__(self, seeds: list[NodeAddress], options: dict[str, Any]) -> None:
        self._seeds = seeds
        self._options = options
        self._secrets = [value for name, value in options.items() if name.endswith("password")]
        self.timeout: float = options["socket_timeout"]
        self.replicas = int(options.pop("replicas")) if "replicas" in options else None
        """How many replicas each primary should have, if the URL says."""
        self._maxmemory = parse_size(options.pop("maxmemory", 0))

    @abstractmethod
    async def routes(self) -> Routes: ...

    async def registered_replicas(self, primary: Redis) -> int | None:
        """Returns how many replicas could take over from this primary, connected or not. None if no list is kept."""
        return None

    async def memory_of(self, primary: Redis) -> dict[str, Any]:
        """Reads INFO, since managed services often forbid CONFIG. The URL can give a `maxmemory` that it leaves out."""
        memory: dict[str, Any] = await primary.info("memory")
        return {"maxmemory": self._maxmemory, **memory} if self._maxmemory else memory

    def connect(self, address: NodeAddress, **changes: Any) -> Redis:
        place = {} if "path" in self._options else {"host": address[0], "port": address[1]}
        return Redis.from_pool(ConnectionPool(**{**self._options, **place, **changes}))

    def check_options(self) -> None:
        pool = self.connect(self._seeds[0]).connection_pool
        pool.connection_class(**pool.connection_kwargs)

    def declared_keys(self, key: str) -> tuple[str, ...]:
        """Returns the count and names of the keys to give a script that works under the hash tag of `key`."""
        return "1", key

    def describe(self, error: Exception) -> str:
        cause = f"{type(error).__name__}: {error}"
        for secret in self._secrets:
            cause = cause.replace(secret, "***")
        return cause

    async def close(self) -> None:  # noqa: B027
        """Closes the connections used to discover routes, if there are any."""


class Standalone(Topology):
    async def routes(self) -> Routes:
        return Routes([self._seeds[0]])


class _Discovered(Topology):
    """Gets routes from sentinels or Cluster nodes, asking each in turn so that one stale view does not persist."""

    def __init__(self, seeds: list[NodeAddress], options: dict[str, Any]) -> None:
        super().__init__(seeds, options)
        self._login: dict[str, Any] = {}
        self._discovery_clients: dict[NodeAddress, Redis] = {}
        self._learned: set[NodeAddress] = set()

    @abstractmethod
    async def _ask(self, informant: Redis, host: str) -> Routes: ...

    async def routes(self) -> Routes:
        await self._update_informants()
        failure: Exception = ClusterDownError("There is nobody to ask.")
        for address in list(self._discovery_clients):
            informant = self._discovery_clients[address] = self._discovery_clients.pop(address)
            try:
                return await self._ask(informant, address[0])
            except (RedisError, OSError) as error:
                failure = error
        raise failure

    async def close(self) -> None:
        for informant in self._discovery_clients.values():
            await informant.aclose()

    async def _update_informants(self) -> None:
        for address in (*self._seeds, *self._learned):
            if address not in self._discovery_clients:
                self._discovery_clients[address] = self.connect(address, **self._login)
        for address in self._discovery_clients.keys() - {*self._seeds, *self._learned}:
            await self._discovery_clients.pop(address).aclose()


class Sentinel(_Discovered):
    replica_list_permission = "+sentinel|replicas on the sentinels"

    def __init__(self, seeds: list[NodeAddress], options: dict[str, Any], service: str) -> None:
        super().__init__(seeds, options)
        self._service = unquote(service)
        self._login = {"db": 0, **{name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}}

    async def registered_replicas(self, primary: Redis) -> int | None:
        """Returns the highest count among the sentinels, since any of them may lead a failover."""
        asked = [
            _command(informant, "SENTINEL", "REPLICAS", self._service) for informant in self._discovery_clients.values()
        ]
        replies = await asyncio.gather(*asked, return_exceptions=True)
        counts = [len(reply) for reply in replies if isinstance(reply, list)]
        if not counts:
            raise replies[0]
        return max(counts)

    async def _ask(self, informant: Redis, _host: str) -> Routes:
        primary = await _command(informant, "SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._service)
        if not primary:
            raise MasterDownError("The sentinel does not know the service.")
        return Routes([(primary[0].decode(), int(primary[1]))])


class Cluster(_Discovered):
    replica_list_permission = "+cluster|nodes"

    async def registered_replicas(self, primary: Redis) -> int | None:
        """Reads CLUSTER NODES, since CLUSTER SLOTS leaves out a replica that has failed."""
        nodes = [line.split() for line in (await _command(primary, "CLUSTER", "NODES")).splitlines()]
        own_ids = [node_id for node_id, _, flags, *_ in nodes if b"myself" in flags]
        return sum(primary_id in own_ids for _, _, _, primary_id, *_ in nodes)

    def declared_keys(self, key: str) -> tuple[str, ...]:
        """Adds a key that never exists, which makes Redis refuse the whole script while the slot is migrating.

        Otherwise a script would fail halfway, at the first key that has moved, and an erase could lose the generation.
        """
        return "2", key, f"{key}:absent"

    async def _ask(self, informant: Redis, host: str) -> Routes:
        shards = await _command(informant, "CLUSTER", "SLOTS")
        if not shards:
            raise ClusterDownError("The node knows of no slots.")
        by_slot: list[NodeAddress | None] = [None] * SLOTS
        self._learned = set()
        for first, last, *nodes in shards:
            addresses = [(node[0].decode() if node[0] else host, int(node[1])) for node in nodes]
            by_slot[first : last + 1] = [addresses[0]] * (last + 1 - first)
            self._learned.update(addresses)
        return Routes(by_slot)


async def _command(client: Redis, *words: str) -> Any:
    return await client.execute_command(*words)  # type: ignore[no-untyped-call]


class _UrlError(Exception):
    """A mistake in the URL. Unlike the libraries' errors, it never quotes the URL, which may hold a password."""


def topology_of(url: str) -> Topology:
    """The topology's connections never retry, since a script whose reply was lost may have run."""
    url = url.strip()
    scheme = url.partition("://")[0].lower()
    try:
        topology = _topology(scheme, url)
        topology.check_options()
    except _UrlError as error:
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
        raise _UrlError("does not start with " + ", ".join(f"{name}://" for name in FORMS))
    if "#" in url:
        raise _UrlError("holds a '#'")
    authority, rest = re.findall(r"(?s)://([^/?]*)(.*)", url)[0] if "://" in url else ("", "")
    login, _, hosts = authority.rpartition("@")
    path, _, query = rest.partition("?")
    if scheme == "unix":
        if hosts or not path:
            raise _UrlError("does not give the socket's absolute path")
        return Standalone([("", 0)], _options(url))
    if scheme == "redis+sentinel":
        seeds = [_address(host, 26379) for host in hosts.split(",")]
        service, _, database = path[1:].partition("/")
        if not service:
            raise _UrlError("names no service")
        return Sentinel(seeds, _options(f"redis://{login}@{_database('/' + database)}?{query}"), service)
    if scheme == "redis+cluster":
        seeds = [_address(host, 6379) for host in hosts.split(",")]
        options = _options(f"redis://{login}@{_database(path)}?{query}")
        if options.get("db"):
            raise _UrlError("names a database, but a Cluster has only database 0")
        return Cluster(seeds, options)
    return Standalone([_address(hosts, 6379)], _options(f"{scheme}://{login}@{_database(path)}?{query}"))


def _address(text: str, default_port: int) -> NodeAddress:
    try:
        parts = urlsplit(f"//{text}")
        port = parts.port or default_port
    except ValueError:
        raise _UrlError("has a malformed host or port") from None
    if not parts.hostname:
        raise _UrlError("names no host")
    return parts.hostname, port


def _database(path: str) -> str:
    if not re.fullmatch(r"/?[0-9]*/?", path):
        raise _UrlError("has a path that is not a database number")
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
