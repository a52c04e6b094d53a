"""Checks a command's arguments by the policy's own rules."""

from pathlib import Path
from typing import Any

from kvfence.errors import ConfigError

DEFAULT_POLICY = Path("policies")


def checked(label: str, kind: Any, value: str | None) -> Any:
    """Validates `value` as the policy type `kind`. Unlike a usage error, the message does not repeat the value."""
    from pydantic import TypeAdapter, ValidationError

    from kvfence.policy.advice import advise

    try:
        return None if value is None else TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise ConfigError(f"{label} {advise(error.errors()[0])}.") from None
