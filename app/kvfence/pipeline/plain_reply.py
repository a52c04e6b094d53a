"""Reads a reply that is one JSON object: whole if it could be stored, and otherwise as it passes through."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from kvfence.apis.base import MAX_ANSWER_BYTES
from kvfence.apis.content import Json
from kvfence.apis.jsontext import load_reply
from kvfence.apis.relaying import PIECE_BYTES, JsonSplitter, ReplyRewriter
from kvfence.cache.lookup import CacheReason
from kvfence.pipeline.answer import REPLY_COPIES, REPLY_WAIT_SECONDS, Answer, ReplyReader
from kvfence.pipeline.restored_reply import restorer_for
from kvfence.sanitize.vocabulary import estimate_tokens
from kvfence.upstream.client import ShapeChecked, reports_error

_BYTES_PER_ESTIMATED_TOKEN = 100
"""A reply that is large enough to be relayed is mostly logprobs, which take at least this much for each token."""
_PIECE_COST = 32 * PIECE_BYTES
Result = TypeVar("Result")


class PlainReply(ReplyReader):
    _size = 0

    async def read(self) -> Answer:
        # A batch is stored unit by unit, and a client that asked for a stream gets the whole answer replayed.
        is_needed_whole = len(self.request.entry_ids) > 1 or self.request.call.streamed
        if is_needed_whole or self.reply.declared_bytes <= MAX_ANSWER_BYTES:
            # Reserving in one step spares the reply a wait half-way, with memory in hand that others could have used.
            await self._hold(REPLY_COPIES * self.reply.declared_bytes)
        chunks: deque[bytes] = deque()
        while chunk := await self._next_chunk():
            chunks.append(chunk)
            if self._size > MAX_ANSWER_BYTES and not is_needed_whole:
                return await self._relay(chunks)
            if self._size > self.memory.held_for("reply"):
                await self._hold(self._size)
        await self._hold(REPLY_COPIES * self._size)
        return await self._run(partial(self._answer, chunks))

    def _answer(self, chunks: deque[bytes]) -> Answer:
        call, raw = self.request.call, b"".join(chunks)
        chunks.clear()
        whole = load_reply(raw, call.api.bulk_fields(call.body))
        self._count(whole)
        if not self.upstream_call.counted.prompt_tokens and call.api.is_well_formed(whole):
            self.upstream_call.written_tokens = estimate_tokens(call.api.generated_texts(whole))
        call.scrubber()(whole)
        return self.vet(whole)

    async def _relay(self, chunks: deque[bytes]) -> Answer:
        splitter, rewriter = JsonSplitter(), ReplyRewriter(self._edit())
        self._estimate_usage()
        while chunk := chunks.popleft() if chunks else await self._next_chunk():
            await self._hold(sum(map(len, chunks)) + REPLY_COPIES * splitter.text_bytes + _PIECE_COST)
            ready = await self._run(partial(rewriter.rewritten, splitter.feed(chunk)))
            self._estimate_usage()
            await self.responder.send_json_part(ready)
        ending = await self._run(partial(rewriter.rewritten, splitter.finish()))
        with ShapeChecked():
            self._count(rewriter.small_fields)
        return Answer(flaw=CacheReason.TOO_LARGE, ending=ending)

    def _estimate_usage(self) -> None:
        if self.request.call.api.generates:
            by_size = self._size // _BYTES_PER_ESTIMATED_TOKEN
            self.upstream_call.written_tokens = min(by_size, self.request.answer_tokens)

    def _edit(self) -> Callable[[Json], Json]:
        scrub, undoers = self.request.call.scrubber(), (self.marker_remover, restorer_for(self.request))

        def edit(reply: Json) -> Json:
            scrub(reply)
            for undoer in filter(None, undoers):
                reply = undoer.restored(reply)
            return reply

        return edit

    def _count(self, whole: Json) -> None:
        """Raises if the reply is an error, but only after taking its counts, since work that failed was still done."""
        sent = self.upstream_call
        sent.has_failed = reports_error(whole)
        sent.counted = self.request.call.api.usage(whole)
        sent.is_count_final = True
        self.reply.checked(whole)

    async def _next_chunk(self) -> bytes:
        chunk = await self.reply.next_chunk()
        self._size += len(chunk)
        return chunk

    async def _hold(self, size: int) -> None:
        await self.memory.hold("reply", size, REPLY_WAIT_SECONDS)

    async def _run(self, work: Callable[[], Result]) -> Result:
        with ShapeChecked():
            return await self.request.scope.cpu.run(self._size, work)
