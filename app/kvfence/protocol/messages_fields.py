"""What a request to Anthropic's Messages API may hold."""

from types import MappingProxyType

from kvfence.protocol.api import Body
from kvfence.protocol.chat import ThinkingSwitch
from kvfence.protocol.choices import OWN_TEXT, SAMPLING
from kvfence.protocol.reading import Reading, Spot, Voice
from kvfence.protocol.shapes import (
    INT64,
    Either,
    Flag,
    FreeForm,
    Integer,
    Label,
    ListOf,
    MediaPart,
    OneOf,
    Parts,
    Record,
    Shape,
    Text,
    tagged,
    typed,
)
from kvfence.protocol.turns import OUTSIDE

_DATA = Label(INT64)
_CACHE_CONTROL = Record({"type": Label(32), "ttl": Label(32)})


def _block(kind: str, fields: dict[str, Shape], *required: str, ignored: tuple[str, ...] = ()) -> Record:
    return typed(kind, {**fields, "cache_control": _CACHE_CONTROL}, required=required, ignored=ignored)


class _Image(MediaPart):
    """Its source is inline data or a URL."""

    def __init__(self) -> None:
        inline = typed(
            "base64",
            {"media_type": OneOf("image/jpeg", "image/png", "image/gif", "image/webp"), "data": _DATA},
            required=["data"],
        )
        source = tagged("type", inline, typed("url", {"url": _DATA}, required=["url"]), otherwise=OUTSIDE)
        super().__init__(_block("image", {"source": source}, "source"), "source", "url")
        self._inline = MediaPart(self.record, "source", "data", inline=True)

    def visit(self, spot: Spot, reading: Reading) -> None:
        source = spot.holder[spot.key].get("source")
        if isinstance(source, dict) and source.get("type") == "base64":
            return self._inline.visit(spot, reading)
        super().visit(spot, reading)


def _content(voice: Voice, *more: Record | MediaPart) -> Shape:
    text = _block("text", {"text": Text(voice)}, "text", ignored=("citations", "parsed_output"))
    return Either({str: Text(voice), list: Parts(tagged("type", text, *more, otherwise=OUTSIDE))})


_RESULT = _content(Voice.TOOL, _Image(), _block("tool_reference", {"tool_name": OWN_TEXT}))
_USER = _content(
    Voice.USER, _Image(), _block("tool_result", {"tool_use_id": OWN_TEXT, "content": _RESULT, "is_error": Flag()})
)
_ASSISTANT = _content(
    Voice.OWN,
    _block("thinking", {"thinking": OWN_TEXT, "signature": _DATA}, "thinking"),
    _block("redacted_thinking", {"data": _DATA}),
    _block("tool_use", {"id": OWN_TEXT, "name": OWN_TEXT, "input": FreeForm(Voice.OWN)}, "name", ignored=("caller",)),
)
_CONTENTS = {"user": _USER, "assistant": _ASSISTANT, "system": _content(Voice.OWN)}
_MESSAGE = tagged(
    "role",
    *[Record({"role": OneOf(role), "content": content}, required=["content"]) for role, content in _CONTENTS.items()],
)
_TOOL_FIELDS: dict[str, Shape] = {
    **dict.fromkeys(["name", "description"], OWN_TEXT),
    **dict.fromkeys(["input_schema", "input_examples"], FreeForm(Voice.OWN)),
    **dict.fromkeys(["strict", "defer_loading", "eager_input_streaming"], Flag()),
}
_PROMPT = MappingProxyType(
    {
        "system": _content(Voice.OWN),
        "messages": ListOf(_MESSAGE, fewest=1),
        "tools": ListOf(tagged("type", _block("custom", _TOOL_FIELDS, "name"), default="custom", otherwise=OUTSIDE)),
        "tool_choice": Record(
            {"type": OneOf("auto", "any", "tool", "none"), "name": OWN_TEXT, "disable_parallel_tool_use": Flag()}
        ),
        "thinking": Record({"type": Label(32), "budget_tokens": Integer(0), "display": Label(32)}),
        "output_config": Record({"effort": OWN_TEXT, "format": typed("json_schema", {"schema": FreeForm(Voice.OWN)})}),
        "cache_control": _CACHE_CONTROL,
        "chat_template_kwargs": ThinkingSwitch(),
    }
)
_REFUSED = MappingProxyType(dict.fromkeys(["container", "mcp_servers"], OUTSIDE))

COUNT_BODY = Body(_PROMPT, required=["messages"], ignored=["metadata"], refused=_REFUSED)
BODY = Body(
    {
        **_PROMPT,
        "max_tokens": Integer(0),
        "stop_sequences": ListOf(Label(), most=1024),
        "metadata": Record({"user_id": Label()}),
        **{name: SAMPLING[name] for name in ("temperature", "top_p", "top_k", "stream")},
    },
    required=["messages", "max_tokens"],
    refused=_REFUSED,
)
