"""The simulated engine's rerank, score, tokenize and detokenize routes."""

import re
import uuid
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from kvfence.cli.demo.model import chatml, tokenize
from kvfence.cli.demo.openai_api import EngineBackend, Json, Message, RequestModel, checked

_SPECIAL = ("<|im_start|>", "<|im_end|>")
_PIECES = (*(bytes([byte]) for byte in range(256)), *map(str.encode, _SPECIAL))
"""The vocabulary of /tokenize and /detokenize: every byte, and ChatML's two special tokens."""
_PIECE = re.compile(b"|".join([*map(re.escape, _PIECES[256:]), b"."]), re.DOTALL)
_MAX_MODEL_LEN = 2**20


class _RagBody(RequestModel):
    prompt: str = ""
    messages: list[Message] | None = None
    tokens: tuple[int, ...] = ()
    query: str = ""
    text_1: str = ""
    documents: str | list[str] = ""
    text_2: str | list[str] = ""
    top_n: int = 0


class RagApis:
    def __init__(self, engine: EngineBackend) -> None:
        self._engine = engine

    def routes(self) -> list[Route]:
        handlers = {
            **dict.fromkeys(["/rerank", "/v1/rerank", "/v2/rerank"], self._rerank),
            **dict.fromkeys(["/score", "/v1/score"], self._score),
            "/tokenize": self._tokenize,
            "/detokenize": self._detokenize,
        }
        return [Route(path, handler, methods=["POST"]) for path, handler in handlers.items()]

    async def _rerank(self, request: Request) -> Response:
        body = checked(self._engine, _RagBody, await request.body())
        scores, head = await self._scored(body, body.query, body.documents)
        results = [
            {"index": index, "document": {"text": text}, "relevance_score": score}
            for index, (text, score) in sorted(enumerate(scores), key=lambda item: -item[1][1])
        ]
        return JSONResponse({**head, "results": results[: body.top_n or None]})

    async def _score(self, request: Request) -> Response:
        body = checked(self._engine, _RagBody, await request.body())
        scores, head = await self._scored(body, body.text_1, body.text_2)
        data = [{"index": index, "object": "score", "score": score} for index, (_, score) in enumerate(scores)]
        return JSONResponse({**head, "object": "list", "data": data})

    async def _scored(self, body: RequestModel, query: str, documents: Any) -> tuple[list[tuple[str, float]], Json]:
        """A document's score is the share of the query's words that it holds."""
        words, scores, tokens, cached = set(query.split()), [], 0, 0
        for document in [documents] if isinstance(documents, str) else documents:
            prompt = tokenize(f"{query} {document}")
            tokens, cached = tokens + len(prompt), cached + await self._engine.prefill(prompt, body.cache_salt)
            scores.append((document, len(words.intersection(document.split())) / max(len(words), 1)))
        details = {"cached_tokens": cached} if self._engine.reports_cached_tokens else None
        usage = {"prompt_tokens": tokens, "total_tokens": tokens, "prompt_tokens_details": details}
        return scores, {"id": f"score-{uuid.uuid4().hex}", "model": body.model or self._engine.model, "usage": usage}

    async def _tokenize(self, request: Request) -> Response:
        body = checked(self._engine, _RagBody, await request.body())
        text = chatml((turn.role, turn.text) for turn in body.messages) if body.messages else body.prompt
        pieces = _PIECE.findall(text.encode())
        ids = [piece[0] if len(piece) == 1 else _PIECES.index(piece) for piece in pieces]
        names = [piece.decode("latin-1") for piece in pieces]
        return JSONResponse({"count": len(ids), "max_model_len": _MAX_MODEL_LEN, "tokens": ids, "token_strs": names})

    async def _detokenize(self, request: Request) -> Response:
        body = checked(self._engine, _RagBody, await request.body())
        pieces = [_PIECES[token] for token in body.tokens if 0 <= token < len(_PIECES)]
        return JSONResponse({"prompt": b"".join(pieces).decode(errors="replace")})
