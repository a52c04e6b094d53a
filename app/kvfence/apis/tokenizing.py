"""vLLM's tokenize and detokenize routes. They show the prompt, so the gateway adds nothing to it."""

from kvfence.apis.base import Body, Usage, VerbatimApi
from kvfence.apis.chat.api import Chat
from kvfence.apis.chat.fields import DOCUMENTS, MESSAGES, TOOLS
from kvfence.apis.choices import OWN_TEXT, SAMPLING
from kvfence.apis.content import Json, TextSource
from kvfence.apis.prompts import TokenIds
from kvfence.apis.shapes import Flag, Text
from kvfence.apis.template_fields import TEMPLATE


class _Tokenizing(VerbatimApi):
    fills_cache = False

    @property
    def fenced_as(self) -> str:
        return Chat.route

    def usage(self, answer: Json) -> Usage:
        return Usage(0, 0)


class Tokenize(_Tokenizing):
    route = "/tokenize"
    summary = "Turn a prompt or a conversation into token ids"
    body = Body(
        {
            "prompt": Text(TextSource.RAW),
            "messages": MESSAGES,
            "tools": TOOLS,
            "documents": DOCUMENTS,
            "reasoning_effort": OWN_TEXT,
            "response_format": SAMPLING["response_format"],
            "return_token_strs": Flag(),
            **TEMPLATE,
        },
        required=[],
        needs_model=False,
    )

    def is_complete(self, answer: Json, sent: Json) -> bool:
        return type(answer["tokens"]) is list


class Detokenize(_Tokenizing):
    route = "/detokenize"
    summary = "Turn token ids into text"
    body = Body({"tokens": TokenIds(in_prompt=True)}, required=["tokens"], needs_model=False)

    def is_complete(self, answer: Json, sent: Json) -> bool:
        return type(answer.get("prompt")) is str
