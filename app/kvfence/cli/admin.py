"""`kvfence status` and `kvfence erase`: clients of the admin API."""

import json
from typing import Annotated, Any

from typer import Argument, Exit, Option, echo

from kvfence.cli.arguments import AsJson, CaFile, Url


def status(url: Url = None, ca_file: CaFile = None, as_json: AsJson = False) -> None:
    """Show each tenant's figures, each upstream's state, and whether the policy is stale. Needs KVFENCE_ADMIN_KEY."""
    from kvfence.cli.admin_client import AdminClient
    from kvfence.cli.tables import show_stale_policy, show_status

    client = AdminClient(url, ca_file)
    figures = client.call("GET", "/policy") | client.call("GET", "/upstreams")
    figures["tenants"] = list(client.pages("/tenants", "tenants"))
    if as_json:
        echo(json.dumps(figures, indent=2))
    else:
        show_status(figures)
        show_stale_policy(figures["policy"])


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
    if not receipt["in_policy"] and not receipt["entries"]:
        echo("That tenant is not in the policy, and had nothing stored. Check the name.", err=True)
    elif request_id and not receipt["entries"]:
        echo("That request has nothing stored. If it was a hit, erase its audit record's stored_by.", err=True)
    show_receipt(receipt)


def show_receipt(receipt: dict[str, Any]) -> None:
    """Exits with 1 if something that should have confirmed the erase has not."""
    echo(json.dumps(receipt, indent=2))
    failures = [
        f"{engine['url']} did not confirm that it freed the tenant's blocks. {engine['reason']} Erase again."
        for engine in receipt["engines"]
        if engine["has_plugin"] and not engine["confirmed"]
    ]
    if receipt["redis_replicas_confirmed"] < receipt["redis_replicas"]:
        failures += ["A Redis replica is away, or did not confirm the erase in time. Bring it back, and erase again."]
    if failures:
        echo("\n".join(failures), err=True)
        raise Exit(1)
