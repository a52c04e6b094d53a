"""Passes an upstream's stream on event by event, and assembles its answer if that is to be stored."""

import time
from functools import partial

from kvfence.cache.outcome import Reason
from kvfence.errors import UpstreamError
from kvfence.pipeline.answer import REPLY_WAIT_SECONDS, Answer, answer_from
from kvfence.pipeline.exchange import Exchange
from kvfence.pipeline.intake import Vetted
from kvfence.protocol.api import Usage
from kvfence.protocol.reading import Json
from kvfence.protocol.sse import EventDecoder
from kvfence.tenancy.offload import INLINE_BYTES
from kvfence.upstream.client import Reply, ShapeChecked
from kvfence.upstream.refusals import fault_in_reply

_PARSED_COPIES = 12
"""Memory for parsed events, in sizes of their text. Logprobs take the most."""
_TRANSCRIPT_COPIES = 4
_TRANSCRIPT_STEP_BYTES = 4 * 2**10


class StreamedReply:
    def __init__(self, reply: Reply, exchange: Exchange, request: Vetted, sent: Json, will_keep: bool) -> None:
        self._reply = reply
        self._exchange = exchange
        self._request = request
        self._sent = sent
        self._decoder = EventDecoder()
        self._transcript = request.call.api.transcript(request.call.body, request.call.scrubber())
        self._transcript_room = _TRANSCRIPT_STEP_BYTES
        if not will_keep:
            self._transcript.stop_assembling()

    async def read(self) -> Answer:
        try:
            ending = await self._relay()
        finally:
            self._exchange.record.note_usage(usage := self._usage())
        return (await self._assembled(usage))._replace(usage=usage, ending=ending)

    async def _relay(self) -> bytes:
        """Passes each event on as it arrives, except the last, which it returns."""
        transcript, measures = self._transcript, self._exchange.record.measures
        while True:
            chunk = await self._reply.next_chunk()
            measures.first_event = measures.first_event or time.perf_counter()
            size = len(chunk) + self._decoder.pending_bytes
            ready = self._take(chunk) if size <= INLINE_BYTES else await self._take_large(chunk, size)
            if transcript.size > self._transcript_room:
                self._make_room_for_transcript()
            if transcript.ended:
                await self._reply.drain()
                return ready
            if ready:
                await self._exchange.responder.send_events(ready)
            if transcript.error is not None:
                raise fault_in_reply(transcript.error, self._reply.secrets)
            if not chunk:
                message = "The upstream's stream ended before the answer did. Try again."
                raise UpstreamError(502, "upstream_cut", message)

    def _take(self, chunk: bytes) -> bytes:
        transcript, ready = self._transcript, []
        with ShapeChecked():
            # Some servers leave out the blank line after their last event.
            for event in self._decoder.feed(chunk or b"\n\n"):
                ready.append(transcript.take(event))
                if transcript.ended or transcript.error is not None:
                    return b"".join(ready)
            if not chunk and (unsaid := transcript.last_event()):
                ready.append(transcript.take(unsaid))
        return b"".join(ready)

    async def _take_large(self, chunk: bytes, size: int) -> bytes:
        memory = self._request.memory
        await memory.hold("reply", _PARSED_COPIES * size, REPLY_WAIT_SECONDS)
        ready = await self._exchange.tenant.offloader.in_thread(partial(self._take, chunk))
        if not self._transcript.ended:
            memory.shrink("reply", 2 * size)
        return ready

    def _make_room_for_transcript(self) -> None:
        """Where memory is short the stream goes on, and only its storing is given up."""
        self._transcript_room = self._transcript.size + _TRANSCRIPT_STEP_BYTES
        if not self._request.memory.hold_if_spare("transcript", _TRANSCRIPT_COPIES * self._transcript_room):
            self._transcript.stop_assembling()
            self._request.memory.shrink("transcript")

    async def _assembled(self, usage: Usage) -> Answer:
        transcript, size = self._transcript, self._transcript.size
        if not transcript.is_assembling or (
            size > _TRANSCRIPT_STEP_BYTES
            and not self._request.memory.hold_if_spare("transcript", _PARSED_COPIES * size)
        ):
            return Answer(usage, Reason.TOO_LARGE)
        if transcript.lossy:
            return Answer(usage, Reason.UNJOINED)
        with ShapeChecked():
            return await self._exchange.tenant.offloader.run(
                size, lambda: answer_from(transcript.answer(), self._request, self._sent, will_keep=True)
            )

    def _usage(self) -> Usage:
        transcript = self._transcript
        with ShapeChecked():
            said = self._request.call.api.usage({"usage": transcript.usage})
        if transcript.usage_is_final and said.prompt_tokens is not None:
            return said
        return said.or_estimate(self._request.prompt_tokens, transcript.tokens_seen)
