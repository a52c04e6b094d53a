"""Adds the gateway's own text to a prompt (a pinned system prompt or a secret marker), and guards that text."""

import re
from collections.abc import Sequence
from itertools import chain
from types import MappingProxyType

from kvfence.apis.content import Json
from kvfence.apis.omissions import ON_REQUEST
from kvfence.apis.shapes import refuse
from kvfence.errors import BadRequestError

PINNED = "The operator has set this tenant's system prompt"
_SHOWS_OR_SKIPS = "it could show or skip text that the gateway adds to the prompt"
_HARMLESS_VALUES = MappingProxyType(
    {
        **dict.fromkeys([*chain(*ON_REQUEST.values()), "return_token_offsets", "continue_final_message"], False),
        **dict.fromkeys(["truncate_prompt_tokens", "truncation_side"], None),
        "add_generation_prompt": True,
    }
)
"""Fields that are refused beside added text, even if `extra_fields` admits them, unless they have these values."""
_SWITCH_VALUE = re.compile(r"[\w.-]{0,32}")


def refuse_around_added_text(body: Json, adds_special_tokens: bool = False) -> None:
    """Refuses fields that could reveal or skip added text. `adds_special_tokens` is the API's default value."""
    if body.get("truncation") == "auto":
        refuse("truncation", "it could cut off text that the gateway adds to the prompt")
    arguments, harmless = body.get("chat_template_kwargs", {}), {"add_special_tokens": adds_special_tokens}
    for fields in (body, arguments if type(arguments) is dict else {}):
        for name, value in (_HARMLESS_VALUES | harmless).items():
            if fields.get(name) is not None and fields[name] is not value:
                refuse(name, _SHOWS_OR_SKIPS)
    for name, value in arguments.items() if type(arguments) is dict else ():
        if type(value) in (dict, list) or (type(value) is str and not _SWITCH_VALUE.fullmatch(value)):
            refuse(f"chat_template_kwargs.{name}", "a template may put it before, or in place of, the gateway's text")


def refuse_around_marker(body: Json, adds_special_tokens: bool = False) -> None:
    refuse_around_added_text(body, adds_special_tokens)
    for name in ("documents", "suffix"):
        if body.get(name):
            refuse(name, "it may be rendered before the marker that fences this upstream")


def refuse_open_last_item(items: str | Sequence[Json]) -> None:
    """Refuses an unfinished last item, which vLLM treats as `continue_final_message`."""
    last = {} if isinstance(items, str) else items[-1]
    if last.get("type", "message") in ("message", "reasoning") and last.get("status") in ("in_progress", "incomplete"):
        refuse(f"input[{len(items) - 1}].status", _SHOWS_OR_SKIPS)


def refuse_own_system_turns(turns: Sequence[Json], path: str) -> None:
    for index, turn in enumerate(turns):
        if turn.get("role") in ("system", "developer"):
            message = f"{PINNED}. Send no system or developer message."
            raise BadRequestError("system_prompt_pinned", message, f"{path}[{index}].role")


def prefixed(content: str | list[Json], marker: str, part_type: str = "text") -> str | list[Json]:
    return marker + content if isinstance(content, str) else [{"type": part_type, "text": marker}, *content]


def mark_first_user_turn(marker: str, turns: list[Json], part_type: str = "text") -> list[Json]:
    """Marks the first user turn too, since some templates, such as Mistral's, move the system text to the last turn."""
    for index, turn in enumerate(turns[:-1]):
        if turn.get("role") == "user":
            opened = {**turn, "content": prefixed(turn.get("content", ""), marker, part_type)}
            return [*turns[:index], opened, *turns[index + 1 :]]
    return turns


def mark_description(marker: str, tool: Json) -> Json:
    """Marks a tool's description, its earliest free text, since some templates render tools before the system text."""
    head: Json = {name: tool[name] for name in ("type", "name") if name in tool}
    rest = {name: value for name, value in tool.items() if name != "description"}
    return {**head, "description": f"{marker}{tool.get('description') or ''}", **rest}


def first_described_with(marker: str, tools: list[Json], having: str) -> list[Json]:
    """Marks tools up to the first that is not deferred, skipping built-in tools, which lack the field `having`."""
    marked = list(tools)
    for index, tool in enumerate(tools):
        if having in tool:
            # vLLM renders a namespace's tools without the namespace's own description.
            inner = {"tools": first_described_with(marker, tool["tools"], having)} if tool.get("tools") else {}
            marked[index] = mark_description(marker, tool) | inner
            if not tool.get("defer_loading"):
                break
    return marked
