"""The simulated engine's Responses and Messages routes."""

import json
import time
import uuid
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from kvfence.apis.messages.stream import replay as replay_message
from kvfence.apis.responses.stream import replay as replay_response
from kvfence.apis.sse import EventDecoder, encode_event
from kvfence.cli.demo.model import SimulatedAnswer
from kvfence.cli.demo.openai_api import ChatBody, EngineBackend, Json, checked


class AgentApis:
    def __init__(self, engine: EngineBackend) -> None:
        self._engine = engine

    def routes(self) -> list[Route]:
        handlers = {"responses": self._response, "messages": self._message, "messages/count_tokens": self._count}
        return [Route(f"/v1/{name}", handler, methods=["POST"]) for name, handler in handlers.items()]

    async def _response(self, request: Request) -> Response:
        given = await request.json()
        items = [{"role": "user", "content": given["input"]}] if isinstance(given["input"], str) else given["input"]
        turns = [item if "role" in item else {"role": "tool", "content": [item]} for item in items]
        body = self._as_chat({**given, "max_tokens": given.get("max_output_tokens")}, given.get("instructions"), turns)
        answer, prompt_tokens, cached = await self._generate(body)
        part = {"type": "output_text", "text": answer.text, "annotations": []}
        usage = {
            "input_tokens": prompt_tokens,
            "output_tokens": len(answer.pieces),
            "input_tokens_details": {"cached_tokens": cached},
        }
        response = {
            "id": _id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": body.model,
            **{name: given.get(name) for name in ("instructions", "tools", "user")},
            "status": "completed" if answer.complete else "incomplete",
            "incomplete_details": None if answer.complete else {"reason": "max_output_tokens"},
            "output": [
                {"id": _id("msg"), "type": "message", "role": "assistant", "status": "completed", "content": [part]}
            ],
            "usage": {**usage, "total_tokens": prompt_tokens + len(answer.pieces)},
        }
        return _events(replay_response(response), answer) if body.stream else JSONResponse(response)

    async def _message(self, request: Request) -> Response:
        given = await request.json()
        body = self._as_chat(given, given.get("system"), given["messages"])
        answer, prompt_tokens, cached = await self._generate(body)
        message = {
            "id": _id("msg"),
            "type": "message",
            "role": "assistant",
            "model": body.model,
            "content": [{"type": "text", "text": answer.text}],
            "stop_reason": "end_turn" if answer.complete else "max_tokens",
            "stop_sequence": None,
            "usage": {
                "input_tokens": prompt_tokens - cached,
                "cache_read_input_tokens": cached,
                "output_tokens": len(answer.pieces),
            },
        }
        return _events(replay_message(message), answer) if body.stream else JSONResponse(message)

    async def _count(self, request: Request) -> Response:
        given = await request.json()
        return JSONResponse(
            {"input_tokens": len(self._as_chat(given, given.get("system"), given["messages"]).prompts()[0])}
        )

    def _as_chat(self, given: Json, system: Any, turns: list[Json]) -> ChatBody:
        opening = [{"role": "system", "content": system}] if system else []
        return checked(self._engine, ChatBody, json.dumps({**given, "messages": [*opening, *turns]}).encode())

    async def _generate(self, body: ChatBody) -> tuple[SimulatedAnswer, int, int]:
        """Returns the answer, the number of prompt tokens, and the number reported as cached."""
        (prompt,) = body.prompts()
        await self._engine.prepare(body.model_dump())
        cached = await self._engine.prefill(prompt, body.cache_salt)
        return body.answers(prompt)[0], len(prompt), cached if self._engine.reports_cached_tokens else 0


def _id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def _events(replayed: bytes, answer: SimulatedAnswer) -> Response:
    """A replay has the whole text in one event, where an engine sends one for each token."""
    payloads = [json.loads(event.data or b"") for event in EventDecoder().feed(replayed)]
    events = [one for payload in payloads for one in _by_token(payload, answer.pieces)]
    for number, event in enumerate(events):
        if "sequence_number" in event:
            event["sequence_number"] = number
    return Response(b"".join(encode_event(one, one["type"]) for one in events), media_type="text/event-stream")


def _by_token(event: Json, pieces: list[str]) -> list[Json]:
    if event["type"] == "response.output_text.delta":
        return [{**event, "delta": piece} for piece in pieces]
    if event["type"] == "content_block_delta":
        return [{**event, "delta": {**event["delta"], "text": piece}} for piece in pieces]
    return [event]
