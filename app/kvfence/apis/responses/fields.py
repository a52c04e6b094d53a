"""What a request to OpenAI's Responses API may hold."""

from kvfence.apis.base import Body
from kvfence.apis.choices import NAMED_SCHEMA, OWN_TEXT, SAMPLING
from kvfence.apis.content import FieldRef, Json, MediaKind, RequestContent, TextSource
from kvfence.apis.omissions import ACCOUNT, GATEWAYS_MEDIA_ID, OUTSIDE, REPLY_ONLY, STORED, ignored, named, refused
from kvfence.apis.padding import PaddingOptions
from kvfence.apis.parts import DATA, INLINE_FILE, INPUT_IMAGE, NO_FILE_ID, openai_part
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
from kvfence.apis.template_fields import TEMPLATE_ARGUMENTS
from kvfence.apis.tools import ClientTool, Tools
from kvfence.errors import BadRequestError

_WHOLE_INPUT = (
    "the engine's store of responses has no owner check, so nothing is kept there; send the whole input each time"
)
_SAMPLING_NAMES = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "stop", "stop_token_ids", "ignore_eos", "logit_bias"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "structured_outputs", "include_reasoning"),
    *("skip_special_tokens", "include_stop_str_in_output", "stream", "user", "safety_identifier", "watermarking"),
    *("min_tokens", "spaces_between_special_tokens", "thinking_token_budget"),
)
_OWN_JSON = FreeForm(TextSource.OWN)
_SDK_FIELDS = ignored(REPLY_ONLY, "parsed_arguments", "created_by")

_CALLERS: dict[str, Shape] = {"allowed_callers": ListOf(Label(64), most=16)}
_NAMED: dict[str, Shape] = {"name": OWN_TEXT, "description": OWN_TEXT}
_DEFINED: dict[str, Shape] = {**_NAMED, **_CALLERS, "async": Flag(), "defer_loading": Flag()}
_DEFINED_TOOLS = (
    typed(
        "function",
        {**_DEFINED, "parameters": _OWN_JSON, "output_schema": _OWN_JSON, "strict": Flag()},
        required=["name"],
        nullable=["parameters", "strict"],
    ),
    typed("custom", {**_DEFINED, "format": _OWN_JSON}, required=["name"]),
)
_LOCAL = typed("local", {"skills": _OWN_JSON})
_CLIENT_TOOL = tagged(
    "type",
    *_DEFINED_TOOLS,
    typed("namespace", {**_NAMED, "tools": ListOf(tagged("type", *_DEFINED_TOOLS, otherwise=OUTSIDE))}),
    typed("tool_search", {"execution": Label(16), "description": OWN_TEXT, "parameters": _OWN_JSON}),
    typed("shell", {**_CALLERS, "environment": tagged("type", _LOCAL, otherwise=OUTSIDE)}),
    typed("apply_patch", _CALLERS),
    typed("local_shell", {}),
    typed("computer", {}),
    typed("computer_use_preview", {"display_width": Integer(), "display_height": Integer(), "environment": OWN_TEXT}),
)


def _is_hosted_kind(tool: Json) -> bool:
    return tool["type"] not in _CLIENT_TOOL.kinds


def _is_hosted(tool: Json) -> bool:
    """Whether the provider runs the tool. `tool_search` and `shell` can run on either side, and state which."""
    if tool["type"] == "tool_search":
        return tool.get("execution") != "client"
    if tool["type"] == "shell" and type(tool.get("environment")) is dict:
        return bool(tool["environment"].get("type") != "local")
    return _is_hosted_kind(tool) and "name" not in tool  # A named tool is a client tool with a misspelt type.


_TOOLS = Tools(ClientTool(_CLIENT_TOOL, _is_hosted))
_CHOSEN = Record({"type": OneOf(*_CLIENT_TOOL.kinds, "computer_use"), "name": OWN_TEXT, "namespace": OWN_TEXT})
_ALLOWED = typed(
    "allowed_tools", {"mode": OneOf("auto", "required"), "tools": Tools(ClientTool(_CHOSEN, _is_hosted_kind))}
)

_FILE = openai_part("input_file", {**INLINE_FILE.fields, "file_url": DATA, "detail": Label(16)}, omitted=NO_FILE_ID)
_AUDIO = openai_part("input_audio", {"audio_url": DATA, "format": FreeForm()}, omitted=GATEWAYS_MEDIA_ID | NO_FILE_ID)
_SCREENSHOT = typed("computer_screenshot", {"image_url": DATA, "detail": Label(16)}, omitted=NO_FILE_ID)


def _content(text_source: TextSource) -> Shape:
    text = Text(text_source)
    part = tagged(
        "type",
        openai_part("input_text", {"text": text}, required=["text"]),
        typed(
            "output_text",
            {"text": text, "annotations": ListOf(FreeForm(text_source))},
            required=["text"],
            omitted=ignored(REPLY_ONLY, "logprobs", "parsed"),
        ),
        typed("refusal", {"refusal": text}, required=["refusal"]),
        INPUT_IMAGE,
        MediaPart(MediaKind.RECORDING, _AUDIO, "audio_url"),
        MediaPart(MediaKind.FILE, _FILE, "file_data", "file_url"),
        otherwise=OUTSIDE,
    )
    return Either({str: text, list: Parts(part)})


def _item(kind: str, *required: str, **fields: Shape) -> Record:
    return typed(kind, {**fields, "id": OWN_TEXT, "status": Label(32)}, required=required, omitted=_SDK_FIELDS)


def _message(roles: OneOf, text_source: TextSource) -> Record:
    return _item("message", "content", role=roles, content=_content(text_source), phase=OWN_TEXT)


def _call(kind: str, **fields: Shape) -> Record:
    names = {**dict.fromkeys(["call_id", "name", "namespace"], OWN_TEXT), "caller": _OWN_JSON, "async": Flag()}
    return _item(kind, **names, **fields)


def _parts(kind: str) -> Shape:
    return Parts(typed(kind, {"text": OWN_TEXT}, required=["text"]))


_RESULT = Text(TextSource.TOOL)
_OTHER_ITEMS = tagged(
    "type",
    _item("reasoning", summary=_parts("summary_text"), content=_parts("reasoning_text"), encrypted_content=DATA),
    _item("compaction", encrypted_content=DATA),
    _item("compaction_trigger"),
    _item("reasoning_deadline", deadline=OWN_TEXT, reason=OWN_TEXT),
    _item("current_time_reminder", current_time=OWN_TEXT),
    _item("additional_tools", "role", role=OneOf("developer"), tools=_TOOLS),
    _call("function_call", arguments=Text(TextSource.OWN, escaped=True)),
    _call("function_call_output", output=_content(TextSource.TOOL)),
    _call("custom_tool_call", input=OWN_TEXT),
    _call("custom_tool_call_output", output=_content(TextSource.TOOL)),
    _call("tool_search_call", arguments=_OWN_JSON, execution=Label(16)),
    _call("tool_search_output", tools=_TOOLS, execution=Label(16)),
    _call("shell_call", action=_OWN_JSON, environment=tagged("type", _LOCAL, otherwise=OUTSIDE)),
    _call(
        "shell_call_output",
        output=ListOf(Record({"stdout": _RESULT, "stderr": _RESULT, "outcome": _OWN_JSON}, omitted=_SDK_FIELDS)),
        max_output_length=Integer(),
    ),
    _call("local_shell_call", action=_OWN_JSON),
    _call("local_shell_call_output", output=_RESULT),
    _call("apply_patch_call", operation=_OWN_JSON),
    _call("apply_patch_call_output", output=_RESULT),
    _call("computer_call", action=_OWN_JSON, actions=_OWN_JSON, pending_safety_checks=_OWN_JSON),
    _call(
        "computer_call_output",
        output=MediaPart(MediaKind.IMAGE, _SCREENSHOT, "image_url", takes_id=False),
        acknowledged_safety_checks=_OWN_JSON,
    ),
)
_MESSAGE = tagged(
    "role",
    _message(OneOf("system", "developer", "assistant"), TextSource.OWN),
    _message(OneOf("user"), TextSource.USER),
)


def _is_reference(item: Json) -> bool:
    """A reference may leave out its type, as a message may."""
    kind = item.get("type")
    return kind == "item_reference" or (kind is None and "id" in item and item.keys() <= {"id", "type"})


class _InputItem(Tagged):
    def visit(self, ref: FieldRef, content: RequestContent) -> None:
        """Clients send references when they believe that responses are stored, so leaving one out is no remedy."""
        item = ref.holder[ref.key]
        if type(item) is dict and _is_reference(item):
            path = f"{ref.path}.type=item_reference"
            remedy = "Set `store: false` in the client, so that it sends each item whole."
            raise BadRequestError("field_refused", f"'{path}' is refused: no responses are stored. {remedy}", path)
        super().visit(ref, content)


_INPUT_ITEM = _InputItem("type", {"message": _MESSAGE, **_OTHER_ITEMS.kinds}, default="message", otherwise=OUTSIDE)

_FORMAT = tagged("type", typed("text", {}), typed("json_object", {}), typed("json_schema", NAMED_SCHEMA))
_REASONING = Record(
    dict.fromkeys(["effort", "summary", "generate_summary", "context", "mode"], OWN_TEXT),
    omitted=named("it asks the provider to keep reasoning, in an account that tenants share", "experimental"),
)

BODY = Body(
    {
        "instructions": OWN_TEXT,
        "input": Either({str: Text(TextSource.USER), list: ListOf(_INPUT_ITEM, fewest=1)}),
        "tools": _TOOLS,
        "tool_choice": Either(
            {str: OneOf("none", "auto", "required"), dict: tagged("type", _CHOSEN, _ALLOWED, otherwise=OUTSIDE)}
        ),
        "parallel_tool_calls": Flag(),
        "max_tool_calls": Integer(0),
        "text": Record({"format": _FORMAT, "verbosity": OWN_TEXT}),
        "reasoning": _REASONING,
        "max_output_tokens": Integer(1),
        "top_logprobs": Integer(-1, 1024),
        "include": ListOf(Label(128), most=32),
        "truncation": OneOf("auto", "disabled"),
        "chat_template_kwargs": TEMPLATE_ARGUMENTS,
        "enable_response_messages": Flag(),
        "stream_options": PaddingOptions(),
        **dict.fromkeys(["metadata", "moderation", "context_management", "image"], FreeForm()),
        **{name: SAMPLING[name] for name in _SAMPLING_NAMES},
    },
    required=["input"],
    omitted={
        **ignored("the engine always gets `store: false`", "store"),
        **named(ACCOUNT, "service_tier", "prompt_cache_options", "prompt_cache_retention"),
        **named(ACCOUNT, "access_programs", "storage_routing"),
        **refused("it leaves the response in a store that all tenants share", "background", "background_options"),
        **refused(_WHOLE_INPUT, "previous_response_id", "conversation"),
        **refused(STORED, "prompt"),
        **refused("it replaces the prompt that the gateway checked", "previous_input_messages"),
    },
)
