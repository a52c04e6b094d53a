"""Reads a reply that is one JSON object: whole if it could be stored, and otherwise as it passes through."""

from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TypeVar

from kvfence.cache.outcome import Reason
from kvfence.pipeline.answer import REPLY_COPIES, REPLY_WAIT_SECONDS, Answer, answer_from
from kvfence.pipeline.exchange import Exchange
from kvfence.pipeline.intake import Vetted
from kvfence.pipeline.restoring import restorer_for
from kvfence.protocol.api import MAX_ANSWER_BYTES
from kvfence.protocol.json_pieces import PIECE_BYTES, JsonBuilder, JsonSplitter, Piece
from kvfence.protocol.json_size import JsonSize
from kvfence.protocol.reading import Json
from kvfence.protocol.rewriting import ReplyRewriter
from kvfence.upstream.client import Reply, ShapeChecked

_BYTES_PER_ESTIMATED_TOKEN = 100
"""For a relayed reply with no usage. One that large is mostly logprobs, which take at least this much a token."""
_PIECE_COST = 32 * PIECE_BYTES
Result = TypeVar("Result")


class PlainReply:
    def __init__(self, reply: Reply, exchange: Exchange, request: Vetted, sent: Json, will_keep: bool) -> None:
        self._reply = reply
        self._exchange = exchange
        self._request = request
        self._sent = sent
        self._will_keep = will_keep
        self._unparsed: deque[bytes] = deque()
        self._size = self._expected_cost = 0

    async def read(self) -> Answer:
        # A batch is stored unit by unit, and a client that asked for a stream gets the whole answer replayed.
        is_needed_whole = len(self._request.entry_ids) > 1 or self._request.call.streamed
        if is_needed_whole or self._reply.declared_bytes <= MAX_ANSWER_BYTES:
            # Reserving in one step spares it a wait half-way, with memory in hand that others could have used.
            self._expected_cost = REPLY_COPIES * self._reply.declared_bytes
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
        return await self._run(lambda: self._answer(self._reply.decoded(raw)))

    async def _assemble(self) -> Answer:
        api, splitter, builder, size = self._request.call.api, JsonSplitter(), JsonBuilder(), JsonSize()

        def take(pieces: Iterator[Piece]) -> None:
            builder.add(pieces)
            api.compact(builder.whole)

        async for chunk in self._chunks():
            if api.generates:
                size.feed(chunk)
            await self._hold(REPLY_COPIES * self._size + size.parsed_bytes)
            await self._run(lambda chunk=chunk: take(splitter.feed(chunk)))  # type: ignore[misc]
        await self._run(lambda: take(splitter.finish()))
        return await self._run(lambda: self._answer(self._reply.checked(builder.whole)))

    async def _relay(self) -> Answer:
        splitter, rewriter = JsonSplitter(), ReplyRewriter(self._edit())
        self._note_estimate()
        async for chunk in self._chunks():
            await self._hold(sum(map(len, self._unparsed)) + REPLY_COPIES * splitter.text_bytes + _PIECE_COST)
            ready = await self._run(lambda chunk=chunk: rewriter.rewritten(splitter.feed(chunk)))  # type: ignore[misc]
            self._note_estimate()
            await self._exchange.responder.send_json_part(ready)
        ending = await self._run(lambda: rewriter.rewritten(splitter.finish()))
        with ShapeChecked():
            usage = self._request.call.api.usage(self._reply.checked(rewriter.small_fields))
        if usage.prompt_tokens is None:
            usage = usage.or_estimate(self._request.prompt_tokens, self._exchange.record.completion_tokens or 0)
        return Answer(usage, Reason.TOO_LARGE, ending=ending)

    def _note_estimate(self) -> None:
        """It stands if the client leaves before the usage comes, at the end."""
        if self._request.call.api.generates:
            written = min(self._size // _BYTES_PER_ESTIMATED_TOKEN, self._request.answer_tokens)
            self._exchange.record.completion_tokens = written

    def _edit(self) -> Callable[[Json], Json]:
        scrub, restorer = self._request.call.scrubber(), restorer_for(self._request)

        def edit(reply: Json) -> Json:
            scrub(reply)
            return restorer.restored(reply) if restorer else reply

        return edit

    def _answer(self, whole: Json) -> Answer:
        self._request.call.scrubber()(whole)
        return answer_from(whole, self._request, self._sent, self._will_keep)

    async def _chunks(self) -> AsyncIterator[bytes]:
        while chunk := self._unparsed.popleft() if self._unparsed else await self._next_chunk():
            yield chunk

    async def _next_chunk(self) -> bytes:
        chunk = await self._reply.next_chunk()
        self._size += len(chunk)
        return chunk

    async def _hold(self, size: int) -> None:
        await self._request.memory.hold("reply", max(size, self._expected_cost), REPLY_WAIT_SECONDS)

    async def _run(self, work: Callable[[], Result]) -> Result:
        with ShapeChecked():
            return await self._exchange.tenant.offloader.run(self._size, work)
