"""Finds the dedicated upstreams that are not alone at their engine."""

import asyncio
import socket
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from kvfence.upstream.routing import Upstream

SHARED_FIX = "Each tenant needs an engine of its own for dedicated_to to protect it. Give it one, or drop dedicated_to."
_LOOKUP_SECONDS = 5


class AddressBook:
    def __init__(self) -> None:
        self._resolved: dict[str, set[str]] = {}
        """A name keeps its last addresses while DNS is failing."""

    async def look_up(self, upstreams: Sequence[Upstream]) -> None:
        hosts = {urlsplit(url).hostname or "" for upstream in upstreams for url in _urls_of(upstream)}
        self._resolved = {host: self._resolved.get(host, set()) for host in hosts}
        await asyncio.gather(*map(self._resolve, hosts))

    def sharing(self, upstreams: Sequence[Upstream]) -> set[str]:
        """Returns the names of the dedicated upstreams whose address another tenant's requests can reach too."""
        addresses = {upstream.name: self._addresses_of(upstream) for upstream in upstreams}
        owners = defaultdict(set)
        for upstream in upstreams:
            for address in addresses[upstream.name]:
                owners[address].add(upstream.policy.dedicated_to)
        dedicated = (upstream.name for upstream in upstreams if upstream.policy.dedicated_to)
        return {name for name in dedicated if any(len(owners[address]) > 1 for address in addresses[name])}

    def _addresses_of(self, upstream: Upstream) -> set[tuple[str, int]]:
        return {
            (host, url.port or (443 if url.scheme == "https" else 80))
            for url in map(urlsplit, _urls_of(upstream))
            for host in (url.hostname or "", *self._resolved.get(url.hostname or "", ()))
        }

    async def _resolve(self, host: str) -> None:
        with suppress(OSError, UnicodeError):
            async with asyncio.timeout(_LOOKUP_SECONDS):
                found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
            self._resolved[host] = {_canonical(str(address[0])) for *_, address in found}


def _urls_of(upstream: Upstream) -> tuple[str, ...]:
    return *upstream.policy.url, *upstream.policy.pods


def _canonical(text: str) -> str:
    """A server that listens on every interface answers at each of this host's own addresses."""
    address = ip_address(text)
    address = getattr(address, "ipv4_mapped", None) or address
    return "localhost" if address.is_loopback or address.is_unspecified else str(address)
