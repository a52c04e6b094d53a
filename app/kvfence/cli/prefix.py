import json

import typer

from kvfence.cli.arguments import AsJson, CaFile, Url
from kvfence.cli.capture.command import capture
from kvfence.cli.examples import EXAMPLES


def build_commands() -> typer.Typer:
    commands = typer.Typer(no_args_is_help=True, help="Manage public prefixes.", epilog=EXAMPLES["prefix"])
    commands.command(epilog=EXAMPLES["prefix capture"])(capture)
    commands.command("list", epilog=EXAMPLES["prefix list"])(list_prefixes)
    return commands


def list_prefixes(url: Url = None, ca_file: CaFile = None, as_json: AsJson = False) -> None:
    """List each public prefix: its tokens, the engines that hold it, and what it has saved. Needs KVFENCE_ADMIN_KEY."""
    from kvfence.cli.admin_client import AdminClient
    from kvfence.cli.tables import PREFIX_HEADINGS, prefix_rows, print_rows

    prefixes = AdminClient(url, ca_file).call("GET", "/prefixes")["prefixes"]
    if as_json:
        return typer.echo(json.dumps(prefixes, indent=2))
    print_rows([heading.upper() for heading in PREFIX_HEADINGS], prefix_rows(prefixes))
