"""Passes an upstream's stream on event by event, and assembles its answer if that is to be stored."""

import asyncio
import time
from functools import partial

from kvfence.apis.content import Json
from kvfence.apis.sse import EventDecoder
from kvfence.cache.lookup import CacheReason
from kvfence.errors import UpstreamError
from kvfence.pipeline.answer import REPLY_WAIT_SECONDS, Answer, Exchange, ReplyReader
from kvfence.pipeline.marker_removal import MarkerRemover
from kvfence.pipeline.restored_reply import EventRestorer
from kvfence.resources.cpu import INLINE_BYTES
from kvfence.upstream.client import ShapeChecked, UpstreamReply
from kvfence.upstream.refusals import fault_in_reply

_PARSED_COPIES = 12
"""Parsed events take up to this many times the memory of their text, as logprobs do."""
_PARSES_PER_SCAN = 8
_ASSEMBLY_COPIES = 4
_ASSEMBLY_STEP_BYTES = 4 * 2**10


class StreamedReply(ReplyReader):
    def __init__(
        self, exchange: Exchange, reply: UpstreamReply, sent_body: Json, marker_remover: MarkerRemover | None
    ) -> None:
        super().__init__(exchange, reply, sent_body, marker_remover)
        self._decoder = EventDecoder()
        self._assembler = self.request.call.api.assembler(self.request.call.body, self.request.call.scrubber())
        self._unmarker = EventRestorer(self.request.call.api, self.marker_remover) if self.marker_remover else None
        self._assembly_room = _ASSEMBLY_STEP_BYTES
        if not self.will_store:
            self._assembler.stop_assembling()

    async def read(self) -> Answer:
        try:
            # In a task of its own, an event resumes three coroutines, and not each of the two dozen above this one.
            ending = await asyncio.create_task(self._relay())
        finally:
            self._report_usage()
        return (await self._vetted())._replace(ending=ending)

    async def _relay(self) -> bytes:
        """Passes each event on as it arrives, except the last, which it returns."""
        assembler = self._assembler
        while True:
            chunk = await self.reply.next_chunk()
            self.upstream_call.first_event_at = self.upstream_call.first_event_at or time.perf_counter()
            size = len(chunk) + self._decoder.pending_bytes
            ready = self._take(chunk) if size <= INLINE_BYTES else await self._take_large(chunk, size)
            if assembler.size > self._assembly_room:
                self._reserve_for_assembly()
            if assembler.ended:
                await self.reply.drain()
                return ready
            if ready:
                await self.responder.send_events(ready)
            if assembler.error is not None:
                raise fault_in_reply(assembler.error, self.reply.secrets)
            if not chunk:
                message = "The upstream's stream ended before the answer did. Try again."
                raise UpstreamError(502, "upstream_cut", message)

    def _take(self, chunk: bytes) -> bytes:
        with ShapeChecked():
            ready = self._assembled(chunk)
            return self._unmarker.restored(ready, self._assembler.ended) if self._unmarker else ready

    def _assembled(self, chunk: bytes) -> bytes:
        assembler, ready = self._assembler, []
        # Some servers leave out the blank line after their last event.
        for event in self._decoder.feed(chunk or b"\n\n"):
            ready.append(assembler.take(event))
            if assembler.ended or assembler.error is not None:
                return b"".join(ready)
        if not chunk and (unsaid := assembler.last_event()):
            ready.append(assembler.take(unsaid))
        return b"".join(ready)

    async def _take_large(self, chunk: bytes, size: int) -> bytes:
        await self.memory.hold("reply", _PARSED_COPIES * size, REPLY_WAIT_SECONDS)
        ready = await self.request.scope.cpu.run(size // _PARSES_PER_SCAN, partial(self._take, chunk))
        if not self._assembler.ended:
            self.memory.shrink("reply", 2 * size)
        return ready

    def _reserve_for_assembly(self) -> None:
        """Where memory is short the stream goes on, and only its storing is given up."""
        self._assembly_room = self._assembler.size + _ASSEMBLY_STEP_BYTES
        if not self.memory.hold_if_spare("assembly", _ASSEMBLY_COPIES * self._assembly_room):
            self._assembler.stop_assembling()
            self.memory.shrink("assembly")

    async def _vetted(self) -> Answer:
        request, assembler, size = self.request, self._assembler, self._assembler.size
        fits = size <= _ASSEMBLY_STEP_BYTES or self.memory.hold_if_spare("assembly", _PARSED_COPIES * size)
        if not (assembler.is_assembling and fits):
            return Answer(flaw=CacheReason.TOO_LARGE)
        if assembler.lossy:
            return Answer(flaw=CacheReason.UNJOINED)
        with ShapeChecked():
            return await request.scope.cpu.run(size, lambda: self.vet(assembler.answer()))

    def _report_usage(self) -> None:
        sent, assembler = self.upstream_call, self._assembler
        sent.written_tokens, sent.has_failed = assembler.tokens_seen, assembler.error is not None
        with ShapeChecked():
            sent.counted = self.request.call.api.usage({"usage": assembler.usage})
        sent.is_count_final = assembler.usage_is_final
