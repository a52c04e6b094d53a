"""What a request to OpenAI's chat completions may hold."""

from kvfence.apis.added_text import REASONING
from kvfence.apis.base import Body
from kvfence.apis.choices import NAMED_SCHEMA, OWN_TEXT, SAMPLING
from kvfence.apis.content import FieldRef, MediaKind, RequestContent, TextSource
from kvfence.apis.omissions import ACCOUNT, GATEWAYS_MEDIA_ID, OUTSIDE, REPLY_ONLY, STORED, ignored, named, refused
from kvfence.apis.parts import DATA, INLINE_FILE, INPUT_IMAGE, openai_part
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
    Tagged,
    Text,
    tagged,
    typed,
)
from kvfence.apis.template_fields import TEMPLATE, Variables
from kvfence.apis.tools import ClientTool, Tools

_SHARED_MEDIA = refused("it can name media that another tenant sent", "content_hash")
_UNCHECKED_PART = "the gateway carries only text, and media or files that it can check and fence"


def _media(kind: str, source: str, fields: dict[str, Shape], inline: bool = False) -> MediaPart:
    holder = Record({source: DATA, **fields}, required=[source], omitted=_SHARED_MEDIA)
    part = openai_part(kind, {kind: holder}, required=[kind], omitted=GATEWAYS_MEDIA_ID | _SHARED_MEDIA)
    return MediaPart(
        MediaKind.IMAGE if kind == "image_url" else MediaKind.RECORDING, part, f"{kind}.{source}", inline=inline
    )


class _Part(Tagged):
    """vLLM also takes media in a short form, with no `type` or with the URL as a plain string."""

    def visit(self, ref: FieldRef, content: RequestContent) -> None:
        part = ref.holder[ref.key]
        for kind in ("image_url", "audio_url", "video_url"):
            if kind in part and part.setdefault("type", kind) == kind and type(part[kind]) is str:
                part[kind] = {"url": part[kind]}
        super().visit(ref, content)


def content(text_source: TextSource) -> Shape:
    text = Text(text_source)
    kinds = tagged(
        "type",
        *[openai_part(kind, {"text": text}, required=["text"]) for kind in ("text", "input_text", "output_text")],
        typed("refusal", {"refusal": text}, required=["refusal"]),
        typed("thinking", {"thinking": text, "closed": Flag()}, required=["thinking"]),
        typed("tool_reference", {"name": text}),
        _media("image_url", "url", {"detail": Label(16)}),
        _media("audio_url", "url", {}),
        _media("video_url", "url", {}),
        _media("input_audio", "data", {"format": Label(16)}, inline=True),
        INPUT_IMAGE,
        MediaPart(MediaKind.FILE, openai_part("file", {"file": INLINE_FILE}, required=["file"]), "file.file_data"),
    ).kinds
    return Either({str: text, list: Parts(Either({dict: _Part("type", kinds, otherwise=_UNCHECKED_PART), str: text}))})


_FUNCTION = Record(
    {
        **dict.fromkeys(["name", "description"], OWN_TEXT),
        "parameters": NAMED_SCHEMA["schema"],
        **dict.fromkeys(["strict", "defer_loading"], Flag()),
    },
    required=["name"],
)
_TOOL = tagged(
    "type",
    typed("function", {"function": _FUNCTION, "defer_loading": Flag()}, required=["function"]),
    typed("custom", {"custom": Either({dict: FreeForm(TextSource.OWN)})}, required=["custom"]),
    default="function",
)
TOOLS = Tools(ClientTool(_TOOL, lambda tool: _TOOL.kinds.keys().isdisjoint([tool["type"], *tool])))
_NAME = Record({"name": OWN_TEXT}, required=["name"])
_TOOL_CHOICE = tagged(
    "type",
    typed("function", {"function": _NAME}, required=["function"]),
    typed("custom", {"custom": _NAME}, required=["custom"]),
    typed("allowed_tools", {"allowed_tools": FreeForm(TextSource.OWN)}),
    default="function",
)

_SDK_FIELDS = ignored(REPLY_ONLY, "parsed_arguments", "index", "annotations", "parsed")
_HARMONY = named(
    "vLLM accepts it in a message, and does not render it", "author", "channel", "recipient", "content_type"
)
_ARGUMENTS = Either({str: Text(TextSource.OWN, escaped=True), dict: FreeForm(TextSource.OWN)})
_FUNCTION_CALL = Record({"name": OWN_TEXT, "arguments": _ARGUMENTS}, required=["name"], omitted=_SDK_FIELDS)
_TOOL_CALL = tagged(
    "type",
    typed("function", {"id": OWN_TEXT, "function": _FUNCTION_CALL}, required=["function"], omitted=_SDK_FIELDS),
    typed("custom", {"id": OWN_TEXT, "custom": Record({"name": OWN_TEXT, "input": OWN_TEXT})}, omitted=_SDK_FIELDS),
    default="function",
)


def _message(roles: OneOf, text_source: TextSource, needs_content: bool = True, may_be_null: bool = False) -> Record:
    """vLLM takes each of these fields in a turn of any role."""
    fields = {
        "role": roles,
        **dict.fromkeys(["name", *REASONING], Text(text_source)),
        "content": content(text_source),
        "refusal": Text(text_source),
        "tool_calls": ListOf(_TOOL_CALL),
        "function_call": _FUNCTION_CALL,
        **dict.fromkeys(["tool_call_id", "task"], OWN_TEXT),
        "tools": TOOLS,
    }
    omitted = _SDK_FIELDS | refused(STORED, "audio") | _HARMONY
    return Record(fields, ["content"] * needs_content, ["content"] * may_be_null, omitted)


MESSAGES = ListOf(
    tagged(
        "role",
        _message(OneOf("system", "developer"), TextSource.OWN),
        _message(OneOf("user"), TextSource.USER),
        _message(OneOf("assistant"), TextSource.OWN, needs_content=False, may_be_null=True),
        _message(OneOf("tool", "function"), TextSource.TOOL, may_be_null=True),
    ),
    fewest=1,
)
_AUDIO_VOICE = Either({str: Label(), dict: Record({}, omitted=refused(STORED, "id"))})
DOCUMENTS = Either({list: Variables(TextSource.TOOL)})

BODY = Body(
    {
        "documents": DOCUMENTS,
        "messages": MESSAGES,
        "tools": TOOLS,
        "tool_choice": Either({str: OneOf("none", "auto", "required"), dict: _TOOL_CHOICE}),
        "parallel_tool_calls": Flag(),
        "functions": ListOf(_FUNCTION),
        "function_call": Either({str: OneOf("none", "auto"), dict: _NAME}),
        "max_completion_tokens": Integer(0),
        "logprobs": Flag(),
        "top_logprobs": Integer(-1, 1024),
        "reasoning_effort": OWN_TEXT,
        "verbosity": OWN_TEXT,
        "prediction": typed("content", {"content": content(TextSource.OWN)}),
        "modalities": ListOf(Label(16), most=8),
        "audio": Record({"format": Label(16), "voice": _AUDIO_VOICE}),
        "moderation": FreeForm(),
        **TEMPLATE,
        **SAMPLING,
    },
    required=["messages"],
    omitted={
        **ignored("it asks the provider to keep the exchange, in an account that tenants share", "store", "metadata"),
        **named(ACCOUNT, "service_tier", "prompt_cache_options", "prompt_cache_retention"),
        **named(OUTSIDE, "web_search_options"),
    },
)
