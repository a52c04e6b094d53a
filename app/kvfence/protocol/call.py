"""A request body, parsed and checked against its API's description."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import orjson

from kvfence.errors import BadRequestError
from kvfence.protocol.api import CLIENT_SALTS, Api
from kvfence.protocol.bodies import decode_body
from kvfence.protocol.reading import Json, Reading, Spot, Voice
from kvfence.protocol.shapes import FreeForm, refuse
from kvfence.protocol.unsafe import NEVER_FORWARDED, UNSAFE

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

    @property
    def model(self) -> str:
        model: str = self.body["model"]
        return model

    @property
    def streamed(self) -> bool:
        return self.api.generates and self.body.get("stream") is True

    def pin(self, system_prompt: str) -> None:
        self.api.pin(self.body, system_prompt)
        self.added_text += (system_prompt,)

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

    def _keyed(self) -> Json:
        keyed = {name: value for name, value in self.body.items() if name not in self.api.unkeyed}
        return {**keyed, " headers": self.headers} if self.headers else keyed


def parse_call(
    api: Api,
    raw: bytes,
    extra_fields: Sequence[str] = (),
    reject_unknown: bool = False,
    headers: Mapping[str, str] | None = None,
) -> Call:
    given = decode_body(raw)
    extras = _take_extras(api, given, extra_fields) if extra_fields else {}
    root, reading = Spot([given], 0), Reading()
    api.body.visit(root, reading)
    if reject_unknown and reading.unknown:
        path = reading.unknown[0]
        message = f"'{path}' is not a known field. Leave it out, or ask the operator to list it in extra_fields."
        raise BadRequestError("unknown_field", message, path)
    body = root.holder[0]
    for name, value in extras.items():
        if name == "chat_template_kwargs" and isinstance(value, dict):
            # Some engines hand these to the function that renders the template, as its own arguments.
            for inner in value.keys() & {*NEVER_FORWARDED, "tokenize"}:
                refuse(f"{name}.{inner}", "it could replace the template")
        body[name] = value
        # Nothing says what a template does with it, so it is trusted no more than a tool's result.
        FreeForm(Voice.TOOL).visit(Spot(body, name, root), reading)
    salts = tuple([body.pop(name, "") for name in CLIENT_SALTS])
    return Call(api, body, reading, salts, _forwarded(api, headers or {}) if api.headers else {})


def _forwarded(api: Api, given: Mapping[str, str]) -> dict[str, str]:
    headers = {name: value for name, default in api.headers.items() if (value := given.get(name, default))}
    for name, value in headers.items():
        if not (value.isascii() and value.isprintable() and len(value) <= _MAX_HEADER_CHARS):
            raise BadRequestError("invalid_header", f"{name} must be at most {_MAX_HEADER_CHARS} ASCII characters.")
    return headers


def _take_extras(api: Api, given: Json, extra_fields: Sequence[str]) -> Json:
    names = [
        name
        for name in sorted(extra_fields)
        if name in UNSAFE or not (name in api.body.fields or name in api.body.refused)
    ]
    return {name: value for name in names if (value := given.pop(name, None)) is not None}
