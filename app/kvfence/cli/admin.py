"""`kvfence status` and `kvfence erase`: clients of the admin API."""

import json
from typing import Annotated, Any

from typer import Argument, Exit, Option, echo

from kvfence.cli.arguments import AsJson, CaFile, Url
from kvfence.errors import ConfigError


def status(
    tenant: Annotated[str | None, Argument(help="Show this tenant's reasons for hits, misses and bypasses.")] = None,
    every: Annotated[bool, Option("--all", help="List every tenant, and not only the 20 busiest.")] = False,
    url: Url = None,
    ca_file: CaFile = None,
    as_json: AsJson = False,
) -> None:
    """Show what is wrong, how each upstream is fenced, and the tenants' figures. Needs KVFENCE_ADMIN_KEY."""
    from kvfence.cli.admin_client import AdminClient, AdminRefusalError, tenant_path
    from kvfence.cli.status import show_problems, show_status, show_tenant

    client = AdminClient(url, ca_file)
    state = client.call("GET", "/problems")
    try:
        state |= client.call("GET", "/policy") | client.call("GET", "/upstreams") | client.call("GET", "/prefixes")
    except AdminRefusalError as error:
        # A confined operator is shown only its own tenants.
        if error.code != "forbidden":
            raise
    try:
        tenants = [client.call("GET", tenant_path(tenant))] if tenant else list(client.pages("/tenants", "tenants"))
    except ConfigError:
        # The tenants' figures need the store, and its loss is what the operator has to be told.
        if state["problems"] and not as_json:
            show_problems(state)
        raise
    if as_json:
        echo(json.dumps(state | {"tenants": tenants}, indent=2))
    elif tenant:
        show_tenant(state, tenants[0])
    else:
        show_status(state, tenants, every)


def erase(
    tenant: Annotated[str, Argument(help="It need not be in the policy any more.")],
    user: Annotated[str | None, Option(metavar="NAME", help="Only what this end user's requests stored.")] = None,
    request_id: Annotated[str | None, Option(metavar="ID", help="Only what this request stored.")] = None,
    url: Url = None,
    ca_file: CaFile = None,
) -> None:
    """Erase a tenant's cached answers, vectors and KV blocks, and print the receipt. Needs KVFENCE_ADMIN_KEY."""
    from kvfence.cli.admin_client import AdminClient, tenant_path

    query = {"user": user, "request_id": request_id}
    receipt = AdminClient(url, ca_file).call("DELETE", tenant_path(tenant) + "/cache", query)
    if request_id and not receipt["entries"]:
        echo("That request has nothing stored. If it was a hit, erase its audit record's stored_by.", err=True)
    show_receipt(receipt)


def show_receipt(receipt: dict[str, Any]) -> None:
    """Exits with 1 if something that should have confirmed the erase has not."""
    from kvfence.cache.receipt import unconfirmed_in

    echo(json.dumps(receipt, indent=2))
    if copies := receipt.get("offloaded_copies"):
        echo(copies, err=True)
    if failures := unconfirmed_in(receipt):
        echo("\n".join(failures), err=True)
        raise Exit(1)
