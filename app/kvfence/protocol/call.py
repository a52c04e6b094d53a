"""A request body, parsed and checked against its API's description."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import orjson

from kvfence.errors import BadRequestError
from kvfence.protocol.api import CLIENT_SALTS, Api, Scrubber
from kvfence.protocol.bodies import decode_body
from kvfence.protocol.reading import Json, Reading, Spot, Voice
from kvfence.protocol.tools import settle_tool_choice

_OPENING_CHARS = 256
_MAX_HEADER_CHARS = 4096


@dataclass(slots=True)
class Call:
    api: Api
    body: Json
    reading: Reading
    client_salts: tuple[str, ...]
    headers: Mapping[str, str]
    added_text: tuple[str, ...] = ()
    alias: str | None = None
    """The name by which the client asked for the model, if the engine has another."""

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

    def rename_model(self, engines_name: str) -> None:
        self.alias, self.body["model"] = self.model, engines_name

    def scrubber(self) -> Scrubber:
        scrub = self.api.scrubber(self.body)

        def scrub_and_rename(reply: Json) -> bool:
            if "model" in reply:
                reply["model"] = self.alias
            return scrub(reply) or "model" in reply

        return scrub_and_rename if self.alias else scrub

    def keyed_units(self) -> list[bytes]:
        """For each unit, everything that can change its answer."""
        return [orjson.dumps(unit) for unit in self.api.units(self._keyed())]

    def opening(self) -> str:
        """The start of the first thing that the user said, which every later turn of the conversation repeats."""
        said = (passage.spots[0].read() for passage in self.reading.passages if passage.voice is not Voice.OWN)
        return next(said, "")[:_OPENING_CHARS]

    def question(self) -> tuple[str, bytes] | None:
        """What may be compared by meaning, and what has to be identical."""
        if self.reading.media or any(passage.voice is Voice.TOOL for passage in self.reading.passages):
            return None
        asked = self.api.question(self._keyed())
        return (asked[0], orjson.dumps(asked[1])) if asked else None

    def forget_conversation(self, *copies: Json) -> None:
        """Frees the bulk of the body. `copies` are shallow copies of it, which would keep it alive."""
        self.reading = Reading()
        for body in (self.body, *copies):
            for name in self.api.conversation:
                body.pop(name, None)

    def _keyed(self) -> Json:
        keyed = self.api.keyed(self.body)
        if self.alias:
            keyed[" alias"] = self.alias
        return {**keyed, " headers": self.headers} if self.headers else keyed


def parse_call(
    api: Api, raw: bytes | bytearray, extra_fields: Collection[str] = (), headers: Mapping[str, str] | None = None
) -> Call:
    root, reading = Spot([decode_body(raw)], 0), Reading(extra_fields=extra_fields)
    api.body.visit(root, reading)
    body = root.holder[0]
    reading.verbatim = api.only_scores(body)
    if reading.hosted_tools:
        settle_tool_choice(body, reading.hosted_tools)
    salts = tuple([body.pop(name, "") for name in CLIENT_SALTS])
    return Call(api, body, reading, salts, _forwarded(api, headers or {}) if api.headers else {})


def _forwarded(api: Api, given: Mapping[str, str]) -> dict[str, str]:
    headers = {name: value for name, default in api.headers.items() if (value := given.get(name, default))}
    for name, value in headers.items():
        if not (value.isascii() and value.isprintable() and len(value) <= _MAX_HEADER_CHARS):
            raise BadRequestError("invalid_header", f"{name} must be at most {_MAX_HEADER_CHARS} ASCII characters.")
    return headers
