"""Reads an upstream's reply, plain or streamed, into an answer."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import orjson

from kvfence.errors import UpstreamError
from kvfence.pipeline.exchange import Responder
from kvfence.protocol.api import Transcript, Usage
from kvfence.protocol.call import Call
from kvfence.protocol.reading import Json
from kvfence.protocol.sse import Event, EventDecoder
from kvfence.upstream.client import Reply, invalid_reply
from kvfence.upstream.refusals import fault_in_reply


@dataclass(frozen=True, slots=True)
class Answer:
    units: list[Json]
    """The answer to each unit that was asked for."""
    usage: Usage
    complete: bool
    spoken: list[str]
    too_large: bool = False
    last_events: bytes | None = None
    """The end of a relayed stream, held back until the answer is stored, so that an immediate repeat is a hit."""

    def payloads(self) -> list[bytes]:
        return [orjson.dumps(unit) for unit in self.units]


@contextmanager
def _shape_checked() -> Iterator[None]:
    """A description reads replies as if they had its API's shape. One that has not is the upstream's fault."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError):
        raise invalid_reply() from None


async def read_answer(reply: Reply, call: Call, sent: Json, responder: Responder) -> Answer:
    api = call.api
    if reply.is_stream and call.streamed:
        transcript = api.transcript(call.body)
        last_events = await _relay(reply, transcript, responder)
        with _shape_checked():
            return _answer(transcript.answer(), call, sent, transcript.too_large, last_events)
    whole = await reply.json()
    with _shape_checked():
        api.scrub(whole, api.hidden_fields(call.body))
        return _answer(whole, call, sent)


def _answer(whole: Json, call: Call, sent: Json, too_large: bool = False, last_events: bytes | None = None) -> Answer:
    api = call.api
    units = api.split(whole, sent)
    return Answer(units, api.usage(whole), api.is_complete(whole), api.spoken(whole), too_large, last_events)


async def _relay(reply: Reply, transcript: Transcript, responder: Responder) -> bytes:
    """Passes each event on as it arrives, except the last, which it returns."""
    decoder = EventDecoder()
    while True:
        chunk = await reply.next_chunk()
        # Some servers leave out the blank line after their last event.
        events = decoder.feed(chunk or b"\n\n")
        with _shape_checked():
            ready = _take(transcript, events)
        if transcript.ended:
            await reply.drain()
            return ready
        if ready:
            await responder.send_events(ready)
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
