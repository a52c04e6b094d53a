import typer

from kvfence.cli.capture.command import capture
from kvfence.cli.examples import EXAMPLES


def build_commands() -> typer.Typer:
    commands = typer.Typer(no_args_is_help=True, help="Manage public prefixes.", epilog=EXAMPLES["prefix"])
    commands.command(epilog=EXAMPLES["prefix capture"])(capture)
    return commands
