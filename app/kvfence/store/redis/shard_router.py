"""Runs each script on the primary that holds its key, and follows failovers and resharding."""

import asyncio
from contextlib import suppress
from typing import Any

from redis.asyncio import Redis
from redis.exceptions import MovedError

from kvfence.errors import StoreUnavailableError
from kvfence.store.redis.calls import ScriptCall
from kvfence.store.redis.shard_client import ROUND_TRIP_SECONDS, ShardClient
from kvfence.store.redis.topology import NodeAddress, Routes, Topology
from kvfence.telemetry.logs import Log
from kvfence.telemetry.tasks import start_supervised

REFRESH_SECONDS = 1.0
BULK_BYTES = 256 * 2**10
"""A call whose values are larger than this uses a separate connection from ordinary calls."""


class ShardRouter:
    """Each primary has a shard client of its own, so a dead or slow shard holds up no other.

    Large values use a second shard client, so they delay no ordinary call. Its failures do not count as an outage.
    """

    def __init__(self, topology: Topology, log: Log) -> None:
        self.topology = topology
        self.routes = Routes([None])
        """It is replaced whenever it changes."""
        self.errors = 0
        """Calls that failed, or that a breaker refused."""
        self.cause = ""
        """Why a primary is out of reach or refusing calls. It is empty while none is."""
        self.is_closed = False
        self._log = log
        self._clients: dict[NodeAddress, ShardClient] = {}
        self._bulk_clients: dict[NodeAddress, ShardClient] = {}
        self._fault = ""
        self._refresher: asyncio.Task[None] | None = None
        self._first_refresh_done = asyncio.Event()

    async def run(self, call: ScriptCall) -> Any:
        """Raises `StoreUnavailableError`, in which case the script may or may not have run."""
        try:
            if not self.routes.primaries:
                await self.primaries()
                if call.bypass_breaker and not self.routes.primaries:
                    await self._refresh_routes()
            reply = await self._send(call)
            # ASK is never followed: the target of a migration has only some of the tenant's keys.
            if isinstance(reply, MovedError) and reply.host:
                self.routes = self.routes.moved(reply.slot_id, (reply.host, reply.port))
                reply = await self._send(call)
            if isinstance(reply, Exception):
                raise StoreUnavailableError
        except StoreUnavailableError:
            self.errors += 1
            raise
        return reply

    async def primaries(self) -> list[NodeAddress]:
        """Only the first calls wait for the routes, and for one timeout at most."""
        if self.is_closed:
            raise StoreUnavailableError
        if self._refresher is None:
            self._refresher = start_supervised("Routes", self._keep_refreshing, self._log)
        if not self._first_refresh_done.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(self.topology.timeout):
                    await self._first_refresh_done.wait()
            self._first_refresh_done.set()
        return self.routes.primaries

    def client_at(self, address: NodeAddress | None) -> Redis:
        """Returns a client for commands that are not scripts. Raises `StoreUnavailableError`."""
        return self._shard_at(address).client

    async def close(self) -> None:
        self.is_closed = True
        if self._refresher is not None:
            self._refresher.cancel()
            await asyncio.wait([self._refresher])
        await asyncio.gather(*(shard.close() for shard in (*self._clients.values(), *self._bulk_clients.values())))
        await self.topology.close()

    def _send(self, call: ScriptCall) -> asyncio.Future[Any]:
        address = self.routes.primary_of(call.key)
        shard = self._shard_at(address)
        if call.size <= BULK_BYTES:
            return shard.send(call)
        if shard.is_open or address is None:
            raise StoreUnavailableError
        if address not in self._bulk_clients:
            self._bulk_clients[address] = ShardClient(
                self.topology, address, ROUND_TRIP_SECONDS, lambda: None, self._log
            )
        return self._bulk_clients[address].send(call)

    def _shard_at(self, address: NodeAddress | None) -> ShardClient:
        if address is None or self.is_closed:
            raise StoreUnavailableError
        if (shard := self._clients.get(address)) is None:
            shard = self._clients[address] = ShardClient(
                self.topology, address, self.topology.timeout, self._report, self._log
            )
        return shard

    async def _keep_refreshing(self) -> None:
        """Refreshes even without errors, since after a manual failover the old primary takes writes for a while."""
        while not self.is_closed:
            await self._refresh_routes()
            self._first_refresh_done.set()
            for clients in (self._clients, self._bulk_clients):
                for address in clients.keys() - self.routes.primaries:
                    await clients.pop(address).close()
            self._report()
            await asyncio.sleep(REFRESH_SECONDS)

    async def _refresh_routes(self) -> None:
        try:
            routes = await self.topology.routes()
        except Exception as error:  # The routes already known stay in use.
            self._fault = "" if self.routes.primaries else self.topology.describe(error)
        else:
            self._fault = ""
            if routes != self.routes:
                self.routes = routes

    def _report(self) -> None:
        fault = self._fault or next((shard.fault for shard in self._clients.values() if shard.fault), "")
        if fault and not self.cause:
            self.cause = fault
            self._log.warning("store_unavailable", cause=fault)
        elif self.cause and not fault:
            self.cause = ""
            self._log.info("store_recovered")
