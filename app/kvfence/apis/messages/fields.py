"""What a request to Anthropic's Messages API may hold."""

import re
from types import MappingProxyType

from kvfence.apis.base import Body
from kvfence.apis.choices import OWN_TEXT, SAMPLING
from kvfence.apis.content import FieldRef, Json, MediaKind, RequestContent, TextSource
from kvfence.apis.omissions import ACCOUNT, OUTSIDE, REPLY_ONLY, STORED, ignored, named, refused
from kvfence.apis.padding import PaddingOptions
from kvfence.apis.parts import DATA
from kvfence.apis.shapes import (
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
from kvfence.apis.template_fields import TEMPLATE_ARGUMENTS
from kvfence.apis.tools import ClientTool, Tools

_OWN_JSON = FreeForm(TextSource.OWN)
_CACHE_CONTROL = Record({"type": Label(32), "ttl": Label(32)})
_CLIENT_TOOL_TYPE = re.compile(r"custom|(bash|text_editor|computer|computer_toolset|browser_toolset|memory|wait)_\d+")

_TOOL_FIELDS = Record(
    {
        **dict.fromkeys(["type", "name", "description"], OWN_TEXT),
        **dict.fromkeys(["input_schema", "input_examples", "configs", "allowed_callers"], _OWN_JSON),
        **dict.fromkeys(["strict", "defer_loading", "eager_input_streaming", "enable_zoom"], Flag()),
        **dict.fromkeys(["display_width_px", "display_height_px", "display_number"], Integer()),
        **dict.fromkeys(["max_characters", "max_wait_seconds"], Integer()),
        "cache_control": _CACHE_CONTROL,
    }
)


def _is_hosted(tool: Json) -> bool:
    """Whether the provider runs the tool. A tool with an `input_schema` is always the client's."""
    return "input_schema" not in tool and not _CLIENT_TOOL_TYPE.fullmatch(tool["type"])


_TOOL = ClientTool(_TOOL_FIELDS, _is_hosted)


def _block(kind: str, *required: str, **fields: Shape) -> Record:
    omitted = ignored(REPLY_ONLY, "parsed_output")
    return typed(kind, {**fields, "cache_control": _CACHE_CONTROL}, required=required, omitted=omitted)


def _text(text_source: TextSource) -> Record:
    return _block("text", "text", text=Text(text_source), citations=_OWN_JSON)


def _blocks(text_source: TextSource, *more: Record | MediaPart) -> Either:
    return Either({str: Text(text_source), list: Parts(tagged("type", _text(text_source), *more, otherwise=OUTSIDE))})


class _SystemText(Either):
    def __init__(self, blocks: Either) -> None:
        super().__init__(blocks.by_type)

    def visit(self, ref: FieldRef, content: RequestContent) -> None:
        first = len(content.passages)
        super().visit(ref, content)
        content.system += [passage for passage in content.passages[first:] if not passage.escaped]


def _sources(kind: MediaKind, *media_types: str) -> list[MediaPart]:
    inline = typed("base64", {"media_type": OneOf(*media_types), "data": DATA}, required=["data"])
    fetched = typed("url", {"url": DATA}, required=["url"])
    return [
        MediaPart(kind, inline, "data", inline=True, takes_id=False),
        MediaPart(kind, fetched, "url", takes_id=False),
    ]


_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_IMAGE_SOURCE = tagged("type", *_sources(MediaKind.IMAGE, *_IMAGE_TYPES), default="base64", otherwise=OUTSIDE)
_IMAGE = _block("image", "source", source=_IMAGE_SOURCE, transformations=FreeForm())

_QUOTED = Text(TextSource.TOOL)
_CITATIONS = Record({"enabled": Flag()})
_DOCUMENT_SOURCE = tagged(
    "type",
    typed("text", {"media_type": OneOf("text/plain"), "data": _QUOTED}, required=["data"]),
    typed("content", {"content": _blocks(TextSource.TOOL, _IMAGE)}, required=["content"]),
    *_sources(MediaKind.FILE, "application/pdf"),
    otherwise=OUTSIDE,
)
_MATERIAL = (
    _IMAGE,
    _block("document", "source", source=_DOCUMENT_SOURCE, title=_QUOTED, context=_QUOTED, citations=_CITATIONS),
    _block("search_result", source=_QUOTED, title=_QUOTED, content=_blocks(TextSource.TOOL), citations=_CITATIONS),
    _block("tool_reference", tool_name=OWN_TEXT, name=OWN_TEXT),
)
_BROWSER_STATE = _block("browser_state", tabs=FreeForm(TextSource.TOOL), state_changes=FreeForm(TextSource.TOOL))
_RESULT = _block(
    "tool_result",
    tool_use_id=OWN_TEXT,
    content=_blocks(TextSource.TOOL, *_MATERIAL, _BROWSER_STATE),
    is_error=Flag(),
    status=Label(32),
    toolset_name=OWN_TEXT,
)
_USE = _block("tool_use", "name", id=OWN_TEXT, name=OWN_TEXT, input=_OWN_JSON, caller=_OWN_JSON, toolset_name=OWN_TEXT)
_CHANGED_TOOL = tagged(
    "type",
    typed("tool_reference", {"name": OWN_TEXT}),
    typed("tool_definition", {"definition": _TOOL}),
    otherwise=OUTSIDE,
)
_TOOL_CHANGES = [_block(kind, tool=_CHANGED_TOOL) for kind in ("tool_addition", "tool_removal")]


def _message(role: str, text_source: TextSource) -> Record:
    content = _blocks(
        text_source,
        *_MATERIAL,
        *_TOOL_CHANGES,
        _USE,
        _RESULT,
        _block("thinking", "thinking", thinking=Text(text_source), signature=DATA),
        _block("redacted_thinking", data=DATA),
        _block(
            "compaction",
            content=Text(text_source),
            encrypted_content=DATA,
            signature=DATA,
            tool_changes=ListOf(tagged("type", *_TOOL_CHANGES)),
        ),
    )
    content = _SystemText(content) if role == "system" else content
    fields = {"role": OneOf(role), "content": content, "clear_at": Label(32), "output_config": _OWN_JSON}
    return Record(fields, required=["content"])


_MESSAGE = tagged(
    "role", _message("user", TextSource.USER), _message("assistant", TextSource.OWN), _message("system", TextSource.OWN)
)
_FORMAT = typed("json_schema", {"schema": _OWN_JSON})
_PROMPT = MappingProxyType(
    {
        "system": _SystemText(_blocks(TextSource.OWN)),
        "messages": ListOf(_MESSAGE, fewest=1),
        "tools": Tools(_TOOL),
        "tool_choice": Record(
            {"type": OneOf("auto", "any", "tool", "none"), "name": OWN_TEXT, "disable_parallel_tool_use": Flag()}
        ),
        "thinking": Record(
            {"type": Label(32), "budget_tokens": Integer(0), "display": Label(32), "block_binding": FreeForm()}
        ),
        "output_config": Record({"effort": OWN_TEXT, "format": _FORMAT, "task_budget": _OWN_JSON}),
        "output_format": _FORMAT,
        **dict.fromkeys(["context_management", "compaction"], _OWN_JSON),
        "cache_control": _CACHE_CONTROL,
        "chat_template_kwargs": TEMPLATE_ARGUMENTS,
    }
)
_OMITTED = MappingProxyType(
    {
        **refused(OUTSIDE, "container", "mcp_servers"),
        **refused(STORED, "thread"),
        **named(STORED, "diagnostics", "resumption", "fallback_credit_token"),
        **named(ACCOUNT, "service_tier", "speed", "billing_policy", "user_profile_id", "workspace_id"),
        **named("it selects models that the allow list does not cover", "fallbacks"),
    }
)

COUNT_BODY = Body(_PROMPT, required=["messages"], omitted=_OMITTED | ignored("it is not counted", "metadata"))
BODY = Body(
    {
        **_PROMPT,
        "max_tokens": Integer(0),
        "stop_sequences": Either({list: SAMPLING["stop"]}),
        "metadata": Record({"user_id": Label()}),
        "inference_geo": Label(64),
        "server_timeout_minutes": Integer(0),
        "stream_options": PaddingOptions(),
        **{name: SAMPLING[name] for name in ("temperature", "top_p", "top_k", "min_tokens", "stream", "watermarking")},
    },
    required=["messages", "max_tokens"],
    omitted=_OMITTED,
)
