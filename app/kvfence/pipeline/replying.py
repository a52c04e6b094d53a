"""The last steps: render what the client has not had yet, and send it."""

import orjson

from kvfence.apis.bodies import JsonSize
from kvfence.apis.json_pieces import PIECE_BYTES
from kvfence.cache.lookup import Lookup
from kvfence.errors import RequestError
from kvfence.pipeline.answer import REPLY_COPIES, REPLY_WAIT_SECONDS, Answer
from kvfence.pipeline.context import Responder
from kvfence.pipeline.intake import PreparedRequest
from kvfence.pipeline.results import Rendered
from kvfence.resources.memory import WAIT_SECONDS
from kvfence.upstream.client import ShapeChecked


async def render(request: PreparedRequest, lookup: Lookup, answer: Answer, now: float) -> Rendered:
    """Joins the stored units and the fresh ones, in the request's order."""
    if answer.ending is not None:
        return Rendered(answer.ending, is_ending=True)
    if lookup.control.only_if_cached and not lookup.is_hit:
        raise RequestError(504, "not_cached", "No answer is cached, and Cache-Control says only-if-cached.")
    call, offloader, stored, fresh = request.call, request.scope.offloader, lookup.entries, iter(answer.units)
    units = [stored[index].payload if index in stored else next(fresh) for index in range(len(lookup.ids))]

    def joined() -> Rendered:
        whole = call.api.join(units)
        if stored:
            call.api.renew(whole, call.body, now)
        body = call.api.replay(whole, call.body) if call.streamed else orjson.dumps(whole)
        return Rendered(body, False, call.api.usage(whole), max([0, *(one.age(now) for one in stored.values())]))

    if (size := sum(map(len, units))) > PIECE_BYTES:
        # Units are parsed one at a time, so only the largest counts.
        parsed = await offloader.in_thread(lambda: JsonSize().feed(max(units, key=len)).parsed_bytes)
        max_wait = REPLY_WAIT_SECONDS if answer.units else WAIT_SECONDS
        await request.memory.hold("reply", REPLY_COPIES * size + parsed, max_wait)
    with ShapeChecked():
        rendered = await offloader.run(size, joined)
    lookup.on_rendered()
    return rendered


async def reply(responder: Responder, request: PreparedRequest, rendered: Rendered) -> None:
    await request.memory.hold("reply", len(rendered.body), REPLY_WAIT_SECONDS)
    if request.call.streamed:
        await responder.send_events(rendered.body, last=True)
    elif rendered.is_ending:
        await responder.send_json_part(rendered.body, last=True)
    else:
        await responder.send_json(rendered.body)
