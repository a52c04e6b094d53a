"""The simulated engine's OpenAI routes, with replies in vLLM's shapes. Like vLLM, it ignores unknown fields."""

import base64
import time
import uuid
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal, Protocol, TypeVar

import orjson
from pydantic import BaseModel, Field, StrictInt, ValidationError
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from kvfence.cli.demo.caches import Token
from kvfence.cli.demo.model import SimulatedAnswer, embed, generate, render_chat, tokenize
from kvfence.errors import RequestError

TokenId = Annotated[StrictInt, Field(ge=0, lt=2**32)]
Prompts = Annotated[str | list[TokenId] | list[str] | list[list[TokenId]], Field(min_length=1)]
MaxTokens = Annotated[int, Field(ge=1)] | None
_DIMENSIONS = 32

Json = dict[str, Any]
BodyT = TypeVar("BodyT", bound="RequestModel")


class RequestModel(BaseModel):
    model: str | None = None
    cache_salt: Annotated[str, Field(pattern=r"^[^@/\\\x00]{1,128}$")] | None = None


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class GenerationBody(RequestModel, extra="allow"):
    """A generation request. Extra fields are kept unchecked, since each API has its own fields for a grammar."""

    n: Annotated[int, Field(ge=1, le=128)] | None = None
    max_tokens: MaxTokens = None
    max_completion_tokens: MaxTokens = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    seed: int | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    def answers(self, prompt: list[Token]) -> list[SimulatedAnswer]:
        limit = self.max_completion_tokens or self.max_tokens
        return [generate(prompt, seed=self._seed_of(choice), max_tokens=limit) for choice in range(self.n or 1)]

    def _seed_of(self, choice: int) -> int | None:
        if self.temperature == 0:
            return 0
        return None if self.seed is None else self.seed + choice


class Message(BaseModel):
    role: str
    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[dict[str, Any]] | None = None

    @property
    def text(self) -> str:
        parts = [self.content] if isinstance(self.content, str) else self.content or []
        return "\n".join(map(_text_of, [*parts, *(self.tool_calls or [])]))


class ChatBody(GenerationBody):
    messages: Annotated[list[Message], Field(min_length=1)]
    tools: list[dict[str, Any]] | None = None

    def prompts(self) -> list[list[Token]]:
        tools = [("system", _text_of(tool)) for tool in self.tools or []]
        return [render_chat([*tools, *((message.role, message.text) for message in self.messages)])]


class CompletionBody(GenerationBody):
    prompt: Prompts

    def prompts(self) -> list[list[Token]]:
        return _tokenize_each(self.prompt)


class EmbeddingBody(RequestModel):
    input: Prompts
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Field(ge=1, le=8192)] | None = None

    def prompts(self) -> list[list[Token]]:
        return _tokenize_each(self.input)


def _text_of(part: str | dict[str, Any]) -> str:
    text = part if isinstance(part, str) else part.get("text")
    return text if isinstance(text, str) else repr(part)


def _tokenize_each(prompts: Any) -> list[list[Token]]:
    is_one = isinstance(prompts, str) or isinstance(prompts[0], int)
    return [tokenize(prompt) for prompt in ([prompts] if is_one else prompts)]


class EngineBackend(Protocol):
    model: str
    reports_cached_tokens: bool

    def serves(self, model: str) -> bool: ...

    async def prepare(self, body: Json) -> None: ...

    async def prefill(self, prompt: Sequence[Token], salt: str | None) -> int: ...


class OpenAiApi:
    def __init__(self, engine: EngineBackend) -> None:
        self._engine = engine
        self._started = int(time.time())

    def routes(self) -> list[Route]:
        return [
            Route("/v1/models", self._models),
            Route("/v1/chat/completions", self._chat, methods=["POST"]),
            Route("/v1/completions", self._completions, methods=["POST"]),
            Route("/v1/embeddings", self._embeddings, methods=["POST"]),
        ]

    async def _models(self, request: Request) -> Response:
        card = {"id": self._engine.model, "object": "model", "created": self._started, "owned_by": "vllm"}
        return JSONResponse({"object": "list", "data": [card]})

    async def _chat(self, request: Request) -> Response:
        body = checked(self._engine, ChatBody, await request.body())
        answers, usage = await self._generate(body, body.prompts())
        if body.stream:
            return _stream(body, self._head(body, "chatcmpl", "chat.completion.chunk"), _chat_deltas(answers), usage)
        choices = [
            _choice(index, _finish_reason(answer), message={"role": "assistant", "content": answer.text})
            for index, answer in enumerate(answers)
        ]
        return JSONResponse(self._head(body, "chatcmpl", "chat.completion") | {"choices": choices, "usage": usage})

    async def _completions(self, request: Request) -> Response:
        body = checked(self._engine, CompletionBody, await request.body())
        answers, usage = await self._generate(body, body.prompts())
        head = self._head(body, "cmpl", "text_completion")
        if body.stream:
            deltas = (_choice(index, reason, text=piece) for index, piece, reason in _decode(answers))
            return _stream(body, head, deltas, usage)
        choices = [_choice(index, _finish_reason(answer), text=answer.text) for index, answer in enumerate(answers)]
        return JSONResponse(head | {"choices": choices, "usage": usage})

    async def _embeddings(self, request: Request) -> Response:
        body = checked(self._engine, EmbeddingBody, await request.body())
        prompts = body.prompts()
        usage = await self._prefill(body, prompts)
        data = [
            {"index": index, "object": "embedding", "embedding": _embedding(body, prompt)}
            for index, prompt in enumerate(prompts)
        ]
        return JSONResponse(self._head(body, "embd", "list") | {"data": data, "usage": usage})

    async def _generate(self, body: GenerationBody, prompts: list[list[Token]]) -> tuple[list[SimulatedAnswer], Json]:
        await self._engine.prepare(body.model_dump())
        answers = [answer for prompt in prompts for answer in body.answers(prompt)]
        return answers, await self._prefill(body, prompts, sum(len(answer.pieces) for answer in answers))

    async def _prefill(self, body: RequestModel, prompts: list[list[Token]], completion_tokens: int = 0) -> Json:
        """Returns the reply's `usage`."""
        cached = sum([await self._engine.prefill(prompt, body.cache_salt) for prompt in prompts])
        prompt_tokens = sum(map(len, prompts))
        return {
            "prompt_tokens": prompt_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "completion_tokens": completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached} if self._engine.reports_cached_tokens else None,
        }

    def _head(self, body: RequestModel, id_prefix: str, kind: str) -> Json:
        model = body.model or self._engine.model
        return {"id": f"{id_prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


def checked(engine: EngineBackend, kind: type[BodyT], raw: bytes) -> BodyT:
    try:
        body = kind.model_validate_json(raw)
    except ValidationError as error:
        fault = error.errors()[0]
        param = str(fault["loc"][0]) if fault["loc"] else None
        raise RequestError(400, "BadRequestError", f"{param or 'body'}: {fault['msg']}", param) from None
    if body.model and not engine.serves(body.model):
        raise RequestError(404, "NotFoundError", f"The model `{body.model}` does not exist.", "model")
    return body


async def error_reply(request: Request, error: Exception) -> Response:
    assert isinstance(error, RequestError)
    details = {"message": error.message, "type": error.code, "param": error.param, "code": error.status}
    return JSONResponse({"error": details}, error.status)


def _finish_reason(answer: SimulatedAnswer) -> str:
    return "stop" if answer.complete else "length"


def _choice(index: int, finish_reason: str | None, **content: object) -> Json:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}


def _decode(answers: list[SimulatedAnswer]) -> Iterator[tuple[int, str, str | None]]:
    """Yields each token's choice index, text and finish reason, interleaving the choices as a batch does."""
    for step in range(max(len(answer.pieces) for answer in answers)):
        for index, answer in enumerate(answers):
            if step < len(answer.pieces):
                yield index, answer.pieces[step], _finish_reason(answer) if step == len(answer.pieces) - 1 else None


def _chat_deltas(answers: list[SimulatedAnswer]) -> Iterator[Json]:
    for index in range(len(answers)):
        yield _choice(index, None, delta={"role": "assistant", "content": ""})
    for index, piece, reason in _decode(answers):
        yield _choice(index, reason, delta={"content": piece})


def _stream(body: GenerationBody, head: Json, deltas: Iterable[Json], usage: Json) -> Response:
    async def events() -> AsyncIterator[bytes]:
        for delta in deltas:
            yield b"data: %b\n\n" % orjson.dumps(head | {"choices": [delta]})
        if body.stream_options and body.stream_options.include_usage:
            yield b"data: %b\n\n" % orjson.dumps(head | {"choices": [], "usage": usage})
        yield b"data: [DONE]\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")


def _embedding(body: EmbeddingBody, prompt: list[Token]) -> str | list[float]:
    vector = embed(prompt, body.dimensions or _DIMENSIONS)
    return base64.b64encode(vector).decode() if body.encoding_format == "base64" else vector.tolist()
