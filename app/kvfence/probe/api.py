"""All that the probe knows of one inference API."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class Question:
    text: str
    max_tokens: int = 1
    temperature: float = 0
    instruction: str | None = None


@dataclass(frozen=True)
class Answer:
    id: str
    text: str
    prompt_tokens: int | None
    cached_tokens: int | None


class Api(Protocol):
    route: str

    def headers(self, key: str | None) -> dict[str, str]: ...

    def body(self, model: str, question: Question) -> dict[str, Any]: ...

    def answer(self, body: Any) -> Answer:
        """Raises `LookupError`, `TypeError` or `AttributeError` for a body of another shape."""


class ChatApi:
    route = "/v1/chat/completions"

    def headers(self, key: str | None) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"} if key else {}

    def body(self, model: str, question: Question) -> dict[str, Any]:
        turns = (("system", question.instruction), ("user", question.text))
        return {
            "model": model,
            "messages": [{"role": role, "content": text} for role, text in turns if text],
            "max_tokens": question.max_tokens,
            "temperature": question.temperature,
        }

    def answer(self, body: Any) -> Answer:
        usage = body.get("usage") or {}
        return Answer(
            id=str(body.get("id") or ""),
            text=str(body["choices"][0]["message"].get("content") or ""),
            prompt_tokens=_count(usage.get("prompt_tokens")),
            cached_tokens=_count((usage.get("prompt_tokens_details") or {}).get("cached_tokens")),
        )


def declares_hit(headers: Mapping[str, str]) -> bool:
    """Reads `Cache-Status: x; hit`, `X-Cache: HIT`, `X-Cache-Hit: true` and their like."""
    return any(
        value.lower() in ("true", "1") if name.endswith("hit") else re.search(r"(?i)\bhit\b(?!=\?0)", value)
        for name, value in headers.items()
        if "cache" in name
    )


def _count(value: object) -> int | None:
    return value if type(value) is int else None
