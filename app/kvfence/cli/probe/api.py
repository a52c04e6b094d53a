"""Request and reply formats of each inference API that the probe can call."""

import base64
import re
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Protocol

from kvfence.cli.probe.opening import PublicOpening
from kvfence.errors import KvfenceError

Content = str | list[dict[str, Any]]


class UnsupportedError(KvfenceError):
    """The API has no way to express the question."""


@dataclass(frozen=True)
class ProbeQuestion:
    text: str
    max_tokens: int = 1
    temperature: float = 0
    instruction: str | None = None
    png: bytes | None = None
    """An image, sent after the text so that new text keeps it out of the prefix cache's reach."""
    schema: dict[str, Any] | None = None
    opening: PublicOpening | None = None
    """A public prefix, which the text follows."""


@dataclass(frozen=True)
class ProbeAnswer:
    id: str
    text: str
    prompt_tokens: int | None
    cached_tokens: int | None


class ProbeApi(Protocol):
    route: str

    def headers(self, key: str | None) -> dict[str, str]: ...

    def body(self, model: str, question: ProbeQuestion) -> dict[str, Any]: ...

    def answer(self, body: Any) -> ProbeAnswer:
        """Raises `LookupError`, `TypeError` or `AttributeError` for a body of another shape."""

    def streamed_text(self, event: Any) -> str:
        """Returns the text that an event adds. It raises as `answer` does."""


class _OpenAiProbeApi:
    def headers(self, key: str | None) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"} if key else {}


class ChatApi(_OpenAiProbeApi):
    route = "/v1/chat/completions"

    def body(self, model: str, question: ProbeQuestion) -> dict[str, Any]:
        turns = (("system", question.instruction), ("user", self._content(question)))
        return {
            **_common(model, question),
            "messages": [{"role": role, "content": content} for role, content in turns if content],
            **_response_format(question),
        }

    def _content(self, question: ProbeQuestion) -> Content:
        if not question.png:
            return question.text
        image = {"type": "image_url", "image_url": {"url": _data_url(question.png)}}
        return [{"type": "text", "text": question.text}, image]

    def answer(self, body: Any) -> ProbeAnswer:
        return _answer(body, body["choices"][0]["message"].get("content"), "prompt_tokens")

    def streamed_text(self, event: Any) -> str:
        return _first_text(event["choices"][0]["delta"], "content", "reasoning", "reasoning_content")


class CompletionsApi(_OpenAiProbeApi):
    route = "/v1/completions"

    def body(self, model: str, question: ProbeQuestion) -> dict[str, Any]:
        if question.png:
            raise UnsupportedError("Completions takes no images.")
        prompt = "\n\n".join(filter(None, (question.instruction, question.text)))
        return {**_common(model, question), "prompt": prompt, **_response_format(question)}

    def answer(self, body: Any) -> ProbeAnswer:
        return _answer(body, body["choices"][0]["text"], "prompt_tokens")

    def streamed_text(self, event: Any) -> str:
        return _first_text(event["choices"][0], "text")


class ResponsesApi(_OpenAiProbeApi):
    route = "/v1/responses"

    def body(self, model: str, question: ProbeQuestion) -> dict[str, Any]:
        instructions = {"instructions": question.instruction} if question.instruction else {}
        text = {"text": {"format": {"type": "json_schema", **_named(question.schema)}}} if question.schema else {}
        common = _common(model, question, "max_output_tokens")
        return {**common, **instructions, "input": self._input(question), "store": False, **text}

    def _input(self, question: ProbeQuestion) -> Content:
        if not question.png:
            return question.text
        image = {"type": "input_image", "image_url": _data_url(question.png), "detail": "auto"}
        return [{"role": "user", "content": [{"type": "input_text", "text": question.text}, image]}]

    def answer(self, body: Any) -> ProbeAnswer:
        parts = [part for item in body["output"] for part in item.get("content") or ()]
        return _answer(body, "".join(part.get("text", "") for part in parts), "input_tokens")

    def streamed_text(self, event: Any) -> str:
        return _first_text(event, "delta")


class MessagesApi:
    route = "/v1/messages"

    def headers(self, key: str | None) -> dict[str, str]:
        credentials = {"x-api-key": key, "authorization": f"Bearer {key}"} if key else {}
        return {"anthropic-version": "2023-06-01", **credentials}

    def body(self, model: str, question: ProbeQuestion) -> dict[str, Any]:
        system = {"system": question.instruction} if question.instruction else {}
        output = {"format": {"type": "json_schema", "schema": question.schema}}
        return {
            **_common(model, question),
            **system,
            "messages": [{"role": "user", "content": self._content(question)}],
            **({"output_config": output} if question.schema else {}),
        }

    def _content(self, question: ProbeQuestion) -> Content:
        if not question.png:
            return question.text
        source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(question.png).decode()}
        return [{"type": "text", "text": question.text}, {"type": "image", "source": source}]

    def answer(self, body: Any) -> ProbeAnswer:
        usage, text = body.get("usage") or {}, "".join(block.get("text", "") for block in body["content"])
        counts = [_count(usage.get(f"{kind}input_tokens")) for kind in ("", "cache_read_", "cache_creation_")]
        return ProbeAnswer(str(body.get("id") or ""), text, sum(filter(None, counts)) or None, counts[1])

    def streamed_text(self, event: Any) -> str:
        return _first_text(event["delta"], "text", "thinking")


APIS: Mapping[str, ProbeApi] = MappingProxyType(
    {"chat": ChatApi(), "completions": CompletionsApi(), "responses": ResponsesApi(), "messages": MessagesApi()}
)


def _common(model: str, question: ProbeQuestion, limit: str = "max_tokens") -> dict[str, Any]:
    return {"model": model, limit: question.max_tokens, "temperature": question.temperature}


def _response_format(question: ProbeQuestion) -> dict[str, Any]:
    if not question.schema:
        return {}
    return {"response_format": {"type": "json_schema", "json_schema": _named(question.schema)}}


def _named(schema: dict[str, Any]) -> dict[str, Any]:
    return {"name": "answer", "schema": schema, "strict": True}


def _data_url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def _answer(body: Any, text: object, counted_as: str) -> ProbeAnswer:
    usage = body.get("usage") or {}
    cached = (usage.get(f"{counted_as}_details") or {}).get("cached_tokens")
    return ProbeAnswer(str(body.get("id") or ""), str(text or ""), _count(usage.get(counted_as)), _count(cached))


def _first_text(holder: Any, *fields: str) -> str:
    return next(filter(None, map(holder.get, fields)), "")


def declares_hit(headers: Mapping[str, str]) -> bool:
    """Returns True for `Cache-Status: x; hit`, `X-Cache: HIT`, `X-Cache-Hit: true` and similar headers."""
    return any(
        value.lower() in ("true", "1") if name.endswith("hit") else re.search(r"(?i)\bhit\b(?!=\?0)", value)
        for name, value in headers.items()
        if "cache" in name
    )


def _count(value: object) -> int | None:
    return value if type(value) is int else None
