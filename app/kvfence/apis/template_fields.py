"""The fields that steer how a prompt is rendered and tokenized."""

import re
from collections.abc import Iterator, Mapping
from types import MappingProxyType

from kvfence.apis.content import FieldRef, Json, Passage, RequestContent, TextSource
from kvfence.apis.omissions import NEVER_FORWARDED
from kvfence.apis.shapes import Either, Flag, Integer, OneOf, Shape, invalid, refuse

_PLAIN_KEY = re.compile(r"[^<>\[\]|｜]{0,256}")
_RENDERER_ARGUMENTS = re.compile(
    r"messages|conversation|tools|tokenize|tokenizer_kwargs|padding|truncation|max_length|return_\w+"
    r"|(?:bos|eos|unk|sep|pad|cls|mask|image|audio|video|bo[ia]|eo[ia])_token|\w+_special_tokens"
)


class Variables(Shape):
    """Any JSON, whose strings a template may render, perhaps side by side. Its keys are too plain to hold a token."""

    def __init__(self, text_source: TextSource) -> None:
        self.text_source = text_source

    def visit(self, ref: FieldRef, content: RequestContent) -> None:
        if refs := list(_strings_at(ref)):
            content.passages.append(Passage(self.text_source, refs))

    def schema(self) -> Json:
        return {}


class _TemplateArguments(Variables):
    """`chat_template_kwargs`, which engines also pass as arguments to the function that renders the template."""

    def visit(self, ref: FieldRef, content: RequestContent) -> None:
        for name in ref.holder[ref.key]:
            if name in NEVER_FORWARDED or _RENDERER_ARGUMENTS.fullmatch(name):
                refuse(f"{ref.path}.{name[:64]}", "it could replace the template, or the text that was checked")
        super().visit(ref, content)


def _strings_at(ref: FieldRef) -> Iterator[FieldRef]:
    value = ref.holder[ref.key]
    if type(value) is str:
        yield ref
    elif type(value) is dict and not all(map(_PLAIN_KEY.fullmatch, value)):
        invalid(ref, "an object whose keys hold no bracket or bar")
    elif type(value) in (dict, list):
        for key in value if type(value) is dict else range(len(value)):
            yield from _strings_at(FieldRef(value, key, ref))


TEMPLATE_ARGUMENTS = Either({dict: _TemplateArguments(TextSource.USER)})

TEMPLATE: Mapping[str, Shape] = MappingProxyType(
    {
        "chat_template_kwargs": TEMPLATE_ARGUMENTS,
        **dict.fromkeys(["add_generation_prompt", "continue_final_message", "add_special_tokens"], Flag()),
    }
)
TRUNCATION: Mapping[str, Shape] = MappingProxyType(
    {"truncate_prompt_tokens": Integer(-1), "truncation_side": OneOf("left", "right")}
)
