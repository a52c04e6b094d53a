"""Adds the gateway's own text to a prompt (a pinned system prompt or a secret marker), and guards that text."""

import re
from collections.abc import Callable, Sequence
from itertools import chain
from types import MappingProxyType
from typing import Any

from kvfence.apis.content import Json, parsed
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
_BEFORE_MARKER = "it may be rendered before the marker that fences this upstream"
_SYSTEM_ROLES = ("system", "developer")
_HOISTED_PARTS = ("thinking", "redacted_thinking", "tool_result")
"""Parts that are rendered before their turn's text, wherever they stand in it."""
REASONING = ("reasoning", "reasoning_content")

TextPart = Callable[[str, str], Json]
"""Makes an API's text part, from a role and a text."""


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
            refuse(name, _BEFORE_MARKER)


def refuse_open_last_item(items: str | Sequence[Json]) -> None:
    """Refuses an unfinished last item, which vLLM treats as `continue_final_message`."""
    last = {} if isinstance(items, str) else items[-1]
    if last.get("type", "message") in ("message", "reasoning") and last.get("status") in ("in_progress", "incomplete"):
        refuse(f"input[{len(items) - 1}].status", _SHOWS_OR_SKIPS)


def refuse_own_system_turns(turns: Sequence[Json], path: str) -> None:
    for index, turn in enumerate(turns):
        if turn.get("role") in _SYSTEM_ROLES:
            message = f"{PINNED}. Send no system or developer message."
            raise BadRequestError("system_prompt_pinned", message, f"{path}[{index}].role")


def has_system_turn(turns: str | Sequence[Json]) -> bool:
    """Whether a system or developer turn holds any text."""
    return not isinstance(turns, str) and any(
        says_something(turn.get("content")) for turn in turns if turn.get("role") in _SYSTEM_ROLES
    )


def says_something(content: str | list[Any] | None) -> bool:
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text") if type(part) is dict else part for part in parts)
    return any(type(text) is str and text and not text.isspace() for text in texts)


def _text_part(role: str, text: str) -> Json:
    return {"type": "text", "text": text}


def mark_conversation(
    sent: Json, marker: str, turns_field: str, system_field: str | None = None, text_part: TextPart = _text_part
) -> None:
    """Marks each text that a template may render first.

    It adds no turn: a system turn would replace the model's default prompt, and some templates refuse one.
    """
    turns, has_system = sent[turns_field], False
    if system_field and sent.get(system_field):
        sent[system_field], has_system = _prefixed(sent[system_field], marker, "system", text_part), True
    if isinstance(turns, str):
        sent[turns_field] = turns if has_system else marker + turns
        return
    if not (has_system or _opens_with_content(parsed(turns[0]))):
        refuse(f"{turns_field}[0]", f"{_BEFORE_MARKER}; start with a system or user message")
    sent[turns_field] = marked = list(turns)
    for index in _turns_to_mark(turns, has_system):
        turn = parsed(turns[index])
        marked[index] = {**turn, "content": _prefixed(turn.get("content") or "", marker, turn["role"], text_part)}


def _turns_to_mark(turns: list[Json], has_system: bool) -> set[int]:
    """Some templates hoist every system turn. Others, such as Mistral's, move the system text to the last user turn."""
    system = {index for index, turn in enumerate(turns) if _is_message(turn) and turn["role"] in _SYSTEM_ROLES}
    others = [index for index in range(len(turns)) if index not in system]
    opening = [index for index in others[:1] if _opens_with_content(parsed(turns[index]))]
    first_user = [index for index in others if turns[index].get("role") == "user"][:1]
    if (has_system or system) and first_user == [len(turns) - 1]:
        return system | ({*opening} - {*first_user})
    return {*system, *opening, *first_user}


def _is_message(turn: Json) -> bool:
    return bool(turn.get("type", "message") == "message")


def _opens_with_content(turn: Json) -> bool:
    """Whether the start of this turn's content is the first of its text to be rendered."""
    if not _is_message(turn) or any(turn.get(name) for name in REASONING):
        return False
    content = turn.get("content") or []
    given: list[Any] = [content] if type(content) is str else content
    parts: list[Json] = [{"text": part} if type(part) is str else part for part in given]
    # Templates cut an assistant's inline reasoning off, and a marker would go with it.
    thinks = turn["role"] == "assistant" and any("</think>" in part.get("text", "") for part in parts)
    return not (thinks or any(part.get("type") in _HOISTED_PARTS for part in parts))


def _prefixed(content: str | list[Json], marker: str, role: str, text_part: TextPart) -> str | list[Json]:
    if isinstance(content, str):
        return marker + content
    first, *rest = content
    # An engine may read only the first part of what an assistant said.
    if role == "assistant" and type(first) is dict and "text" in first:
        return [{**first, "text": marker + first["text"]}, *rest]
    return [text_part(role, marker), *content]


def mark_description(marker: str, tool: Json) -> Json:
    """Marks a tool's description, its earliest free text, since some templates render tools before the system text."""
    head: Json = {name: tool[name] for name in ("type", "name") if name in tool}
    rest = {name: value for name, value in tool.items() if name != "description"}
    return {**head, "description": f"{marker}{tool.get('description') or ''}", **rest}


def first_described_with(marker: str, tools: list[Json], having: str) -> list[Json]:
    """Marks tools up to the first that is not deferred, skipping built-in tools, which lack the field `having`."""
    marked = list(tools)
    for index, tool in enumerate(map(parsed, tools)):
        if having in tool:
            # vLLM renders a namespace's tools without the namespace's own description.
            inner = {"tools": first_described_with(marker, tool["tools"], having)} if tool.get("tools") else {}
            marked[index] = mark_description(marker, tool) | inner
            if not tool.get("defer_loading"):
                break
    return marked
