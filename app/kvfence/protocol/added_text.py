"""For the text that the gateway adds to a prompt: a pinned system prompt, or a secret marker."""

from collections.abc import Sequence

from kvfence.errors import BadRequestError
from kvfence.protocol.reading import Json
from kvfence.protocol.shapes import refuse
from kvfence.protocol.unsafe import AROUND_ADDED_TEXT

PINNED = "The operator has set this tenant's system prompt"


def refuse_around_added_text(body: Json) -> None:
    if body.get("truncation") == "auto":
        refuse("truncation", "it could cut off text that the gateway adds to the prompt")
    template_arguments = body.get("chat_template_kwargs")
    for fields in (body, template_arguments if isinstance(template_arguments, dict) else {}):
        for field in AROUND_ADDED_TEXT.intersection(fields):
            if fields[field] is not (field == "add_generation_prompt"):  # its default is true; the others' is false
                refuse(field, "it could show or skip text that the gateway adds to the prompt")


def refuse_own_system_turns(turns: Sequence[Json], path: str) -> None:
    for index, turn in enumerate(turns):
        if turn.get("role") in ("system", "developer"):
            message = f"{PINNED}. Send no system or developer message."
            raise BadRequestError("system_prompt_pinned", message, f"{path}[{index}].role")


def prefixed(content: str | list[Json], marker: str) -> str | list[Json]:
    return marker + content if isinstance(content, str) else [{"type": "text", "text": marker}, *content]


def described_with(marker: str, tool: Json) -> Json:
    """Some templates render tools before the system text. This is the earliest place in them that takes any text."""
    head: Json = {name: tool[name] for name in ("type", "name") if name in tool}
    rest = {name: value for name, value in tool.items() if name != "description"}
    return {**head, "description": f"{marker}{tool.get('description') or ''}", **rest}
