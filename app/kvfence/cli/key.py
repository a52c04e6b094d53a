"""`kvfence key new`, `list`, `set` and `revoke`."""

import json
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvfence.cli.arguments import DEFAULT_POLICY, AsJson, CaFile, Url, checked
from kvfence.cli.examples import EXAMPLES
from kvfence.cli.key_source import client_for
from kvfence.errors import ConfigError

if TYPE_CHECKING:
    from kvfence.cli.admin_client import AdminClient

PolicyPath = Annotated[Path, typer.Option(envvar="KVFENCE_POLICY", help="A YAML file, or a folder of them.")]
AdminUrl = Annotated[str | None, typer.Option(help="Use this admin port, and not the policy's files.")]
OfTenant = Annotated[str | None, typer.Option("--tenant", metavar="ID", help="Look only at this tenant's keys.")]
Expires = Annotated[
    str | None, typer.Option(metavar="DATE", help="The last day (UTC) on which it works, such as 2027-06-30.")
]
Models = Annotated[list[str] | None, typer.Option("--model", help="Only this model, or pattern. It may be repeated.")]
User = Annotated[str | None, typer.Option("--user", help="The person whom it stands for.")]
Role = Annotated[str | None, typer.Option("--role", help="owner, or member. With --user, the default is member.")]
Fields = Annotated[
    list[str] | None,
    typer.Argument(metavar="[FIELD=VALUE]...", help="Such as limit_policy.cost_per_month=20. A value may be JSON."),
]


def build_commands() -> typer.Typer:
    commands = typer.Typer(no_args_is_help=True, help="Make, list, change and revoke API keys.", epilog=EXAMPLES["key"])
    commands.command("new", epilog=EXAMPLES["key new"])(new)
    commands.command("list", epilog=EXAMPLES["key list"])(list_keys)
    commands.command("set", epilog=EXAMPLES["key set"])(change)
    commands.command("revoke", epilog=EXAMPLES["key revoke"])(revoke)
    return commands


def new(
    tenant: Annotated[
        str, typer.Argument(metavar="TENANT", help="Without --url, it is added to the policy if it is new.")
    ],
    fields: Fields = None,
    name: Annotated[str | None, typer.Option(help="A label, for `key list`.")] = None,
    expires: Expires = None,
    models: Models = None,
    user: User = None,
    role: Role = None,
    policy: PolicyPath = DEFAULT_POLICY,
    url: AdminUrl = None,
    ca_file: CaFile = None,
) -> None:
    """Make a key, keep its digest, and print the key once."""
    from kvfence.auth.keys import digest_of, new_api_key
    from kvfence.cli.admin_client import tenant_path
    from kvfence.policy.edit import add_key
    from kvfence.policy.models import ApiKey
    from kvfence.policy.values import Name, TenantName

    checked("TENANT", TenantName, tenant)
    checked("--name", Name, name)
    check_expiry(expires)
    is_new, body = False, _settings(fields, name=name, expires=expires, models=models, user=user, role=role)
    if client := client_for(url, ca_file, tenant, policy):
        api_key = client.call("POST", tenant_path(tenant) + "/keys", None, body)["key"]
    else:
        is_new = add_key(policy, tenant, digest_of(api_key := new_api_key()), **body)
    typer.echo(api_key)
    owner = f"the new tenant {tenant}" if is_new else tenant
    typer.echo(f"Added key {ApiKey(digest=digest_of(api_key)).id} to {owner}. It cannot be shown again.", err=True)


def check_expiry(expires: str | None) -> None:
    from kvfence.policy.values import Expiry

    if _has_passed(checked("--expires", Expiry, expires)):
        raise ConfigError("--expires is in the past, so the key would never work; give a later day.")


def _settings(fields: list[str] | None, **flags: object) -> dict[str, Any]:
    from pydantic import ValidationError

    from kvfence.cli.tenant import settings_from
    from kvfence.policy.advice import advise_json, dotted
    from kvfence.policy.models import KeySettings

    settings = settings_from(fields, **flags)
    try:
        KeySettings.model_validate(settings)
    except ValidationError as error:
        fault = error.errors()[0]
        raise ConfigError(f"{dotted(fault['loc'])} {advise_json(fault, KeySettings)}") from None
    return settings


def change(
    tenant: Annotated[str, typer.Argument(metavar="TENANT", help="A tenant of the database.")],
    key_id: Annotated[str, typer.Argument(metavar="ID", help="As in `key list` and the audit record.")],
    fields: Fields = None,
    models: Models = None,
    user: User = None,
    role: Role = None,
    url: Url = None,
    ca_file: CaFile = None,
) -> None:
    """Change a key of the database. The value null removes a setting. For a key in the files, edit them."""
    from kvfence.cli.admin_client import AdminClient, tenant_path

    if not (changes := _settings(fields, models=models, user=user, role=role)):
        raise ConfigError("There is nothing to set. Give --model, --user, --role or FIELD=VALUE.")
    path = f"{tenant_path(tenant)}/keys/{_checked_id(key_id)}"
    typer.echo(json.dumps(AdminClient(url, ca_file).call("PATCH", path, None, changes), indent=2))


def list_keys(
    tenant: OfTenant = None,
    policy: PolicyPath = DEFAULT_POLICY,
    url: AdminUrl = None,
    ca_file: CaFile = None,
    as_json: AsJson = False,
) -> None:
    """List each key's id, tenant, status, expiry, name and rights."""
    from kvfence.cli.tables import print_rows

    client = client_for(url, ca_file, tenant, policy)
    keys = _keys_at(client, tenant) if client else _keys_in(policy, tenant)
    if as_json:
        return typer.echo(json.dumps(list(keys), indent=2))
    rows = [
        (key["id"], key["tenant"], key["status"], key["expires"] or "never", key["name"] or "-", _rights(key))
        for key in keys
    ]
    print_rows(("ID", "TENANT", "STATUS", "EXPIRES", "NAME", "RIGHTS"), rows)


def _rights(key: dict[str, Any]) -> str:
    models = None if key["models"] is None else ",".join(key["models"])
    narrowed = {"user": key["user"], "models": models, **key["limit_policy"]}
    return " ".join([key["role"], *(f"{name}={value}" for name, value in narrowed.items() if value is not None)])


def _keys_in(policy: Path, only: str | None) -> Iterator[dict[str, Any]]:
    from kvfence.policy.loader import load_policy
    from kvfence.policy.withdrawal import tombstone_of

    for name, tenant in load_policy(policy).tenants.items():
        for key in tenant.keys if only in (None, name) else ():
            status = "revoked" if key.digest == tombstone_of(key.digest) else _status(key.expires, tenant.disabled)
            yield {"id": key.id, "tenant": name, "status": status, **key.described()}


def _keys_at(client: "AdminClient", only: str | None) -> Iterator[dict[str, Any]]:
    from kvfence.cli.admin_client import tenant_path
    from kvfence.policy.values import Expiry

    tenants = (
        [client.call("GET", tenant_path(only), {"figures": "false"})]
        if only
        else client.pages("/tenants", "tenants", figures="false")
    )
    for tenant in tenants:
        for key in client.pages(tenant_path(tenant["tenant"]) + "/keys", "keys"):
            expires = checked("expires", Expiry, key["expires"])
            yield {**key, "tenant": tenant["tenant"], "status": _status(expires, tenant["disabled"])}


def _status(expires: datetime | None, is_disabled: bool) -> str:
    return "expired" if _has_passed(expires) else "disabled" if is_disabled else "active"


def revoke(
    key_id: Annotated[str, typer.Argument(metavar="ID", help="As in `key list` and the audit record.")],
    tenant: OfTenant = None,
    policy: PolicyPath = DEFAULT_POLICY,
    url: AdminUrl = None,
    ca_file: CaFile = None,
) -> None:
    """Revoke a key of the files or of the database, even while the policy has a mistake elsewhere."""
    from kvfence.policy.edit import UnknownKeyError

    if client := client_for(url, ca_file, tenant, policy):
        return _revoke_at(client, tenant, key_id)
    if tenant:
        raise ConfigError("No running gateway has that tenant in its database. For a file's key, leave out --tenant.")
    try:
        _revoke_in(policy, key_id)
    except ConfigError as error:
        if policy.exists() and not isinstance(error, UnknownKeyError):
            raise
        _revoke_in_database(key_id, ca_file, not_in_files=error)


def _revoke_in(policy: Path, key_id: str) -> None:
    from kvfence.policy.edit import revoke_key
    from kvfence.policy.loader import load_policy

    tenant = revoke_key(policy, key_id)
    typer.echo(f"Revoked key {key_id} of {tenant}." if tenant else f"Revoked key {key_id}.", err=True)
    try:
        load_policy(policy)
    except ConfigError as error:
        typer.echo(f"Running gateways apply that, but still reject the rest of the policy:\n{error}", err=True)


def _revoke_in_database(key_id: str, ca_file: Path | None, not_in_files: ConfigError) -> None:
    from kvfence.cli.admin_client import AdminClient

    try:
        _revoke_at(AdminClient(None, ca_file), None, key_id)
    except ConfigError as error:
        raise ConfigError(f"{not_in_files} Nor was one revoked in the database: {error}") from None


def _revoke_at(client: "AdminClient", tenant: str | None, key_id: str) -> None:
    from kvfence.cli.admin_client import tenant_path

    revoked = client.call("DELETE", f"{tenant_path(tenant) if tenant else ''}/keys/{_checked_id(key_id)}")
    typer.echo(f"Revoked key {revoked['id']} of {revoked['tenant']}.", err=True)


def _checked_id(key_id: str) -> str:
    if not (named := re.fullmatch(r"(?:sha256:)?([0-9a-f]{12})(?:[0-9a-f]{52})?", key_id.strip().lower())):
        raise ConfigError("ID must be a key's id, of 12 hex digits. `kvfence key list` shows them.")
    return named[1]


def _has_passed(moment: datetime | None) -> bool:
    return moment is not None and moment <= datetime.now(UTC)
