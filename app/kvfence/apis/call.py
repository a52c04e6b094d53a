"""A request body, checked against its API's description."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from kvfence.apis.base import CLIENT_SALTS, Api, Scrubber
from kvfence.apis.bodies import load_part, split_body
from kvfence.apis.content import FieldRef, Json, RequestContent, Slice, TextSource
from kvfence.apis.jsontext import dump
from kvfence.apis.padding import PADDING_OPTION
from kvfence.apis.tools import settle_tool_choice
from kvfence.errors import BadRequestError

_OPENING_CHARS = 256
_OPENING_TURNS = 16
_MAX_HEADER_CHARS = 4096


@dataclass(slots=True)
class ApiCall:
    api: Api
    body: Json
    content: RequestContent
    headers: Mapping[str, str]
    size: int
    """The length of the body as the client sent it."""
    added_text: tuple[str, ...] = ()
    alias: str | None = None
    """The model name that the client used, if the engine knows the model by another name."""
    padded: bool = True
    """Whether the events are padded, if the reply is a stream."""

    @property
    def model(self) -> str:
        model: str = self.body["model"]
        return model

    @property
    def streamed(self) -> bool:
        return self.api.generates and self.body.get("stream") is True

    def pin(self, system_prompt: str) -> None:
        self.api.pin(self.body, system_prompt)
        self.added_text += () if self.api.verbatim else (system_prompt,)

    def scrubber(self) -> Scrubber:
        scrub = self.api.scrubber(self.body)

        def scrub_and_rename(reply: Json) -> bool:
            if "model" in reply:
                reply["model"] = self.alias
            return scrub(reply) or "model" in reply

        return scrub_and_rename if self.alias else scrub

    def count_units(self) -> int:
        return len(self.api.units(self.body))

    def keyed_units(self) -> list[bytes]:
        """Returns, for each unit, everything that can change its answer."""
        return list(map(dump, self.api.units(self._with_item_keys(self._keyed()))))

    def opening(self) -> str:
        """The start of the first thing that the user said, which every later turn of the conversation repeats."""
        return next(filter(None, self._said_by_user()), "")[:_OPENING_CHARS]

    def _said_by_user(self) -> Iterator[str | None]:
        turns = self.body.get(self.api.itemised[0]) if self.api.itemised else None
        for turn in turns[:_OPENING_TURNS] if type(turns) is list else ():
            said = turn.get("content") if turn.get("role") == "user" else None
            for part in said if type(said) is list else [said]:
                yield part.get("text") if type(part) is dict else part
        yield from (one.refs[0].read() for one in self.content.passages if one.text_source is not TextSource.OWN)

    def question(self) -> tuple[str, bytes] | None:
        """Returns the text that the semantic cache compares, and the rest of the request, which must match exactly."""
        if self.content.media or self.content.has_tool_text:
            return None
        asked = self.api.question(self._keyed())
        return (asked[0], dump(self._with_item_keys(asked[1]))) if asked else None

    def forget_conversation(self) -> None:
        """Frees the bulk of the body."""
        self.content = RequestContent()
        for name in self.api.conversation:
            self.body.pop(name, None)
        for tool in self.body.get("tools", ()) if self.api.itemised else ():
            if type(tool) is Slice:
                tool.raw = tool.raw.copy()  # It was a view, which kept the whole body alive.

    def _keyed(self) -> Json:
        keyed = self.api.keyed(self.body)
        if self.alias:
            keyed[" alias"] = self.alias
        if self.headers:
            keyed[" headers"] = self.headers
        return keyed

    def _with_item_keys(self, keyed: Json) -> Json:
        for name in self.api.itemised:
            if type(items := keyed.get(name)) is list:
                keyed[name] = [item.facts.key if type(item) is Slice else self.api.key_of(name, item) for item in items]
        return keyed


def checked_field(api: Api, name: str, value: Any, content: RequestContent) -> Any:
    """Checks one field of a body ahead of the rest."""
    ref = FieldRef({name: value}, name, FieldRef([], 0))
    api.body.fields[name].visit(ref, content)
    return ref.holder[name]


def check_call(api: Api, body: Json, content: RequestContent, headers: Mapping[str, str], size: int) -> ApiCall:
    """Walks the body, and fills in `content`."""
    root = FieldRef([body], 0)
    api.body.visit(root, content)
    body = root.holder[0]
    content.verbatim = api.only_scores(body)
    content.has_system_text = api.has_system_text(body)
    if content.hosted_tools:
        settle_tool_choice(body, content.hosted_tools)
    for name in CLIENT_SALTS:
        body.pop(name, None)
    padded = _take_padding_option(body) if "stream_options" in body and api.generates else True
    return ApiCall(api, body, content, _forwarded(api, headers) if api.headers else {}, size, padded=padded)


def _take_padding_option(body: Json) -> bool:
    """The option is the gateway's own, and some engines refuse a field that they do not know."""
    padded: bool = body["stream_options"].pop(PADDING_OPTION, True)
    if not body["stream_options"]:
        del body["stream_options"]
    return padded


def parse_call(api: Api, raw: bytes, extra_fields: Collection[str] = ()) -> ApiCall:
    """Parses and checks all of a body, for a caller that has no scope."""
    body = load_part(dump(split_body(raw)), depth=0)
    return check_call(api, body, RequestContent(extra_fields=extra_fields), {}, len(raw))


def _forwarded(api: Api, given: Mapping[str, str]) -> dict[str, str]:
    headers = {name: value for name, default in api.headers.items() if (value := given.get(name, default))}
    for name, value in headers.items():
        if not (value.isascii() and value.isprintable() and len(value) <= _MAX_HEADER_CHARS):
            raise BadRequestError("invalid_header", f"{name} must be at most {_MAX_HEADER_CHARS} ASCII characters.")
    return headers
