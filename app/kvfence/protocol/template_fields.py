"""The fields that steer how a prompt is rendered and tokenized."""

import re
from collections.abc import Iterator, Mapping
from types import MappingProxyType

from kvfence.protocol.reading import Json, Passage, Reading, Spot, Voice
from kvfence.protocol.shapes import Either, Flag, Integer, OneOf, Shape, invalid, refuse
from kvfence.protocol.unsafe import NEVER_FORWARDED

_PLAIN_KEY = re.compile(r"[^<>\[\]|｜]{0,256}")
_RENDERERS_OWN = re.compile(
    r"messages|conversation|tools|tokenize|tokenizer_kwargs|padding|truncation|max_length|return_\w+"
    r"|(?:bos|eos|unk|sep|pad|cls|mask|image|audio|video|bo[ia]|eo[ia])_token|\w+_special_tokens"
)


class Variables(Shape):
    """Any JSON, whose strings a template may render, perhaps side by side. Its keys are too plain to hold a token."""

    def __init__(self, voice: Voice) -> None:
        self.voice = voice

    def visit(self, spot: Spot, reading: Reading) -> None:
        if spots := list(_strings_at(spot)):
            reading.passages.append(Passage(self.voice, spots))

    def schema(self) -> Json:
        return {}


class _TemplateArguments(Variables):
    """Engines also hand these to the function that renders the template, as its own arguments."""

    def visit(self, spot: Spot, reading: Reading) -> None:
        for name in spot.holder[spot.key]:
            if name in NEVER_FORWARDED or _RENDERERS_OWN.fullmatch(name):
                refuse(f"{spot.path}.{name[:64]}", "it could replace the template, or the text that was checked")
        super().visit(spot, reading)


def _strings_at(spot: Spot) -> Iterator[Spot]:
    value = spot.holder[spot.key]
    if type(value) is str:
        yield spot
    elif type(value) is dict and not all(map(_PLAIN_KEY.fullmatch, value)):
        invalid(spot, "an object whose keys hold no bracket or bar")
    elif type(value) in (dict, list):
        for key in value if type(value) is dict else range(len(value)):
            yield from _strings_at(Spot(value, key, spot))


TEMPLATE_ARGUMENTS = Either({dict: _TemplateArguments(Voice.USER)})

TEMPLATE: Mapping[str, Shape] = MappingProxyType(
    {
        "chat_template_kwargs": TEMPLATE_ARGUMENTS,
        **dict.fromkeys(["add_generation_prompt", "continue_final_message", "add_special_tokens"], Flag()),
    }
)
TRUNCATION: Mapping[str, Shape] = MappingProxyType(
    {"truncate_prompt_tokens": Integer(-1), "truncation_side": OneOf("left", "right")}
)
