"""A public prefix as the probe sees it: a request body that text can follow, or leave half-way."""

import json
import re
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvfence.errors import ConfigError

MAX_FILE_BYTES = 8 * 2**20
_BYTES_PER_TOKEN = 4
_PROMPT_FIELDS = ("messages", "input", "prompt")
_TEXT_FIELDS = ("system", "instructions", "prompt", "input", "content", "text", "description")
_SET_BY_THE_PROBE = ("stream", "stream_options", "max_tokens", "max_completion_tokens", "max_output_tokens")
_WORD_END = re.compile(r"(?<=\S)\s|[。，、]")

Json = dict[str, Any]
Place = tuple[int, int]
"""The number of one of the body's texts, and an offset in it."""


@dataclass(frozen=True)
class PublicOpening:
    body: Json

    @property
    def model(self) -> str | None:
        return str(self.body.get("model") or "") or None

    @property
    def tokens(self) -> int:
        return len(json.dumps(self.body, ensure_ascii=False).encode(errors="replace")) // _BYTES_PER_TOKEN

    @property
    def apis(self) -> tuple[str, ...]:
        """The APIs that the body could be for, the likeliest first."""
        if "messages" not in self.body:
            return ("responses",) if "input" in self.body else ("completions",)
        is_anthropic = "system" in self.body or '"input_schema":' in json.dumps(self.body.get("tools"))
        return ("messages",) if is_anthropic else ("chat", "messages")

    def followed_by(self, request: Json, text: str) -> Json:
        """Returns the body with `text` at its end, and with the model and sampling of `request`."""
        field = _prompt_field(self.body)
        kept = {name: value for name, value in self.body.items() if name not in _SET_BY_THE_PROBE}
        return kept | request | {field: _extended(self.body[field], text)}

    def places(self, count: int) -> list[Place]:
        """Returns up to `count` ends of words, evenly spread, the last first."""
        texts = [holder[name] for holder, name in _texts_in(self.body)]
        ends = [(number, end.start()) for number, text in enumerate(texts) for end in _WORD_END.finditer(text)]
        chosen = {ends[len(ends) * step // (count + 1)] for step in range(1, count + 1) if ends}
        return sorted(chosen, reverse=True)

    def left_at(self, place: Place, text: str) -> "PublicOpening":
        """The other texts stay, since only the template knows which of them come first."""
        body, (number, offset) = deepcopy(self.body), place
        holder, name = list(_texts_in(body))[number]
        holder[name] = f"{holder[name][:offset]} {text}"
        return PublicOpening(body)


def read_opening(file: Path) -> PublicOpening:
    try:
        with file.open("rb") as stream:
            raw = stream.read(MAX_FILE_BYTES + 1)
        if len(raw) > MAX_FILE_BYTES:
            raise ConfigError(f"{file} is over {MAX_FILE_BYTES >> 20} MiB. Give --prefix a shorter request.")
        body = json.loads(raw)
        json.dumps(deepcopy(body), ensure_ascii=False, allow_nan=False).encode()  # It must be fit to send.
        _extended(body[_prompt_field(body)], "")
    except OSError as error:
        raise ConfigError(f"{file} cannot be read: {error.strerror}. Check --prefix.") from None
    except json.JSONDecodeError as error:
        raise ConfigError(f"{file}:{error.lineno}: is not JSON ({error.msg}). Check --prefix.") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        expected = "a request body with messages, input or one prompt, as `kvfence prefix capture` writes"
        raise ConfigError(f"{file} is not {expected}.") from None
    return PublicOpening(body)


def _prompt_field(body: Json) -> str:
    return [name for name in _PROMPT_FIELDS if name in body][0]  # noqa: RUF015


def _extended(prompt: str | list[Json], text: str) -> str | list[Json]:
    """Adds to the last user turn, since some templates refuse two in a row."""
    if isinstance(prompt, str):
        return f"{prompt} {text}"
    *earlier, last = prompt
    if last.get("role") != "user":
        return [*prompt, {"role": "user", "content": text}]
    if isinstance(said := last["content"], str):
        return [*earlier, last | {"content": f"{said} {text}"}]
    return [*earlier, last | {"content": [*said[:-1], said[-1] | {"text": f"{said[-1]['text']} {text}"}]}]


def _texts_in(value: Any) -> Iterator[tuple[Json, str]]:
    """Yields the holder and the name of each text that can be cut short without making the request invalid."""
    if isinstance(value, list):
        for item in value:
            yield from _texts_in(item)
    elif isinstance(value, dict):
        for name, inner in value.items():
            if name in _TEXT_FIELDS and isinstance(inner, str):
                yield value, name
            yield from _texts_in(inner)
