"""The pad step: the last that a stream's events pass, so that no padding is stored and no later edit changes a size."""

from collections.abc import Awaitable
from functools import partial

from kvfence.apis.padding import EventPadder, Filler
from kvfence.pipeline.answer import REPLY_WAIT_SECONDS
from kvfence.pipeline.context import Responder
from kvfence.pipeline.plan import PreparedRequest
from kvfence.resources.cpu import INLINE_BYTES
from kvfence.resources.memory import MemoryLease

_PADDING_COPIES = 3


def padding(responder: Responder, request: PreparedRequest, memory: MemoryLease, filler: Filler) -> Responder:
    is_padded = request.call.streamed and request.call.padded
    return PaddingResponder(responder, request, memory, filler) if is_padded else responder


class PaddingResponder:
    def __init__(self, responder: Responder, request: PreparedRequest, memory: MemoryLease, filler: Filler) -> None:
        self.keep_alive = responder.keep_alive
        self.send_json = responder.send_json
        self.send_json_part = responder.send_json_part
        self._responder = responder
        self._cpu = request.scope.cpu
        self._memory = memory
        self._padder = EventPadder(filler)

    def send_events(self, events: bytes, last: bool = False) -> Awaitable[None]:
        """This is no coroutine itself, since one more for each token would cost as much as the padding."""
        if len(events) > INLINE_BYTES:
            return self._send_large(events, last)
        return self._responder.send_events(self._padder.padded(events), last)

    async def _send_large(self, events: bytes, last: bool) -> None:
        """Pads a few events at a time, so that a long replay is not copied whole."""
        start, held = 0, self._memory.held_for("reply")
        while start < len(events):
            found = events.find(b"\n\n", start + INLINE_BYTES)
            end = len(events) if found < 0 else found + 2
            await self._memory.hold("reply", held + _PADDING_COPIES * (end - start), REPLY_WAIT_SECONDS)
            padded = await self._cpu.run(INLINE_BYTES, partial(self._padder.padded, events[start:end]))
            await self._responder.send_events(padded, last and end == len(events))
            start = end
        self._memory.shrink("reply", held)
