"""OpenAI's chat completions."""

from collections.abc import Iterator

from kvfence.protocol.added_text import described_with, prefixed, refuse_around_added_text, refuse_own_system_turns
from kvfence.protocol.api import Body
from kvfence.protocol.choices import ENDINGS, NAMED_SCHEMA, OWN_TEXT, SAMPLING, ChoicesApi
from kvfence.protocol.reading import Json, Voice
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
from kvfence.protocol.turns import OUTSIDE, final_question
from kvfence.protocol.unsafe import UNSAFE

_REASONING = ("reasoning", "reasoning_content")
_SHARED_MEDIA = {"content_hash": "it can name media that another tenant sent"}
_DATA = Label(INT64)


def _media(kind: str, source: str, fields: dict[str, Shape], inline: bool = False) -> MediaPart:
    holder = Record({source: _DATA, **fields}, required=[source], refused=_SHARED_MEDIA)
    # The client's `uuid` is left out: the gateway sets one of its own.
    part = typed(kind, {kind: holder}, required=[kind], ignored=["uuid"], refused=_SHARED_MEDIA)
    return MediaPart(part, kind, source, inline=inline)


def _content(voice: Voice) -> Shape:
    text = Text(voice)
    part = tagged(
        "type",
        typed("text", {"text": text}, required=["text"]),
        typed("refusal", {"refusal": text}, required=["refusal"]),
        typed("thinking", {"thinking": text, "closed": Flag()}, required=["thinking"]),
        _media("image_url", "url", {"detail": Label(16)}),
        _media("audio_url", "url", {}),
        _media("video_url", "url", {}),
        _media("input_audio", "data", {"format": Label(16)}, inline=True),
        otherwise=OUTSIDE,
    )
    return Either({str: text, list: Parts(part)})


def _message(roles: OneOf, voice: Voice, **fields: Shape) -> Record:
    fields = {"role": roles, "name": Text(voice), "content": _content(voice), **fields}
    return Record(fields, required=["content"], nullable=["content"] if voice is Voice.TOOL else [])


_ARGUMENTS = Either({str: Text(Voice.OWN, escaped=True), dict: FreeForm(Voice.OWN)})
_FUNCTION_CALL = Record({"name": OWN_TEXT, "arguments": _ARGUMENTS}, required=["name"], ignored=["parsed_arguments"])
_TOOL_CALL = tagged(
    "type",
    typed("function", {"id": OWN_TEXT, "function": _FUNCTION_CALL}, required=["function"], ignored=["index"]),
    typed("custom", {"id": OWN_TEXT, "custom": Record({"name": OWN_TEXT, "input": OWN_TEXT})}, ignored=["index"]),
    default="function",
)
_ASSISTANT = Record(
    {
        "role": OneOf("assistant"),
        "name": OWN_TEXT,
        **dict.fromkeys(_REASONING, OWN_TEXT),
        "content": _content(Voice.OWN),
        "refusal": OWN_TEXT,
        "tool_calls": ListOf(_TOOL_CALL),
        "function_call": _FUNCTION_CALL,
    },
    nullable=["content"],
    ignored=["annotations", "parsed"],
)
_MESSAGE = tagged(
    "role",
    _message(OneOf("system", "developer"), Voice.OWN),
    _message(OneOf("user"), Voice.USER),
    _ASSISTANT,
    _message(OneOf("tool", "function"), Voice.TOOL, tool_call_id=OWN_TEXT),
)

_FUNCTION = Record(
    {"name": OWN_TEXT, "description": OWN_TEXT, "parameters": NAMED_SCHEMA["schema"], "strict": Flag()},
    required=["name"],
)
_TOOL = tagged(
    "type",
    typed("function", {"function": _FUNCTION}, required=["function"]),
    typed("custom", {"custom": Either({dict: FreeForm(Voice.OWN)})}, required=["custom"]),
    default="function",
)
_NAME = Record({"name": OWN_TEXT}, required=["name"])
_TOOL_CHOICE = tagged(
    "type",
    typed("function", {"function": _NAME}, required=["function"]),
    typed("custom", {"custom": _NAME}, required=["custom"]),
    typed("allowed_tools", {"allowed_tools": FreeForm(Voice.OWN)}),
    default="function",
)


class ThinkingSwitch(Record):
    """Of the template's arguments, only the one that turns reasoning on or off."""

    def __init__(self) -> None:
        super().__init__({"enable_thinking": Flag()})

    def why_refused(self, name: str) -> str:
        return UNSAFE["chat_template_kwargs"]


class Chat(ChoicesApi):
    route = "/v1/chat/completions"
    summary = "Create a chat completion"
    chunk_object = "chat.completion.chunk"
    answer_object = "chat.completion"
    body = Body(
        {
            "messages": ListOf(_MESSAGE, fewest=1),
            "tools": ListOf(_TOOL),
            "tool_choice": Either({str: OneOf("none", "auto", "required"), dict: _TOOL_CHOICE}),
            "parallel_tool_calls": Flag(),
            "functions": ListOf(_FUNCTION),
            "function_call": Either({str: OneOf("none", "auto"), dict: _NAME}),
            "max_completion_tokens": Integer(0),
            "logprobs": Flag(),
            "top_logprobs": Integer(-1, 1024),
            "reasoning_effort": OWN_TEXT,
            "verbosity": OWN_TEXT,
            "chat_template_kwargs": ThinkingSwitch(),
            **SAMPLING,
        },
        required=["messages"],
        # They ask the provider to keep the exchange, in an account that all tenants share.
        ignored=["store", "metadata"],
    )

    def pin(self, body: Json, system_prompt: str) -> None:
        refuse_own_system_turns(body["messages"], "messages")
        refuse_around_added_text(body)
        body["messages"] = [{"role": "system", "content": system_prompt}, *body["messages"]]

    def mark(self, sent: Json, marker: str) -> None:
        refuse_around_added_text(sent)
        first, *rest = sent["messages"]
        if first["role"] not in ("system", "developer"):
            first, rest = {"role": "system", "content": ""}, sent["messages"]
        sent["messages"] = [{**first, "content": prefixed(first["content"], marker)}, *rest]
        if tools := sent.get("tools"):
            kind = "function" if "function" in tools[0] else "custom"
            sent["tools"] = [{**tools[0], kind: described_with(marker, tools[0][kind])}, *tools[1:]]
        if functions := sent.get("functions"):
            sent["functions"] = [described_with(marker, functions[0]), *functions[1:]]

    def question(self, body: Json) -> tuple[str, Json] | None:
        return final_question(body, "messages")

    def smallest_request(self, prompt: str) -> Json:
        return {"messages": [{"role": "user", "content": prompt}], "max_tokens": 1, "temperature": 0}

    def spoken(self, answer: Json) -> list[str]:
        texts = []
        for choice in answer["choices"]:
            message = choice["message"]
            texts += [message.get(field) for field in ("content", "refusal", *_REASONING)]
            for call in (message.get("function_call"), *map(_called, message.get("tool_calls") or ())):
                texts += (call or {}).values()
        return [text if type(text) is str else str(text) for text in texts if text]

    def whole_choice(self, summed: Json) -> Json:
        message = {"role": "assistant", "content": None, **(summed.pop("delta", None) or {})}
        for call in message.get("tool_calls") or ():
            call.pop("index", None)
            message["content"] = message["content"] or None
        return {"index": 0, "message": message, "logprobs": None, **summed}

    def chunks_of(self, choice: Json) -> Iterator[Json]:
        rest = {name: value for name, value in choice.items() if name not in ("message", *ENDINGS)}
        blank = {"index": choice.get("index", 0), "finish_reason": None}
        said = {name: value for name, value in choice["message"].items() if value not in (None, [])}
        calls = said.pop("tool_calls", None) or ()
        yield {**blank, "delta": {name: said.pop(name) for name in ("role", *_REASONING) if name in said}}
        yield {**blank, **rest, "delta": said}
        for index, call in enumerate(calls):
            yield {**blank, "delta": {"tool_calls": [{**call, "index": index}]}}
        yield {**blank, "delta": {}, **{name: choice[name] for name in ENDINGS if name in choice}}


def _called(tool_call: Json) -> Json | None:
    return tool_call.get("function") or tool_call.get("custom")
