"""The restore step: turns the sanitizer's edits back in the reply. A request with no edit skips it."""

from collections.abc import Callable, Hashable, Iterator

from kvfence.apis.base import Api, Fragment
from kvfence.apis.content import Json
from kvfence.apis.jsontext import dump, load
from kvfence.apis.sse import Event, EventDecoder, encode_event
from kvfence.errors import UpstreamError
from kvfence.pipeline.context import Responder
from kvfence.pipeline.plan import PreparedRequest
from kvfence.resources.memory import MemoryLease
from kvfence.sanitize.substitutions import JSON_FIELDS, FragmentStream, Restorer, Undoer
from kvfence.upstream.client import ShapeChecked
from kvfence.upstream.refusals import MAX_MESSAGE_CHARS


def restorer_for(request: PreparedRequest) -> Restorer | None:
    if not request.report.substitutions.any_made:
        return None
    return Restorer(request.report.substitutions, request.call.api.answers_in_json(request.call.body))


def restoring(responder: Responder, request: PreparedRequest, memory: MemoryLease) -> Responder:
    restorer = restorer_for(request)
    return RestoringResponder(responder, request, memory, restorer) if restorer else responder


class RefusalRestorer:
    """Restores the text of an engine's refusal that leaves the block, since it may quote the prompt."""

    def __init__(self, request: PreparedRequest) -> None:
        self._substitutions = request.report.substitutions

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, UpstreamError) and error.status < 500 and self._substitutions.any_made:
            error.message = Restorer(self._substitutions).restored_quotes(error.message, MAX_MESSAGE_CHARS)


class RestoringResponder:
    def __init__(self, responder: Responder, request: PreparedRequest, memory: MemoryLease, restorer: Restorer) -> None:
        self.keep_alive, self.send_json_part = responder.keep_alive, responder.send_json_part
        self._responder = responder
        self._request = request
        self._memory = memory
        self._restorer = restorer
        self._events = EventRestorer(request.call.api, restorer)

    async def send_json(self, body: bytes) -> None:
        if self._restorer.may_change_json(body):
            body = await self._restored(body, lambda raw: dump(self._restorer.restored(load(raw))))
        await self._responder.send_json(body)

    async def send_events(self, events: bytes, last: bool = False) -> None:
        if self._events.must_read(events):
            events = await self._restored(events, lambda raw: self._events.restored(raw, last))
        await self._responder.send_events(events, last)

    async def _restored(self, raw: bytes, restore: Callable[[bytes], bytes]) -> bytes:
        with ShapeChecked():
            restored = await self._request.scope.cpu.run(len(raw), lambda: restore(raw))
        # The restored text may be far larger than the engine's. It exists already, so it cannot wait for memory.
        await self._memory.hold("restored", max(len(restored) - len(raw), 0), seconds=0)
        return restored


class EventRestorer:
    """Text that may start an edit is held back, and goes out with the next fragment or in an event of its own."""

    def __init__(self, api: Api, restorer: Undoer) -> None:
        self._api = api
        self._restorer = restorer
        self._open: dict[Hashable, dict[Hashable, tuple[FragmentStream, Fragment]]] = {}
        self._unfinished: set[FragmentStream] = set()
        self._added_events = 0

    def must_read(self, raw: bytes) -> bool:
        """False if these events can go out as they are, without `restored` seeing them."""
        must_renumber = self._added_events and b"sequence_number" in raw
        return bool(self._unfinished or must_renumber) or self._restorer.may_change_events(raw)

    def restored(self, raw: bytes, last: bool) -> bytes:
        if not self.must_read(raw):
            return raw
        events = EventDecoder().feed(raw)
        pieces: list[bytes] = []
        for event in events:
            if len(events) == 1 or self.must_read(event.raw):
                pieces += self._restored(event, last and event is events[-1])
            else:
                pieces.append(event.raw)
        return b"".join(pieces)

    def _restored(self, event: Event, is_last: bool) -> Iterator[bytes]:
        has_payload = event.data is not None and not event.data.startswith(b"[DONE]")
        payload: Json = load(event.data or b"") if has_payload else {}
        ended = list(self._open if is_last else self._api.groups_ended(payload))
        fragments = list(self._api.fragments(payload))
        left_behind = self._left_behind(fragments)
        texts = [self._restored_fragment(fragment, ended) for fragment in fragments]
        closed = [text for group in ended for text in self._open.pop(group, {}).values()]
        for stream, fragment in (*left_behind, *closed):
            if rest := self._fed(stream, "", last=True):
                added = fragment.event_with(rest)
                yield self._encoded(added, payload, added.get("type") if event.name else None)
                self._added_events += 1
        # Most events that are read only end in a bracket, or follow one that does.
        is_same = texts == [one.holder[one.field] for one in fragments] and not self._added_events
        if not has_payload or (is_same and not self._restorer.may_change_json(event.raw)):
            yield event.raw
        else:
            payload = self._with_texts(payload, fragments, texts)
            yield self._encoded(payload, payload, (event.name or b"").decode())

    def _left_behind(self, fragments: list[Fragment]) -> list[tuple[FragmentStream, Fragment]]:
        """The texts that end because another of their group begins. Clients expect all reasoning before the answer.

        Arguments do not end so, since those of parallel calls may alternate.
        """
        if not self._unfinished:
            return []
        growing = {(one.group, one.key) for one in fragments if one.holder[one.field]}
        groups = dict.fromkeys(group for group, key in growing if key not in self._open.get(group, ()))
        return [
            (stream, fragment)
            for group in groups
            for key, (stream, fragment) in self._open.get(group, {}).items()
            if (group, key) not in growing and not _is_json(fragment)
        ]

    def _with_texts(self, payload: Json, fragments: list[Fragment], texts: list[str]) -> Json:
        for fragment in fragments:
            fragment.holder[fragment.field] = ""
        # Every other string in an event is whole.
        restored: Json = self._restorer.restored(payload)
        for fragment, text in zip(self._api.fragments(restored), texts, strict=True):
            fragment.holder[fragment.field] = text
        return restored

    def _restored_fragment(self, fragment: Fragment, ended: list[Hashable]) -> str:
        group, text = self._open.setdefault(fragment.group, {}), fragment.holder[fragment.field]
        if not text and fragment.key not in group:
            return ""
        stream = group[fragment.key][0] if fragment.key in group else self._restorer.stream(_is_json(fragment))
        group[fragment.key] = stream, fragment
        # Many clients take a tool's name from its first event alone, so none of it is held back.
        return self._fed(stream, text, last=fragment.group in ended or fragment.field == "name")

    def _fed(self, stream: FragmentStream, text: str, last: bool) -> str:
        ready = stream.feed(text, last)
        if stream.is_unfinished:
            self._unfinished.add(stream)
        else:
            self._unfinished.discard(stream)
        return ready

    def _encoded(self, payload: Json, numbered_as: Json, name: str | None) -> bytes:
        if type(number := numbered_as.get("sequence_number")) is int:
            payload = {**payload, "sequence_number": number + self._added_events}
        return encode_event(payload, name or None)


def _is_json(fragment: Fragment) -> bool:
    return fragment.in_json or fragment.field in JSON_FIELDS
