"""Puts a policy's mistakes into words. Values are never quoted, and keys only if they cannot be a secret."""

import re
import shlex
from collections.abc import Collection, Iterator
from difflib import get_close_matches
from typing import Any, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import ErrorDetails

from kvfence.policy.document import KeyPath, Mistake
from kvfence.policy.models import Policy

MAX_REPORTED = 20
_MAY_BE_SECRET = re.compile(r"kvf_|\bsk-|[A-Za-z0-9+/=]{24}|:.*@|^.{81}")
_NEEDS_A_MAPPING = "must hold `name: value` pairs, indented beneath it, with a space after each colon"
_ADVICE_BY_TYPE = {
    "dict_type": _NEEDS_A_MAPPING,
    "model_type": _NEEDS_A_MAPPING,
    "tuple_type": "must be a list; start each item with `- `",
    "string_type": "must be text; put it in quotes",
    "bool_parsing": "must be true or false",
    "float_parsing": "must be a number with no unit, such as 30 or 2.5",
}


def report(mistakes: Collection[Mistake]) -> str:
    ordered = sorted(mistakes, key=lambda mistake: mistake.place)
    lines = [f"{place}: {dotted(path)} {_with_command(path, advice)}" for place, path, advice in ordered[:MAX_REPORTED]]
    if len(ordered) > MAX_REPORTED:
        lines.append(f"and {len(ordered) - MAX_REPORTED} more mistakes")
    return "\n".join(line if line.endswith("?") else line + "." for line in lines)


def _with_command(path: KeyPath, advice: str) -> str:
    """Only here is it known whose key is to be made."""
    command = {"tenants": "key new", "operators": "operator key"}.get(str(path[0])) if len(path) > 1 else None
    if command and advice.endswith("and make another") and _shown(name := str(path[1])) == name and "`" not in name:
        return f"{advice} with `kvfence {command} {shlex.quote(name)}`"
    return advice


def dotted(path: KeyPath) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else "." + _shown(step) for step in path).removeprefix(".")


def did_you_mean(name: str, choices: Collection[str]) -> str | None:
    close = get_close_matches(name.lower(), choices, n=1) or [each for each in choices if each.startswith(name + "_")]
    return f"did you mean {_shown(close[0])}?" if close else None


def advise(fault: ErrorDetails) -> str:
    """What to say after the name of the key that Pydantic refused."""
    kind, path = fault["type"], fault["loc"]
    if kind == "extra_forbidden":
        return "is not a known key; " + _instead_of(str(path[-1]), path[:-1])
    if kind == "missing":
        return f"needs `{path[-1]}`; add it"
    if fault["input"] is None and kind != "value_error":
        return "has no value; give it one, or remove the line"
    return _ADVICE_BY_TYPE.get(kind) or re.sub(r"^(Value error,|Input|Value) ", "", fault["msg"])


def advise_json(fault: ErrorDetails, root: type[BaseModel]) -> str:
    """As `advise`, for a request to the admin API."""
    if fault["type"] == "extra_forbidden":
        name, known = str(fault["loc"][-1]), _fields_at(fault["loc"][:-1], root)
        return "is not known; " + (did_you_mean(name, known) or f"use one of {', '.join(known) or 'none'}")
    shapes = {"dict_type": "must be an object", "model_type": "must be an object", "tuple_type": "must be a list"}
    return shapes.get(fault["type"]) or re.sub(r"^(Value error,|Input|Value|String) ", "", fault["msg"])


def _shown(name: str) -> str:
    if _MAY_BE_SECRET.search(name):
        return "(hidden)"
    return name if name.isprintable() and name else ascii(name)


def _instead_of(name: str, parent: KeyPath) -> str:
    known = _fields_at(parent)
    return did_you_mean(name, known) or f"check its indentation, or use one of {', '.join(known)}"


def _fields_at(path: KeyPath, kind: Any = Policy) -> list[str]:
    for step in path:
        if get_origin(kind) is dict:
            kind = get_args(kind)[1]
        elif field := next(
            (model.model_fields[step] for model in _models_in(kind) if step in model.model_fields), None
        ):
            kind = field.annotation
    return [field.alias or name for model in _models_in(kind) for name, field in model.model_fields.items()]


def _models_in(kind: Any) -> Iterator[Any]:
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        yield kind
    for argument in get_args(kind):
        yield from _models_in(argument)
