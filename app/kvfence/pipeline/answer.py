"""What the engine answered, and what it used."""

from typing import NamedTuple

from kvfence.cache.outcome import Reason
from kvfence.pipeline.intake import Vetted
from kvfence.protocol.api import Usage
from kvfence.protocol.json_pieces import dump_to_keep
from kvfence.protocol.reading import Json
from kvfence.sanitize.vocabulary import estimate_tokens

REPLY_WAIT_SECONDS = 60
"""How long a reply may wait for memory. It is longer than for a request, since the engine's work is done."""
REPLY_COPIES = 3
"""Memory for a reply that is held whole, in sizes of the reply: as it came, as it is stored, and as it is sent."""


class Answer(NamedTuple):
    usage: Usage
    flaw: Reason | None
    """Why it cannot be stored."""
    units: tuple[bytes, ...] = ()
    """The answer to each unit that was asked for, if it was assembled."""
    ending: bytes | None = None
    """The end of a relayed reply, held back until the answer is stored, so that an immediate repeat is a hit."""


def answer_from(whole: Json, request: Vetted, sent: Json, will_keep: bool) -> Answer:
    api = request.call.api
    units, has_content = tuple(map(dump_to_keep, api.split(whole, sent))), api.has_content(whole)
    flaw = Reason.INCOMPLETE if not api.is_complete(whole, sent) else None if has_content else Reason.EMPTY
    usage = api.usage(whole)
    if usage.prompt_tokens is None:
        written = estimate_tokens(api.spoken(whole)) if api.is_well_formed(whole) else 0
        usage = usage.or_estimate(request.prompt_tokens, written)
    return Answer(usage, flaw or (_objection(whole, request) if will_keep else None), units)


def _objection(whole: Json, request: Vetted) -> Reason | None:
    api = request.call.api
    if not api.is_well_formed(whole):
        return Reason.MALFORMED
    return None if request.sanitizer.is_clean_answer(api.spoken(whole)) else Reason.UNSAFE_ANSWER
