"""Reads a reply that is one JSON object: whole if it could be stored, and otherwise as it passes through."""

from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TypeVar

from kvfence.apis.base import MAX_ANSWER_BYTES
from kvfence.apis.bodies import JsonSize
from kvfence.apis.content import Json
from kvfence.apis.json_pieces import PIECE_BYTES, JsonBuilder, JsonSplitter, Piece, load_reply
from kvfence.apis.rewriting import ReplyRewriter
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
    def __post_init__(self) -> None:
        self._unparsed: deque[bytes] = deque()
        self._size = self._expected_cost = 0

    async def read(self) -> Answer:
        # A batch is stored unit by unit, and a client that asked for a stream gets the whole answer replayed.
        is_needed_whole = len(self.request.entry_ids) > 1 or self.request.call.streamed
        if is_needed_whole or self.reply.declared_bytes <= MAX_ANSWER_BYTES:
            # Reserving in one step spares the reply a wait half-way, with memory in hand that others could have used.
            self._expected_cost = REPLY_COPIES * self.reply.declared_bytes
            await self._hold(0)
        while self._size <= MAX_ANSWER_BYTES and (chunk := await self._next_chunk()):
            self._unparsed.append(chunk)
            await self._hold(self._size)
        if self._size <= MAX_ANSWER_BYTES:
            return await self._parse_whole()
        return await (self._assemble() if is_needed_whole else self._relay())

    async def _parse_whole(self) -> Answer:
        raw = b"".join(self._unparsed)
        self._unparsed.clear()
        if len(raw) > PIECE_BYTES:
            parsed = await self._run(lambda: JsonSize().feed(raw).parsed_bytes)
            await self._hold(REPLY_COPIES * len(raw) + parsed)
        return await self._run(lambda: self._answer(load_reply(raw)))

    async def _assemble(self) -> Answer:
        api, splitter, builder, size = self.request.call.api, JsonSplitter(), JsonBuilder(), JsonSize()

        def take(pieces: Iterator[Piece]) -> None:
            builder.add(pieces)
            api.compact(builder.whole)

        async for chunk in self._chunks():
            if api.generates:
                size.feed(chunk)
            await self._hold(REPLY_COPIES * self._size + size.parsed_bytes)
            await self._run(lambda chunk=chunk: take(splitter.feed(chunk)))  # type: ignore[misc]
        await self._run(lambda: take(splitter.finish()))
        return await self._run(lambda: self._answer(builder.whole))

    async def _relay(self) -> Answer:
        splitter, rewriter = JsonSplitter(), ReplyRewriter(self._edit())
        self._estimate_usage()
        async for chunk in self._chunks():
            await self._hold(sum(map(len, self._unparsed)) + REPLY_COPIES * splitter.text_bytes + _PIECE_COST)
            ready = await self._run(lambda chunk=chunk: rewriter.rewritten(splitter.feed(chunk)))  # type: ignore[misc]
            self._estimate_usage()
            await self.responder.send_json_part(ready)
        ending = await self._run(lambda: rewriter.rewritten(splitter.finish()))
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

    def _answer(self, whole: Json) -> Answer:
        api = self.request.call.api
        self._count(whole)
        if not self.upstream_call.counted.prompt_tokens and api.is_well_formed(whole):
            self.upstream_call.written_tokens = estimate_tokens(api.generated_texts(whole))
        self.request.call.scrubber()(whole)
        return self.vet(whole)

    def _count(self, whole: Json) -> None:
        """Raises if the reply is an error, but only after taking its counts, since work that failed was still done."""
        sent = self.upstream_call
        sent.has_failed = reports_error(whole)
        sent.counted, sent.is_count_final = self.request.call.api.usage(whole), True
        self.reply.checked(whole)

    async def _chunks(self) -> AsyncIterator[bytes]:
        while chunk := self._unparsed.popleft() if self._unparsed else await self._next_chunk():
            yield chunk

    async def _next_chunk(self) -> bytes:
        chunk = await self.reply.next_chunk()
        self._size += len(chunk)
        return chunk

    async def _hold(self, size: int) -> None:
        await self.request.memory.hold("reply", max(size, self._expected_cost), REPLY_WAIT_SECONDS)

    async def _run(self, work: Callable[[], Result]) -> Result:
        with ShapeChecked():
            return await self.request.scope.offloader.run(self._size, work)
