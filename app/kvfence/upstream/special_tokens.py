"""Asks an engine which texts its model's tokenizer would turn into special tokens."""

import asyncio
import re
from typing import Any

import orjson

from kvfence.apis.content import Json
from kvfence.sanitize.families import HTML_TAGS, MARKERS, TURN_TOKENS
from kvfence.sanitize.vocabulary import Vocabulary, estimate_tokens
from kvfence.upstream.client import ShapeChecked, UpstreamClient, suppress_lasting_errors
from kvfence.upstream.routing import Upstream

MAX_TOKEN_IDS = 2**20
_IDS_PER_CALL = 2**14
# Ordinary tokens never hold a word between two brackets: tokenizers split text there before they merge it.
_BRACKETED = re.compile(r"[<\[\]｜](?=\S*[^\W_])\S{1,126}[>\]\[｜]")
_KNOWN = TURN_TOKENS | MARKERS


def _conversations() -> list[Json]:
    """Returns conversations that together cover most of a chat template. A template may refuse any but the first."""
    question, answer = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "reasoning": "c"}
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": '{"a": "b"}'}}
    tool = {"type": "function", "function": {"name": "f", "description": "d", "parameters": {"type": "object"}}}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "e"}
    return [
        {"messages": [question, answer, question]},
        {"messages": [{"role": "system", "content": "s"}, question]},
        {"messages": [question, {**answer, "content": "", "tool_calls": [call]}, result], "tools": [tool]},
    ]


class TokenLearner:
    """Learns one model's vocabulary from one engine, with none of any tenant's text."""

    def __init__(self, client: UpstreamClient, upstream: Upstream, url: str, model: str) -> None:
        self._client = client
        self._upstream = upstream
        self._url = url
        self._model = model

    async def sample(self) -> tuple[str, ...]:
        """The tokens of some rendered conversations. They change when the tokenizer or the template does."""
        first, *others = _conversations()
        tokens = await self._token_strings(first)
        for conversation in others:
            with suppress_lasting_errors():
                tokens += await self._token_strings(conversation)
        return tuple(tokens)

    async def vocabulary(self, sample: tuple[str, ...]) -> Vocabulary | None:
        """Returns None if the sample shows no turn token, which every chat model's would."""
        typed = await self._token_strings({"prompt": "\n".join(sorted(_KNOWN)), "add_special_tokens": False})
        found = _KNOWN.intersection(typed) | {*filter(_BRACKETED.fullmatch, sample)} | await self._listed()
        keeps_html_whole = "<b>" in found
        added = {token: not (keeps_html_whole and token in HTML_TAGS) for token in found}
        with ShapeChecked():
            vocabulary = await asyncio.to_thread(Vocabulary.of_model, added, "".join(sample), estimate_tokens)
        return vocabulary if any(vocabulary.finder().find("".join(sample))) else None

    async def _listed(self) -> set[str]:
        """Reads the whole vocabulary by id, a line each. Past its end, a tokenizer gives nothing or fails."""
        answer = await self._ask("/tokenize", {"prompt": "\n", "add_special_tokens": False})
        found, start, size = set[str](), 0, _IDS_PER_CALL
        while size and start < MAX_TOKEN_IDS:
            with ShapeChecked():
                ids = [one for token in range(start, start + size) for one in (token, answer["tokens"][-1])]
            lines = await self._lines(ids)
            if lines == []:
                break
            found.update(filter(_BRACKETED.fullmatch, lines or ()))
            start, size = (start + size, size) if lines else (start, size // 2)
        return found

    async def _lines(self, ids: list[int]) -> list[str] | None:
        with suppress_lasting_errors(), ShapeChecked():
            return list((await self._ask("/detokenize", {"tokens": ids}))["prompt"].split())
        return None

    async def _token_strings(self, request: Json) -> list[str]:
        answer = await self._ask("/tokenize", {**request, "return_token_strs": True})
        with ShapeChecked():
            return [str.strip(token) for token in answer["token_strs"]]

    async def _ask(self, route: str, request: Json) -> Any:
        payload = orjson.dumps({"model": self._model, **request})
        async with self._client.open(self._upstream, self._url + route, payload) as reply:
            return await reply.json()
