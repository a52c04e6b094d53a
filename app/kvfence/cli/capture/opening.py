"""Cuts a request down to what comes before its conversation."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from os.path import commonprefix
from typing import Any

from kvfence.apis.base import Api
from kvfence.apis.call import parse_call
from kvfence.apis.content import Json, TextSource
from kvfence.apis.jsontext import dump
from kvfence.apis.prompts import is_batch
from kvfence.apis.tools import settle_tool_choice
from kvfence.errors import BadRequestError

USER_TEXT = "Hello"
_RENDERED = frozenset(
    {
        *("model", "system", "instructions", "chat_template_kwargs", "add_special_tokens"),
        *("tools", "tool_choice", "parallel_tool_calls", "functions", "function_call"),
        *("reasoning", "reasoning_effort", "thinking", "verbosity"),
        *("response_format", "text", "output_config", "output_format"),
    }
)
"""The fields that a template may render, or be steered by, ahead of the first user turn."""
_TURN_FIELDS = ("type", "role", "name", "content", "tools", "output_config")
# Claude Code opens its system text with a block that identifies the request. vLLM does not render it.
_BILLING_BLOCK = "x-anthropic-billing-header"


@dataclass(frozen=True)
class Opening:
    route: str
    body: Json

    @property
    def size(self) -> int:
        return len(dump(self.body))

    @property
    def has_tools(self) -> bool:
        return any(holder.get("tools") or holder.get("functions") for holder in _tool_holders(self.body))

    @property
    def is_raw(self) -> bool:
        return "prompt" in self.body


def opening_of(api: Api, request: Json) -> Opening | None:
    """Returns None if nothing comes before the conversation. Raises for what could not be published.

    What is kept stays in the client's own form, so that the gateway prepares it as it does a tenant's request.
    """
    body = {name: value for name, value in request.items() if name in _RENDERED and name in api.body.fields}
    body = {name: value for name, value in body.items() if value is not None}
    if type(system := body.get("system")) is list:
        body["system"] = [block for block in system if not _is_billing(block)]
    body |= _with_system_turns(api, request) if api.itemised else api.smallest_request(_prompt_of(request))
    content = parse_call(api, dump(body)).content
    if content.media:
        path = content.media[0].source.path
        raise BadRequestError("media_refused", f"'{path}' is media, which a prefix cannot hold. Send it later.", path)
    _drop_hosted_tools(body, content.hosted_tools)
    opening = Opening(api.route, body)
    has_prompt = any(one.text_source is TextSource.RAW and one.refs[0].read() for one in content.passages)
    return opening if content.has_system_text or opening.has_tools or has_prompt else None


def strings_in(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Yields the path and the text of each string."""
    if type(value) is str:
        yield path, value
    elif type(value) is dict:
        for name, inner in value.items():
            yield from strings_in(inner, f"{path}.{name}" if path else name)
    elif type(value) is list:
        for index, inner in enumerate(value):
            yield from strings_in(inner, f"{path}[{index}]")


def _is_billing(block: Any) -> bool:
    return type(block) is dict and str(block.get("text")).startswith(_BILLING_BLOCK)


def _with_system_turns(api: Api, request: Json) -> Json:
    field = api.itemised[0]
    turns = request[field] if type(request.get(field)) is list else []
    leading = takewhile(lambda turn: type(turn) is dict and turn.get("role") in ("system", "developer"), turns)
    kept = [{name: value for name, value in turn.items() if name in _TURN_FIELDS} for turn in leading]
    return api.smallest_request(USER_TEXT) | {field: [*kept, {"role": "user", "content": USER_TEXT}]}


def _prompt_of(request: Json) -> str:
    """Nothing tells a raw prompt's opening from the rest, so all of it is kept, or what a batch has in common."""
    prompts: list[Any] = request["prompt"] if is_batch(request.get("prompt")) else [request.get("prompt")]
    if not all(type(prompt) is str for prompt in prompts):
        raise BadRequestError("invalid_value", "'prompt' must be text, so that you can review it.", "prompt")
    return str(commonprefix(prompts))  # noqa: RUF071


def _drop_hosted_tools(body: Json, hosted: list[Json]) -> None:
    """The gateway never forwards these, and one may hold the address and key of an MCP server."""
    if hosted:
        for holder in _tool_holders(body):
            if holder.get("tools"):
                holder["tools"] = [tool for tool in holder["tools"] if tool not in hosted]
        settle_tool_choice(body, hosted)


def _tool_holders(body: Json) -> list[Json]:
    holders = [body, body.get("tool_choice"), *body.get("messages", ()), *body.get("input", ())]
    return [holder for holder in holders if type(holder) is dict]
