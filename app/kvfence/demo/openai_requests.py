"""The fields of OpenAI's requests that the simulated engine reads. Like vLLM, it ignores the rest."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, StrictInt

from kvfence.demo.model import Answer, answer, render_chat, tokenize
from kvfence.demo.prefix_cache import Token

TokenId = Annotated[StrictInt, Field(ge=0, lt=2**32)]
Prompts = Annotated[str | list[TokenId] | list[str] | list[list[TokenId]], Field(min_length=1)]
MaxTokens = Annotated[int, Field(ge=1)] | None


class Body(BaseModel):
    model: str | None = None
    cache_salt: Annotated[str, Field(pattern=r"^[^@/\\\x00]{1,128}$")] | None = None


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class GenerationBody(Body, extra="allow"):
    """Other fields are kept unchecked, since each API asks for a grammar in fields of its own."""

    n: Annotated[int, Field(ge=1, le=128)] | None = None
    max_tokens: MaxTokens = None
    max_completion_tokens: MaxTokens = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    seed: int | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    def answers(self, prompt: list[Token]) -> list[Answer]:
        limit = self.max_completion_tokens or self.max_tokens
        return [answer(prompt, seed=self._seed_of(choice), max_tokens=limit) for choice in range(self.n or 1)]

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


class EmbeddingBody(Body):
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
