"""Runs each script on the primary that holds its key, and follows failovers and resharding."""

import asyncio
from contextlib import suppress
from typing import Any

from redis.asyncio import Redis
from redis.crc import key_slot
from redis.exceptions import MovedError, RedisError

from kvfence.errors import StoreUnavailableError
from kvfence.store.redis.calls import BULK_BYTES, Call
from kvfence.store.redis.lane import ROUND_TRIP_SECONDS, Lane
from kvfence.store.redis.replication import Replication
from kvfence.store.redis.topology import Address, Routes, Topology
from kvfence.telemetry.logs import Log
from kvfence.telemetry.tasks import start_supervised

REFRESH_SECONDS = 1.0


class Link:
    """Each primary has a lane of its own, so a dead or slow shard holds up no other.

    Large values take a second lane, where they hold up no ordinary call, and whose failure is not an outage.
    """

    def __init__(self, topology: Topology, log: Log) -> None:
        self.errors = 0
        """Calls that failed, or that a breaker refused."""
        self.is_down = False
        """Whether any primary is out of reach or refusing calls."""
        self.cause = ""
        self._topology = topology
        self._replication = Replication(topology)
        self._log = log
        self._routes: Routes = []
        self._lanes: dict[Address, Lane] = {}
        self._bulk_lanes: dict[Address, Lane] = {}
        self._fault: Exception | None = None
        self._watcher: asyncio.Task[None] | None = None
        self._looked = asyncio.Event()
        self._closed = False

    @property
    def is_closed(self) -> bool:
        return self._closed

    @property
    def routes(self) -> Routes:
        """The list is replaced, never changed. It is empty until the routes are known."""
        return self._routes

    async def primaries(self) -> list[Address]:
        await self._start()
        return list(filter(None, dict.fromkeys(self._routes)))

    def connect(self, address: Address) -> Redis:
        """Returns a client apart from the lanes, which the caller must close."""
        return self._topology.connect(address)

    async def run(self, call: Call) -> Any:
        """Raises `StoreUnavailableError`, in which case the script may or may not have run."""
        try:
            return await self._route(call)
        except StoreUnavailableError:
            self.errors += 1
            raise

    async def wait_for_replicas(self, key: str) -> tuple[int, int]:
        """Takes a generation's key. Returns the replicas that have every write so far, and those that should."""
        try:
            await self._start()
            lane = self._lane_of(key)
            return await self._replication.confirm(self._address_of(key), lane.client, key)
        except (StoreUnavailableError, RedisError, OSError):
            self.errors += 1
            raise StoreUnavailableError from None

    async def note_replicas(self) -> None:
        """A primary forgets a replica that has gone, so the replicas are counted while they are there."""
        counts = [self._replication.count_connected(address, lane.client) for address, lane in self._lanes.items()]
        await asyncio.gather(*counts, return_exceptions=True)

    async def close(self) -> None:
        self._closed = True
        if self._watcher is not None:
            self._watcher.cancel()
            await asyncio.wait([self._watcher])
        await asyncio.gather(*(lane.close() for lane in (*self._lanes.values(), *self._bulk_lanes.values())))
        await self._topology.close()

    async def _route(self, call: Call) -> Any:
        if not self._routes:
            await self._start()
        if call.insist and not self._routes:
            await self._look_up()
        for _ in range(2):
            lane = self._bulk_lane_of(call.key) if call.size > BULK_BYTES else self._lane_of(call.key)
            reply = await lane.run(call)
            if not isinstance(reply, Exception):
                return reply
            # ASK is never followed: the target of a migration has only some of the tenant's keys.
            if not isinstance(reply, MovedError) or not reply.host:
                break
            self._routes = self._routes.copy()
            self._routes[reply.slot_id] = (reply.host, reply.port)
        raise StoreUnavailableError

    def _address_of(self, key: str) -> Address:
        address = self._routes[key_slot(key.encode())] if self._routes else None
        if address is None or self._closed:
            raise StoreUnavailableError
        return address

    def _lane_of(self, key: str) -> Lane:
        address = self._address_of(key)
        if address not in self._lanes:
            self._lanes[address] = Lane(self._topology.connect(address), self._topology.keys_for, self._report)
        return self._lanes[address]

    def _bulk_lane_of(self, key: str) -> Lane:
        if self._lane_of(key).is_open:
            raise StoreUnavailableError
        address = self._address_of(key)
        if address not in self._bulk_lanes:
            client = self._topology.connect(address, socket_timeout=ROUND_TRIP_SECONDS)
            self._bulk_lanes[address] = Lane(client, self._topology.keys_for, lambda: None)
        return self._bulk_lanes[address]

    async def _start(self) -> None:
        """Only the first calls wait for the routes, and for one timeout at most."""
        if self._closed:
            raise StoreUnavailableError
        if self._watcher is None:
            self._watcher = start_supervised("Routes", self._watch, self._log)
        if not self._looked.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(self._topology.timeout):
                    await self._looked.wait()
            self._looked.set()

    async def _watch(self) -> None:
        """Asks even when all seems well: a primary that was failed over by hand goes on taking writes for a while."""
        while not self._closed:
            await self._look_up()
            self._looked.set()
            for lanes in (self._lanes, self._bulk_lanes):
                for address in lanes.keys() - set(self._routes):
                    await lanes.pop(address).close()
            self._report()
            await asyncio.sleep(REFRESH_SECONDS)

    async def _look_up(self) -> None:
        try:
            self._routes, self._fault = await self._topology.routes(), None
        except Exception as error:  # The routes already known stay in use.
            self._fault = None if self._routes else error

    def _report(self) -> None:
        fault = self._fault or next((lane.fault for lane in self._lanes.values() if lane.fault), None)
        if fault and not self.is_down:
            self.cause = self._topology.describe(fault)
            self._log.warning("store_unavailable", cause=self.cause)
        elif self.is_down and not fault:
            self.cause = ""
            self._log.info("store_recovered")
        self.is_down = fault is not None
