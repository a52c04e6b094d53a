"""vLLM's rerank and score routes."""

from types import MappingProxyType

from kvfence.apis.base import Body, Usage, VerbatimApi, count
from kvfence.apis.chat.fields import content
from kvfence.apis.content import Json, TextSource
from kvfence.apis.embeddings import POOLING
from kvfence.apis.shapes import Either, Flag, Integer, ListOf, Record, Shape, Text
from kvfence.apis.template_fields import TEMPLATE_ARGUMENTS

MAX_DOCUMENTS = 10_000

_TEXT = Text(TextSource.RAW)
_INPUT = Either({str: _TEXT, dict: Record({"content": content(TextSource.RAW), "text": _TEXT})})
_INPUTS = Either({**_INPUT.by_type, list: ListOf(_INPUT, most=MAX_DOCUMENTS)})
_SCORING: MappingProxyType[str, Shape] = MappingProxyType(
    {
        **POOLING,
        **dict.fromkeys(["max_tokens_per_query", "max_tokens_per_doc"], Integer(0)),
        "instruction": _TEXT,
        "add_special_tokens": Flag(),
        "chat_template_kwargs": TEMPLATE_ARGUMENTS,
    }
)


class _Scoring(VerbatimApi):
    def __init__(self, route: str) -> None:
        self.route = route

    def usage(self, answer: Json) -> Usage:
        usage, total = super().usage(answer), count((answer.get("usage") or {}).get("total_tokens"))
        return usage._replace(prompt_tokens=usage.prompt_tokens or total)


class Rerank(_Scoring):
    summary = "Order documents by their relevance to a query"
    body = Body(
        {"query": _INPUT, "documents": _INPUTS, "top_n": Integer(0), "return_documents": Flag(), **_SCORING},
        required=["query", "documents"],
        needs_model=False,
    )

    @property
    def fenced_as(self) -> str:
        return "/v1/rerank"

    def smallest_request(self, prompt: str) -> Json:
        return {"query": prompt, "documents": ["a"]}

    def is_complete(self, answer: Json, sent: Json) -> bool:
        return bool(answer["results"])


class Score(_Scoring):
    summary = "Score pairs of texts"
    body = Body(
        {
            **dict.fromkeys(["queries", "documents", "items", "text_1", "text_2", "data_1", "data_2"], _INPUTS),
            **_SCORING,
        },
        required=[],
        needs_model=False,
    )

    @property
    def fenced_as(self) -> str:
        return "/v1/score"

    def smallest_request(self, prompt: str) -> Json:
        return {"text_1": prompt, "text_2": "a"}

    def is_complete(self, answer: Json, sent: Json) -> bool:
        return bool(answer["data"])
