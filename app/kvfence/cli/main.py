"""The CLI commands. Each imports its dependencies when it runs, so that `--help` is quick."""

import gc
import sys
from typing import Annotated

import typer

from kvfence.cli import key, operator, prefix, tenant
from kvfence.cli.admin import erase, status
from kvfence.cli.audit import command as audit
from kvfence.cli.calibrate.command import calibrate
from kvfence.cli.check.command import check
from kvfence.cli.demo.command import demo
from kvfence.cli.examples import EXAMPLES
from kvfence.cli.init import init
from kvfence.cli.probe.command import probe
from kvfence.cli.scan.command import scan
from kvfence.cli.serve import serve
from kvfence.errors import KvfenceError

_ALLOCATIONS_PER_COLLECTION = 50_000


def main() -> None:
    # Imports and policies make many objects and little garbage, which the default pace would walk again and again.
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    try:
        build_app()(prog_name="kvfence")
    except KvfenceError as error:
        typer.echo(str(error), err=True)
        sys.exit(1)


def build_app() -> typer.Typer:
    # Typer's own tracebacks can show local variables, and those hold keys.
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback(epilog=EXAMPLES[""])(_kvfence)
    for command in (demo, serve, init, check, status, erase, tenant.usage, probe, scan, calibrate):
        app.command(epilog=EXAMPLES[command.__name__])(command)
    for name, group in {"tenant": tenant, "key": key, "operator": operator, "audit": audit, "prefix": prefix}.items():
        app.add_typer(group.build_commands(), name=name)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"kvfence {version('kvfence')}")
        raise typer.Exit


def _kvfence(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Lets tenants share LLM inference servers without sharing a cache."""
