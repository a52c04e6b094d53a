"""Reads an upstream's reply, plain or streamed, into an answer."""

import time
from typing import NamedTuple

import orjson

from kvfence.cache.outcome import Reason
from kvfence.errors import UpstreamError
from kvfence.limits.ticket import Ticket
from kvfence.pipeline.exchange import Exchange
from kvfence.protocol.api import Transcript, Usage
from kvfence.protocol.call import Call
from kvfence.protocol.reading import Json
from kvfence.protocol.sse import Event, EventDecoder
from kvfence.upstream.client import Reply, ShapeChecked
from kvfence.upstream.refusals import fault_in_reply


class Answer(NamedTuple):
    whole: Json
    units: list[bytes]
    """The answer to each unit that was asked for."""
    usage: Usage
    flaw: Reason | None
    """Why it cannot be stored, as far as is known without looking closely."""
    last_events: bytes | None = None
    """The end of a relayed stream, held back until the answer is stored, so that an immediate repeat is a hit."""


async def read_answer(reply: Reply, call: Call, sent: Json, exchange: Exchange, ticket: Ticket) -> Answer:
    if reply.is_stream and call.streamed:
        transcript = call.api.transcript(call.body, call.scrubber())
        last_events = await _relay(reply, transcript, exchange, ticket)
        with ShapeChecked():
            answer = _answer(transcript.answer(), call, sent)
        flaw = Reason.TOO_LARGE if transcript.too_large else Reason.UNJOINED if transcript.lossy else answer.flaw
        return answer._replace(flaw=flaw, last_events=last_events)
    raw = await reply.read()
    return await exchange.tenant.offloader.run(len(raw), lambda: _plain_answer(reply.decoded(raw), call, sent))


def _plain_answer(whole: Json, call: Call, sent: Json) -> Answer:
    with ShapeChecked():
        call.scrubber()(whole)
        return _answer(whole, call, sent)


def _answer(whole: Json, call: Call, sent: Json) -> Answer:
    api = call.api
    units, has_content = [orjson.dumps(unit) for unit in api.split(whole, sent)], api.has_content(whole)
    flaw = Reason.INCOMPLETE if not api.is_complete(whole, sent) else None if has_content else Reason.EMPTY
    return Answer(whole, units, api.usage(whole), flaw)


async def _relay(reply: Reply, transcript: Transcript, exchange: Exchange, ticket: Ticket) -> bytes:
    """Passes each event on as it arrives, except the last, which it returns."""
    decoder, seen = EventDecoder(), 0
    while True:
        chunk = await reply.next_chunk()
        # Some servers leave out the blank line after their last event.
        events = decoder.feed(chunk or b"\n\n")
        if not seen:
            exchange.record.measures.first_event = time.perf_counter()
        # An event holds at least one token, so a client that leaves before the usage comes pays for no fewer.
        seen += len(events)
        ticket.spent = max(ticket.spent, ticket.prompt_tokens + seen)
        with ShapeChecked():
            ready = _take(transcript, events)
            if not (chunk or transcript.ended or transcript.error) and (unsaid := transcript.last_event()):
                ready += transcript.take(unsaid)
        if transcript.ended:
            await reply.drain()
            return ready
        if ready:
            await exchange.responder.send_events(ready)
        if transcript.error is not None:
            raise fault_in_reply(transcript.error, reply.secrets)
        if not chunk:
            raise UpstreamError(502, "upstream_cut", "The upstream's stream ended before the answer did. Try again.")


def _take(transcript: Transcript, events: list[Event]) -> bytes:
    ready = []
    for event in events:
        ready.append(transcript.take(event))
        if transcript.ended or transcript.error is not None:
            break
    return b"".join(ready)
