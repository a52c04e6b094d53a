import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvfence.cli.arguments import FromDay, ToDay, checked
from kvfence.cli.examples import EXAMPLES
from kvfence.errors import ConfigError

if TYPE_CHECKING:
    from kvfence.cli.audit.report import Period

_KEY = re.compile(r"ed25519:[0-9a-f]{64}")

Files = Annotated[list[Path], typer.Argument(metavar="FILE...", help="Logs of any gateways, in any order; .gz too.")]
Keys = Annotated[
    list[str] | None,
    typer.Option(
        "--key", help="A public key from `kvfence audit key`. Repeat it for more.", show_default="from KVFENCE_SECRET"
    ),
]
Partial = Annotated[bool, typer.Option("--partial", help="The log begins before these files, or goes on after them.")]
AllowUnchained = Annotated[
    bool, typer.Option("--allow-unchained", help="Accept the records of release 0.1.0, which have no chain.")
]


def build_commands() -> typer.Typer:
    commands = typer.Typer(no_args_is_help=True, help="Check audit logs, and report on them.", epilog=EXAMPLES["audit"])
    for command in (verify, report, key):
        commands.command(epilog=EXAMPLES[f"audit {command.__name__}"])(command)
    return commands


def verify(files: Files, keys: Keys = None, partial: Partial = False, allow_unchained: AllowUnchained = False) -> None:
    """Look for edited, removed or reordered records. Exits with 0 if intact, 1 if altered, 2 if it could not run."""
    from kvfence.cli.audit.verifier import Verifier

    with _could_not_run():
        verifier = Verifier(_public_keys(keys), partial, allow_unchained)
        deque(verifier.records_of(files), maxlen=0)
    found = verifier.integrity
    figures = [f"  {label}: {value}" for label, value in found.figures().items()]
    typer.echo("\n".join([*found.faults, found.headline, *figures]))
    raise typer.Exit(int(found.fault_count > 0))


def report(
    files: Files,
    html: Annotated[Path, typer.Option(metavar="FILE", help="Where to write the page.")],
    tenant: Annotated[str | None, typer.Option(metavar="ID", help="Report on this tenant alone.")] = None,
    first: FromDay = None,
    last: ToDay = None,
    keys: Keys = None,
    partial: Partial = False,
    allow_unchained: AllowUnchained = False,
) -> None:
    """Write one page of evidence for an auditor. Exits as `verify` does, and with 1 if a hit had a wrong origin."""
    from kvfence.cli.audit.report import Evidence, report_page
    from kvfence.cli.audit.verifier import Verifier

    with _could_not_run():
        if not html.parent.is_dir() or html.is_dir() or html.resolve() in map(Path.resolve, files):
            raise ConfigError("--html must name a file in a folder that exists, and none of the logs.")
        verifier = Verifier(keys := _public_keys(keys), partial, allow_unchained)
        evidence = Evidence(tenant, _period(first, last))
        evidence.gather(verifier.records_of(files))
        html.write_text(report_page(evidence, verifier.integrity, files, keys), encoding="utf-8", errors="replace")
    traced = f"{evidence.traced.count:,} of {evidence.outcomes['hit']:,} hits are traced"
    typer.echo(f"{verifier.integrity.headline}\nWrote {html}. Requests: {evidence.outcomes.total():,}; {traced}.")
    raise typer.Exit(int(bool(verifier.integrity.fault_count or evidence.misattributed.count)))


def key() -> None:
    """Print the public key that checks the logs, and in a rotation the previous one too. Needs the secret."""
    with _could_not_run():
        if not (keys := _public_keys(None)):
            raise ConfigError("KVFENCE_SECRET is not set, and there is no state folder. Set it, or KVFENCE_STATE_DIR.")
    typer.echo("\n".join(keys))


@contextmanager
def _could_not_run() -> Iterator[None]:
    """Status 1 means that a log was altered, so every other failure gets 2."""
    from sqlite3 import OperationalError

    try:
        yield
    except (ConfigError, OSError, OperationalError) as error:
        typer.echo(str(error), err=True)
        raise typer.Exit(2) from None


def _public_keys(given: list[str] | None) -> list[str]:
    from kvfence.auth.keys import Keyring
    from kvfence.cli.state import with_state
    from kvfence.settings import load_settings
    from kvfence.telemetry.chain import KEY_LABEL, public_key_of

    if given:
        if not all(map(_KEY.fullmatch, keys := " ".join(given).lower().split() or [""])):
            raise ConfigError("--key must be `ed25519:` and 64 hex digits, as `kvfence audit key` prints it.")
        return keys
    settings = with_state(load_settings())
    seeds = Keyring.of(settings).derive_each(KEY_LABEL) if "secret" in settings.model_fields_set else []
    return list(map(public_key_of, seeds))


def _period(first: str | None, last: str | None) -> "Period":
    from kvfence.cli.audit.report import Period
    from kvfence.policy.values import Day

    period = Period(checked("--from", Day, first) or date.min, checked("--to", Day, last) or date.max)
    if period.first > period.last:
        raise ConfigError("--from is after --to.")
    return period
