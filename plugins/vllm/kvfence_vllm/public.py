"""The prefixes that the gateways have published on one rank, and how far each has come. It knows nothing of vLLM.

A gateway announces a prefix with a ticket, and sends the prefix's request with that as its salt. Each such call is cut
at the next checkpoint, since a window or a recurrent state is kept only where a prompt ends.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvfence_vllm.label import CANARY_PARTITION, label_of

LEASE_SECONDS = 20
RECHECK_SECONDS = 300
"""Some templates print the date, so the same request can come to other tokens."""
MAX_PREFIXES, MAX_REMEMBERED_CALLS = 256, 100_000


@dataclass(eq=False)
class Rendering:
    """The tokens that a prefix's request came to, and the blocks that are pinned for them."""

    digest: int
    tokens: int
    """In whole blocks."""
    has_room: bool = False
    computed: int = 0
    hashes: Sequence[bytes] = ()
    blocks: dict[Hashable, int] = field(default_factory=dict)
    """By hash and group."""

    @property
    def is_pinned(self) -> bool:
        return self.has_room and self.computed == self.tokens


@dataclass(eq=False)
class Publication:
    name: str
    ticket: str = ""
    """That of the gateway which holds the job of computing it."""
    held_at: float = 0
    announced_at: float = 0
    rendered_at: float = 0
    error: str | None = None
    rendering: Rendering | None = None
    saved_tokens: int = 0


class Call(NamedTuple):
    """One request with a ticket."""

    publication: Publication
    rendering: Rendering
    checkpoint: int
    """It computes the prompt up to here."""


class Sizes(NamedTuple):
    room_tokens: int
    block_tokens: int
    stride_tokens: int
    """The longest step from one checkpoint to the next that leaves no gap between their windows."""


class Catalog:
    """`call_for` and `owners` serve the core's input thread too, and only read."""

    def __init__(self, sizes: Sizes, unpin: Callable[[list[int]], None]) -> None:
        self.owners: Mapping[bytes, Publication] = {}
        """By the hash of each block that tenants may read."""
        self._sizes, self._unpin = sizes, unpin
        self._publications: dict[str, Publication] = {}
        self._by_ticket: Mapping[str | None, Publication] = {}
        self._reuse: dict[str, dict[str, Any]] = {}

    def announce(self, wanted: Mapping[str, Mapping[str, Any]], now: float) -> dict[str, Any]:
        """Leases run out only when some gateway is heard from, so a restart of the only one withdraws nothing."""
        for name, old in list(self._publications.items()):
            if name not in wanted and old.announced_at + LEASE_SECONDS <= now:
                self._release(self._publications.pop(name))
        for name, offer in wanted.items():
            if name in self._publications or len(self._publications) < MAX_PREFIXES:
                _renew(self._publications.setdefault(name, Publication(name)), offer, now)
        self._by_ticket = {one.ticket: one for one in self._publications.values()}
        status = self.status()
        for name, one in self._publications.items():
            is_holder = name in wanted and wanted[name]["salt"] == one.ticket
            status["prefixes"][name]["wants_call"] = is_holder and self._wants_call(one, now)
        return status

    def status(self) -> dict[str, Any]:
        prefixes = {name: self._describe(one) for name, one in self._publications.items()}
        return {"room_tokens": self._sizes.room_tokens, "prefixes": prefixes}

    def call_for(self, salt: str | None, prompt: Sequence[int]) -> Call | None:
        if (publication := self._by_ticket.get(salt)) is None:
            return None
        digest, rendering, block = hash(tuple(prompt)), publication.rendering, self._sizes.block_tokens
        if rendering is None or rendering.digest != digest:
            rendering = Rendering(digest, (len(prompt) - 1) // block * block)
        checkpoint = min(rendering.computed + self._sizes.stride_tokens, rendering.tokens)
        return Call(publication, rendering, checkpoint if checkpoint > rendering.computed else 0)

    def begin(self, call: Call, now: float) -> None:
        publication, rendering, _ = call
        if self._publications.get(publication.name) is publication:
            if publication.rendering is not rendering:
                self._release(publication)
            publication.rendering, publication.rendered_at = rendering, now
            rendering.has_room = self._fits(rendering)

    def complete(self, call: Call, hashes: Sequence[bytes]) -> None:
        """The call's blocks have been pinned, and these are their hashes."""
        if call.rendering.has_room and call.checkpoint > call.rendering.computed:
            call.rendering.computed, call.rendering.hashes = call.checkpoint, hashes
            if call.rendering.is_pinned:
                self._index()

    def release_all(self) -> None:
        """The gateways then publish again."""
        for publication in self._publications.values():
            self._release(publication)

    def count_reuse(self, call_id: str, publication: Publication, tokens: int, salt: str) -> None:
        if label_of(salt).partition != CANARY_PARTITION:
            publication.saved_tokens += tokens
        self._reuse[call_id] = {"prefix": publication.name, "tokens": tokens}
        if len(self._reuse) > MAX_REMEMBERED_CALLS:
            self._reuse = dict(list(self._reuse.items())[MAX_REMEMBERED_CALLS // 2 :])

    def take_reuse(self, call_ids: Iterable[str]) -> dict[str, Any]:
        return {call_id: self._reuse.pop(call_id) for call_id in call_ids if call_id in self._reuse}

    def _renderings(self) -> dict[Publication, Rendering]:
        return {one: one.rendering for one in self._publications.values() if one.rendering and one.rendering.has_room}

    def _fits(self, rendering: Rendering) -> bool:
        taken = sum(one.tokens for one in self._renderings().values())
        return rendering.has_room or taken + rendering.tokens <= self._sizes.room_tokens

    def _wants_call(self, publication: Publication, now: float) -> bool:
        return self._describe(publication)["state"] == "pending" or publication.rendered_at + RECHECK_SECONDS <= now

    def _describe(self, publication: Publication) -> dict[str, Any]:
        state, tokens = "pending", 0
        if rendering := publication.rendering:
            state = "pinned" if rendering.is_pinned else "pending" if self._fits(rendering) else "no_room"
            tokens = 0 if rendering.is_pinned and not rendering.blocks else rendering.tokens
        return {"state": state, "tokens": tokens, "saved_tokens": publication.saved_tokens, "error": publication.error}

    def _release(self, publication: Publication) -> None:
        if rendering := publication.rendering:
            blocks = list(rendering.blocks.values())
            publication.rendering, rendering.has_room, rendering.computed, rendering.blocks = None, False, 0, {}
            self._index()
            self._unpin(blocks)

    def _index(self) -> None:
        pinned = {owner: one for owner, one in self._renderings().items() if one.is_pinned}
        self.owners = {block_hash: owner for owner, one in pinned.items() for block_hash in one.hashes}


def _renew(publication: Publication, offer: Mapping[str, Any], now: float) -> None:
    publication.announced_at = now
    if publication.ticket in ("", offer["salt"]) or publication.held_at + LEASE_SECONDS <= now:
        publication.ticket, publication.held_at, publication.error = offer["salt"], now, offer.get("error")
