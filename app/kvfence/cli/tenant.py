"""`kvfence tenant` and `kvfence usage`: clients of the admin API."""

import json
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from kvfence.cli.arguments import AsJson, CaFile, FromDay, ToDay, Url
from kvfence.cli.examples import EXAMPLES
from kvfence.errors import ConfigError

TenantId = Annotated[str, typer.Argument(metavar="TENANT")]
PlanFlag = Annotated[str | None, typer.Option("--plan", help="One of the policy's plans.")]
Fields = Annotated[
    list[str] | None,
    typer.Argument(metavar="[FIELD=VALUE]...", help="Such as cache_policy.ttl_seconds=900. A value may be JSON."),
]
_GROUP_BY = "Total by any of day, month, tenant, model, engine_model, key_id and user, with commas."


def build_commands() -> typer.Typer:
    meaning = "Add, change, suspend and remove the database's tenants. Needs KVFENCE_ADMIN_KEY."
    commands = typer.Typer(no_args_is_help=True, help=meaning, epilog=EXAMPLES["tenant"])
    named: dict[str, Callable[..., None]] = {
        "list": list_tenants,
        "add": add,
        "set": change,
        "suspend": suspend,
        "resume": resume,
        "remove": remove,
    }
    for name, command in named.items():
        commands.command(name, epilog=EXAMPLES[f"tenant {name}"])(command)
    return commands


def list_tenants(url: Url = None, ca_file: CaFile = None, as_json: AsJson = False) -> None:
    """List every tenant, with its plan and where it comes from."""
    from kvfence.cli.admin_client import AdminClient
    from kvfence.cli.tables import print_rows

    tenants = list(AdminClient(url, ca_file).pages("/tenants", "tenants", figures="false"))
    if as_json:
        return typer.echo(json.dumps(tenants, indent=2))
    rows = [
        (one["tenant"], one["plan"] or "-", "suspended" if one["disabled"] else "active", one["file"] or "database")
        for one in tenants
    ]
    print_rows(("TENANT", "PLAN", "STATUS", "FROM"), rows)


def add(
    tenant: TenantId, fields: Fields = None, plan: PlanFlag = None, url: Url = None, ca_file: CaFile = None
) -> None:
    """Add a tenant. It never changes one that exists."""
    _write("PUT", tenant, settings_from(fields, plan=plan), url, ca_file)


def change(
    tenant: TenantId, fields: Fields = None, plan: PlanFlag = None, url: Url = None, ca_file: CaFile = None
) -> None:
    """Change some of a tenant's settings. The value null removes one, so that its plan's applies."""
    if not (settings := settings_from(fields, plan=plan)):
        raise ConfigError("There is nothing to set. Give --plan, or FIELD=VALUE.")
    _write("PATCH", tenant, settings, url, ca_file)


def suspend(tenant: TenantId, url: Url = None, ca_file: CaFile = None) -> None:
    """Refuse a tenant's requests. Its keys and its cache stay."""
    _write("PATCH", tenant, {"disabled": True}, url, ca_file)


def resume(tenant: TenantId, url: Url = None, ca_file: CaFile = None) -> None:
    """Serve a suspended tenant again."""
    _write("PATCH", tenant, {"disabled": None}, url, ca_file)


def remove(tenant: TenantId, url: Url = None, ca_file: CaFile = None) -> None:
    """Revoke a tenant's keys, erase it and remove it, and print the receipt. Its usage stays."""
    from kvfence.cli.admin import show_receipt
    from kvfence.cli.admin_client import AdminClient, tenant_path

    show_receipt(AdminClient(url, ca_file).call("DELETE", tenant_path(tenant)))


def usage(
    tenant: Annotated[str | None, typer.Option(metavar="ID", help="Only this tenant.")] = None,
    first: FromDay = None,
    last: ToDay = None,
    group_by: Annotated[str | None, typer.Option(metavar="COLUMNS", help=_GROUP_BY)] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every row or total, as JSON.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="The same, as plain CSV.")] = False,
    as_excel: Annotated[bool, typer.Option("--excel", help="The same, as CSV that Excel opens rightly.")] = False,
    url: Url = None,
    ca_file: CaFile = None,
) -> None:
    """Total each tenant's requests, tokens and cost, from the ledger. Needs KVFENCE_ADMIN_KEY."""
    from kvfence.cli.admin_client import AdminClient
    from kvfence.cli.tables import print_usage

    formats = [name for name, is_wanted in {"json": as_json, "csv": as_csv, "excel": as_excel}.items() if is_wanted]
    if len(formats) > 1:
        raise ConfigError("Give only one of --json, --csv and --excel.")
    client = AdminClient(url, ca_file)
    query = {"tenant": tenant, "from": first, "to": last, "group_by": group_by}
    if formats:
        # Nothing is printed until all has come, so that a part of the rows cannot pass for a bill.
        pieces = client.download("GET", "/usage", query | {"format": formats[0]})
        sys.stdout.buffer.writelines([*pieces, b"\n" * as_json])
    else:
        groups = "tenant" if group_by is None else group_by
        print_usage(client.call("GET", "/usage", query | {"group_by": groups})["data"], groups.split(","))


def _write(method: str, tenant: str, body: dict[str, Any], url: Url, ca_file: CaFile) -> None:
    from kvfence.cli.admin_client import AdminClient, tenant_path

    headers = {"if-none-match": "*"} if method == "PUT" else {}
    typer.echo(json.dumps(AdminClient(url, ca_file).call(method, tenant_path(tenant), None, body, headers), indent=2))


def settings_from(fields: list[str] | None, **flags: object) -> dict[str, Any]:
    settings: dict[str, Any] = {name: value for name, value in flags.items() if value is not None}
    for field in fields or ():
        path, equals, value = field.partition("=")
        *sections, name = path.split(".")
        holder = settings
        for section in sections:
            holder = holder.setdefault(section, {}) if isinstance(holder, dict) else holder
        if not (equals and isinstance(holder, dict)):
            raise ConfigError("Write each setting once, as FIELD=VALUE, such as limit_policy.tokens_per_month=1000000.")
        holder[name] = _value(value)
    return settings


def _value(text: str) -> Any:
    """A number stays text, as in a policy file, so that a plan may be named 2027."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    return text if type(value) in (int, float) else value
