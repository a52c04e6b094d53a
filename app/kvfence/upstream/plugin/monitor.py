"""Keeps asking one replica's plugin for its status."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from kvfence.errors import UpstreamError
from kvfence.resources.timeout import wait_at_most
from kvfence.upstream.plugin.calls import plugin_status
from kvfence.upstream.plugin.status import (
    NOT_INSTALLED,
    PluginStatus,
)
from kvfence.upstream.polls import SharedPoll
from kvfence.upstream.routing import Upstream

POLL_SECONDS, POLL_ABSENT_SECONDS = 5, 30


class PluginMonitor:
    def __init__(
        self, poll: SharedPoll, upstream: Callable[[], Upstream], url: str, on_asked: Callable[[], None]
    ) -> None:
        self.status: PluginStatus | None = None
        """What the replica last said. It is None until it has answered, and again once it may have been replaced."""
        self.last_known = PluginStatus(NOT_INSTALLED)
        """The same, but kept through an outage."""
        self.was_asked = self.has_answered = False
        self._poll, self._upstream, self._url, self._on_asked = poll, upstream, url, on_asked
        self._woken = asyncio.Event()

    def forget(self) -> None:
        self.status = None
        self._poll.distrust()
        self._woken.set()

    async def run(self) -> None:
        while True:
            self._woken.clear()
            with suppress(UpstreamError):
                self.status = self.last_known = await plugin_status(self._poll, self._upstream(), self._url)
                self.has_answered = True
            self.was_asked = True
            self._on_asked()
            is_absent = self.status and not self.status.ranks
            await wait_at_most(POLL_ABSENT_SECONDS if is_absent else POLL_SECONDS, self._woken)
