"""Finds out which server is the primary for which keys."""

import asyncio
from abc import ABC, abstractmethod
from typing import Any
from urllib.parse import unquote

from redis.asyncio import ConnectionPool, Redis
from redis.crc import REDIS_CLUSTER_HASH_SLOTS as SLOTS
from redis.exceptions import ClusterDownError, MasterDownError, RedisError

Address = tuple[str, int]
Routes = list[Address | None]
"""The primary of each hash slot."""


class Topology(ABC):
    right_to_list_replicas = ""

    def __init__(self, seeds: list[Address], options: dict[str, Any]) -> None:
        self._seeds = seeds
        self._options = options
        self._secrets = [value for name, value in options.items() if name.endswith("password")]
        self.timeout: float = options["socket_timeout"]
        self.replicas = int(options.pop("replicas")) if "replicas" in options else None
        """How many each primary should have, if the URL says."""

    @abstractmethod
    async def routes(self) -> Routes: ...

    async def registered_replicas(self, primary: Redis) -> int | None:
        """How many replicas could take this primary's place, connected or not. None if nobody keeps a list."""
        return None

    def connect(self, address: Address, **changes: Any) -> Redis:
        place = {} if "path" in self._options else {"host": address[0], "port": address[1]}
        return Redis.from_pool(ConnectionPool(**{**self._options, **place, **changes}))

    def check_options(self) -> None:
        pool = self.connect(self._seeds[0]).connection_pool
        pool.connection_class(**pool.connection_kwargs)

    def keys_for(self, key: str) -> tuple[str, ...]:
        """The keys to declare for a script that works under this one's hash tag."""
        return (key,)

    def describe(self, error: Exception) -> str:
        cause = f"{type(error).__name__}: {error}"
        for secret in self._secrets:
            cause = cause.replace(secret, "***")
        return cause

    async def close(self) -> None:  # noqa: B027
        """Only a topology that asks for its routes holds connections."""


class Standalone(Topology):
    async def routes(self) -> Routes:
        return [self._seeds[0]] * SLOTS


class _Discovered(Topology):
    """Asks its informants in turn, so that one with a stale view does not have the last word."""

    def __init__(self, seeds: list[Address], options: dict[str, Any]) -> None:
        super().__init__(seeds, options)
        self._login: dict[str, Any] = {}
        self._informants: dict[Address, Redis] = {}
        self._learned: set[Address] = set()

    @abstractmethod
    async def _ask(self, informant: Redis, host: str) -> Routes: ...

    async def routes(self) -> Routes:
        await self._update_informants()
        failure: Exception = ClusterDownError("There is nobody to ask.")
        for address in list(self._informants):
            informant = self._informants[address] = self._informants.pop(address)
            try:
                return await self._ask(informant, address[0])
            except (RedisError, OSError) as error:
                failure = error
        raise failure

    async def close(self) -> None:
        for informant in self._informants.values():
            await informant.aclose()

    async def _update_informants(self) -> None:
        for address in (*self._seeds, *self._learned):
            if address not in self._informants:
                self._informants[address] = self.connect(address, **self._login)
        for address in self._informants.keys() - {*self._seeds, *self._learned}:
            await self._informants.pop(address).aclose()


class Sentinel(_Discovered):
    right_to_list_replicas = "+sentinel|replicas on the sentinels"

    def __init__(self, seeds: list[Address], options: dict[str, Any], service: str) -> None:
        super().__init__(seeds, options)
        self._service = unquote(service)
        self._login = {"db": 0, **{name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}}

    async def registered_replicas(self, primary: Redis) -> int | None:
        """Any sentinel may lead a failover, so the one that knows of most replicas counts."""
        asked = [_command(informant, "SENTINEL", "REPLICAS", self._service) for informant in self._informants.values()]
        replies = await asyncio.gather(*asked, return_exceptions=True)
        counts = [len(reply) for reply in replies if isinstance(reply, list)]
        if not counts:
            raise replies[0]
        return max(counts)

    async def _ask(self, informant: Redis, _host: str) -> Routes:
        primary = await _command(informant, "SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._service)
        if not primary:
            raise MasterDownError("The sentinel does not know the service.")
        return [(primary[0].decode(), int(primary[1]))] * SLOTS


class Cluster(_Discovered):
    right_to_list_replicas = "+cluster|nodes"

    async def registered_replicas(self, primary: Redis) -> int | None:
        """It reads CLUSTER NODES, since CLUSTER SLOTS leaves out a replica that has failed."""
        nodes = [line.split() for line in (await _command(primary, "CLUSTER", "NODES")).splitlines()]
        own_ids = [node_id for node_id, _, flags, *_ in nodes if b"myself" in flags]
        return sum(primary_id in own_ids for _, _, _, primary_id, *_ in nodes)

    def keys_for(self, key: str) -> tuple[str, ...]:
        """With a key that never exists, Redis refuses the whole script while the slot is migrating.

        Otherwise it would fail halfway, at the first key that has moved, and an erase could lose the generation.
        """
        return key, f"{key}:absent"

    async def _ask(self, informant: Redis, host: str) -> Routes:
        shards = await _command(informant, "CLUSTER", "SLOTS")
        if not shards:
            raise ClusterDownError("The node knows of no slots.")
        routes: Routes = [None] * SLOTS
        self._learned = set()
        for first, last, *nodes in shards:
            addresses = [(node[0].decode() if node[0] else host, int(node[1])) for node in nodes]
            routes[first : last + 1] = [addresses[0]] * (last + 1 - first)
            self._learned.update(addresses)
        return routes


async def _command(client: Redis, *words: str) -> Any:
    return await client.execute_command(*words)  # type: ignore[no-untyped-call]
