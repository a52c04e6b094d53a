"""The last steps: render what the client has not had yet, and send it."""

from functools import partial

from kvfence.apis.call import ApiCall
from kvfence.apis.jsontext import dump
from kvfence.cache.lookup import Lookup
from kvfence.errors import RequestError
from kvfence.pipeline.answer import REPLY_COPIES, REPLY_WAIT_SECONDS, Answer
from kvfence.pipeline.context import Responder
from kvfence.pipeline.plan import PreparedRequest
from kvfence.pipeline.results import Rendered
from kvfence.resources.memory import WAIT_SECONDS, MemoryLease
from kvfence.upstream.client import ShapeChecked

_COPIES_PER_SCAN = 8
"""A stored answer is parsed only down to its ids, which is this many times quicker than scanning it."""


async def render(request: PreparedRequest, memory: MemoryLease, lookup: Lookup, answer: Answer, now: float) -> Rendered:
    """Joins the stored units and the fresh ones, in the request's order."""
    call = request.call
    if answer.ending is not None:
        return Rendered(answer.ending, is_ending=True)
    if answer.units and not (call.streamed or call.api.has_units):
        return Rendered(answer.units[0])  # An answer is stored in the form in which it is sent.
    if lookup.control.only_if_cached and not lookup.is_hit:
        raise RequestError(504, "not_cached", "No answer is cached, and Cache-Control says only-if-cached.")
    stored, fresh = lookup.take_entries(), iter(answer.units)
    units = [stored[index].payload if index in stored else next(fresh) for index in range(len(lookup.ids))]
    size = sum(map(len, units))
    await memory.hold("reply", REPLY_COPIES * size, REPLY_WAIT_SECONDS if answer.units else WAIT_SECONDS)
    age = max([entry.age(now) for entry in stored.values()]) if stored else None
    with ShapeChecked():
        return await request.scope.cpu.run(size // _COPIES_PER_SCAN, partial(_joined, call, units, age, now))


def _joined(call: ApiCall, units: list[bytes], age: float | None, now: float) -> Rendered:
    """`age` is that of the oldest stored unit, if there is one."""
    whole = call.api.join(units, call.body)
    if age is not None:
        call.api.renew(whole, call.body, now)
    body = call.api.replay(whole, call.body) if call.streamed else dump(whole)
    return Rendered(body, False, call.api.usage(whole), age or 0)


async def reply(responder: Responder, request: PreparedRequest, memory: MemoryLease, rendered: Rendered) -> None:
    await memory.hold("reply", len(rendered.body), REPLY_WAIT_SECONDS)
    if request.call.streamed:
        await responder.send_events(rendered.body, last=True)
    elif rendered.is_ending:
        await responder.send_json_part(rendered.body, last=True)
    else:
        await responder.send_json(rendered.body)
