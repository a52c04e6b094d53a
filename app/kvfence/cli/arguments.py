"""What the commands' arguments have in common."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from kvfence.errors import ConfigError

DEFAULT_POLICY = Path("policies")


def setting_flag(variable: str, default: str, meaning: str, metavar: str | None = None) -> Any:
    """Returns a flag that overrides the variable `KVFENCE_{variable}`."""
    return Option(help=meaning, metavar=metavar, show_default=f"KVFENCE_{variable}, or {default}")


PolicyFlag = Annotated[Path | None, setting_flag("POLICY", "policies", "A YAML file, or a folder of them.")]
Url = Annotated[
    str | None, Option(help="The admin port, such as http://127.0.0.1:8081.", show_default="from KVFENCE_ADMIN_LISTEN")
]
CaFile = Annotated[Path | None, Option(help="Verify the admin port's certificate against this bundle.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
FromDay = Annotated[str | None, Option("--from", metavar="DATE", help="The first day (UTC), such as 2027-06-01.")]
ToDay = Annotated[str | None, Option("--to", metavar="DATE", help="The last day (UTC), which is included.")]


def checked(label: str, kind: Any, value: str | None) -> Any:
    """Validates `value` as the policy type `kind`. Unlike a usage error, the message does not repeat the value."""
    from pydantic import TypeAdapter, ValidationError

    from kvfence.policy.advice import advise

    try:
        return None if value is None else TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise ConfigError(f"{label} {advise(error.errors()[0])}.") from None
