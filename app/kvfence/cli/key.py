"""`kvfence key new`, `list` and `revoke`."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from kvfence.cli.arguments import DEFAULT_POLICY, checked
from kvfence.cli.examples import EXAMPLES
from kvfence.errors import ConfigError

PolicyPath = Annotated[Path, typer.Option(envvar="KVFENCE_POLICY", help="A YAML file, or a folder of them.")]


def build_commands() -> typer.Typer:
    commands = typer.Typer(no_args_is_help=True, help="Make, list and revoke API keys.", epilog=EXAMPLES["key"])
    commands.command("new", epilog=EXAMPLES["key new"])(new)
    commands.command("list", epilog=EXAMPLES["key list"])(list_keys)
    commands.command("revoke", epilog=EXAMPLES["key revoke"])(revoke)
    return commands


def new(
    tenant: Annotated[str, typer.Argument(metavar="TENANT", help="Added to the policy if it is new.")],
    name: Annotated[str | None, typer.Option(help="A label, for `key list`.")] = None,
    expires: Annotated[
        str | None, typer.Option(metavar="DATE", help="The last day (UTC) on which it works, such as 2027-06-30.")
    ] = None,
    policy: PolicyPath = DEFAULT_POLICY,
) -> None:
    """Add a key's digest to the policy, and print the key once."""
    from kvfence.auth.keys import digest_of, new_api_key
    from kvfence.policy.edit import add_key
    from kvfence.policy.models import ApiKey
    from kvfence.policy.values import Expiry, Name, TenantName

    checked("TENANT", TenantName, tenant)
    checked("--name", Name, name)
    if _has_passed(checked("--expires", Expiry, expires)):
        raise ConfigError("--expires is in the past, so the key would never work; give a later day.")
    api_key = new_api_key()
    digest = digest_of(api_key)
    is_new = add_key(policy, tenant, digest, name, expires)
    typer.echo(api_key)
    owner = f"the new tenant {tenant}" if is_new else tenant
    typer.echo(f"Added key {ApiKey(digest=digest).id} to {owner}. It cannot be shown again.", err=True)


def list_keys(policy: PolicyPath = DEFAULT_POLICY) -> None:
    """List each key's id, tenant, status, expiry and name."""
    from kvfence.policy.loader import load_policy
    from kvfence.policy.withdrawal import tombstone_of

    rows = [("ID", "TENANT", "STATUS", "EXPIRES", "NAME")]
    for name, tenant in load_policy(policy).tenants.items():
        for key in tenant.keys:
            status = "expired" if _has_passed(key.expires) else "disabled" if tenant.disabled else "active"
            status = "revoked" if key.digest == tombstone_of(key.digest) else status
            rows.append((key.id, name, status, key.expires.isoformat() if key.expires else "never", key.name or "-"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        typer.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def revoke(
    key_id: Annotated[str, typer.Argument(metavar="ID", help="As in `key list` and the audit record.")],
    policy: PolicyPath = DEFAULT_POLICY,
) -> None:
    """Remove a key from the policy, even one that has a mistake elsewhere."""
    from kvfence.policy.edit import revoke_key
    from kvfence.policy.loader import load_policy

    tenant = revoke_key(policy, key_id)
    typer.echo(f"Revoked key {key_id} of {tenant}." if tenant else f"Revoked key {key_id}.", err=True)
    try:
        load_policy(policy)
    except ConfigError as error:
        typer.echo(f"Running gateways apply that, but still reject the rest of the policy:\n{error}", err=True)


def _has_passed(moment: datetime | None) -> bool:
    return moment is not None and moment <= datetime.now(UTC)
