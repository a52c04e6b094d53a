"""`kvfence operator key` and `list`. Operators are only in the policy's files."""

import json
from typing import Annotated

import typer

from kvfence.cli.arguments import DEFAULT_POLICY, AsJson, checked
from kvfence.cli.examples import EXAMPLES
from kvfence.cli.key import Expires, PolicyPath, check_expiry
from kvfence.errors import ConfigError


def build_commands() -> typer.Typer:
    meaning = "Give operators keys to the admin API and the console."
    commands = typer.Typer(no_args_is_help=True, help=meaning, epilog=EXAMPLES["operator"])
    commands.command("key", epilog=EXAMPLES["operator key"])(new_key)
    commands.command("list", epilog=EXAMPLES["operator list"])(list_operators)
    return commands


def new_key(
    operator: Annotated[str, typer.Argument(metavar="NAME", help="It is added to the policy if it is new.")],
    role: Annotated[str | None, typer.Option(help="For a new operator: viewer, manager or admin.")] = None,
    tenants: Annotated[
        list[str] | None,
        typer.Option("--tenant", metavar="PATTERN", help="Confine a new operator to it. Repeat it for several."),
    ] = None,
    expires: Expires = None,
    policy: PolicyPath = DEFAULT_POLICY,
) -> None:
    """Make an operator's key, keep its digest in the policy, and print the key once."""
    from kvfence.auth.keys import digest_of, new_api_key
    from kvfence.policy.edit import add_operator_key
    from kvfence.policy.models import KeyDigest, OperatorRole
    from kvfence.policy.values import OperatorName, TenantName

    checked("NAME", OperatorName, operator)
    checked("--role", OperatorRole, role)
    patterns = [checked("--tenant", TenantName, pattern) for pattern in tenants or ()]
    if patterns and role in (None, "admin"):
        raise ConfigError("--tenant needs --role viewer or --role manager, since an admin cannot be confined.")
    check_expiry(expires)
    digest = digest_of(api_key := new_api_key())
    add_operator_key(policy, operator, digest, expires, role, patterns)
    typer.echo(api_key)
    typer.echo(
        f"Added key {KeyDigest(digest=digest).id} to the operator {operator}. It cannot be shown again.", err=True
    )


def list_operators(policy: PolicyPath = DEFAULT_POLICY, as_json: AsJson = False) -> None:
    """List each operator's role, tenants, groups and the ids of its keys."""
    from kvfence.cli.tables import print_rows
    from kvfence.policy.loader import load_policy

    operators = load_policy(policy).operators
    if as_json:
        return typer.echo(
            json.dumps([{"operator": name, **one.described()} for name, one in operators.items()], indent=2)
        )
    rows = [
        (
            name,
            one.role,
            ", ".join(one.tenants) or "all",
            ", ".join(one.groups) or "-",
            " ".join(key.id for key in one.keys) or "-",
        )
        for name, one in operators.items()
    ]
    print_rows(("OPERATOR", "ROLE", "TENANTS", "GROUPS", "KEYS"), rows)
