"""What a request to OpenAI's Responses API may hold."""

from kvfence.protocol.api import Body
from kvfence.protocol.chat import ThinkingSwitch
from kvfence.protocol.choices import NAMED_SCHEMA, OWN_TEXT, SAMPLING
from kvfence.protocol.reading import Voice
from kvfence.protocol.shapes import (
    INT64,
    Either,
    Flag,
    FreeForm,
    Integer,
    Label,
    ListOf,
    MediaPart,
    Off,
    OneOf,
    Parts,
    Record,
    Shape,
    Tagged,
    Text,
    tagged,
    typed,
)
from kvfence.protocol.turns import OUTSIDE, STORED

_WHOLE_INPUT = (
    "the engine's store of responses has no owner check, so nothing is kept there; send the whole input each time"
)
_ITEM: dict[str, Shape] = {"id": OWN_TEXT, "status": Label(32)}
_SAMPLING_NAMES = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "stop", "stop_token_ids", "ignore_eos", "logit_bias"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "structured_outputs", "include_reasoning"),
    *("skip_special_tokens", "include_stop_str_in_output", "stream", "user", "safety_identifier"),
)


def _content(voice: Voice) -> Shape:
    text = Text(voice)
    image = typed(
        "input_image",
        {"image_url": Label(INT64), "detail": Label(16)},
        required=["image_url"],
        ignored=["uuid"],
        refused={"file_id": STORED},
    )
    part = tagged(
        "type",
        typed("input_text", {"text": text}, required=["text"]),
        typed(
            "output_text",
            {"text": text, "annotations": ListOf(FreeForm(voice))},
            required=["text"],
            ignored=["logprobs", "parsed"],
        ),
        typed("refusal", {"refusal": text}, required=["refusal"]),
        MediaPart(image, "image_url"),
        otherwise=OUTSIDE,
    )
    return Either({str: text, list: Parts(part)})


def _message(roles: OneOf, voice: Voice) -> Record:
    return typed(
        "message", {"role": roles, "content": _content(voice), "phase": OWN_TEXT, **_ITEM}, required=["content"]
    )


def _call(kind: str, **fields: Shape) -> Record:
    names = {"call_id": OWN_TEXT, "name": OWN_TEXT, "namespace": OWN_TEXT}
    return typed(kind, {**names, **fields, **_ITEM}, required=["call_id"], ignored=["parsed_arguments"])


def _thoughts(kind: str) -> Shape:
    return Parts(typed(kind, {"text": OWN_TEXT}, required=["text"]))


_REASONING = {
    "summary": _thoughts("summary_text"),
    "content": _thoughts("reasoning_text"),
    "encrypted_content": Label(INT64),
}
_INPUT_ITEM = Tagged(
    "type",
    {
        "message": tagged(
            "role",
            _message(OneOf("system", "developer", "assistant"), Voice.OWN),
            _message(OneOf("user"), Voice.USER),
        ),
        "reasoning": typed("reasoning", {**_REASONING, **_ITEM}),
        "function_call": _call("function_call", arguments=Text(Voice.OWN, escaped=True)),
        "custom_tool_call": _call("custom_tool_call", input=OWN_TEXT),
        **{
            kind: _call(kind, output=_content(Voice.TOOL))
            for kind in ("function_call_output", "custom_tool_call_output")
        },
    },
    default="message",
    otherwise=OUTSIDE,
)

_NAMED: dict[str, Shape] = {"name": OWN_TEXT, "description": OWN_TEXT}
_CLIENT_TOOLS = (
    typed(
        "function",
        {**_NAMED, "parameters": FreeForm(Voice.OWN), "strict": Flag()},
        required=["name"],
        nullable=["parameters", "strict"],
    ),
    typed("custom", {**_NAMED, "format": FreeForm(Voice.OWN)}, required=["name"]),
)
_NAMESPACE = typed("namespace", {**_NAMED, "tools": ListOf(tagged("type", *_CLIENT_TOOLS, otherwise=OUTSIDE))})
_CHOSEN = [typed(kind, {"name": OWN_TEXT}, required=["name"]) for kind in ("function", "custom")]
_ALLOWED = typed(
    "allowed_tools", {"mode": OneOf("auto", "required"), "tools": ListOf(tagged("type", *_CHOSEN, otherwise=OUTSIDE))}
)
_FORMAT = tagged("type", typed("text", {}), typed("json_object", {}), typed("json_schema", NAMED_SCHEMA))

BODY = Body(
    {
        "instructions": OWN_TEXT,
        "input": Either({str: Text(Voice.USER), list: ListOf(_INPUT_ITEM, fewest=1)}),
        "tools": ListOf(tagged("type", *_CLIENT_TOOLS, _NAMESPACE, otherwise=OUTSIDE)),
        "tool_choice": Either(
            {str: OneOf("none", "auto", "required"), dict: tagged("type", *_CHOSEN, _ALLOWED, otherwise=OUTSIDE)}
        ),
        "parallel_tool_calls": Flag(),
        "text": Record({"format": _FORMAT, "verbosity": OWN_TEXT}),
        "reasoning": Record({"effort": OWN_TEXT, "summary": OWN_TEXT}),
        "max_output_tokens": Integer(1),
        "top_logprobs": Integer(0, 1024),
        "include": ListOf(Label(128), most=32),
        "truncation": OneOf("auto", "disabled"),
        "background": Off("it leaves the response in a store that all tenants share"),
        "chat_template_kwargs": ThinkingSwitch(),
        **{name: SAMPLING[name] for name in _SAMPLING_NAMES},
    },
    required=["input"],
    ignored=["store", "metadata", "stream_options"],
    refused={"previous_response_id": _WHOLE_INPUT, "conversation": _WHOLE_INPUT, "prompt": STORED},
)
