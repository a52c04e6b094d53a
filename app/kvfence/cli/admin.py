"""`kvfence status` and `kvfence erase`: clients of the admin API."""

import json
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

from typer import Argument, Exit, Option, echo

Url = Annotated[
    str | None, Option(help="The admin port, such as http://127.0.0.1:8081.", show_default="from KVFENCE_ADMIN_LISTEN")
]
CaFile = Annotated[Path | None, Option(help="Verify the admin port's certificate against this bundle.")]


def status(
    url: Url = None, ca_file: CaFile = None, as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False
) -> None:
    """Show each tenant's figures, each upstream's state, and whether the policy is stale. Needs KVFENCE_ADMIN_KEY."""
    from kvfence.cli.admin_client import call, show_stale_policy, show_status

    figures = {}
    for path in ("/policy", "/upstreams", "/tenants"):
        figures.update(call("GET", path, url, ca_file))
    if as_json:
        echo(json.dumps(figures, indent=2))
    else:
        show_status(figures)
        show_stale_policy(figures["policy"])


def erase(
    tenant: Annotated[str, Argument(help="It need not be in the policy any more.")],
    url: Url = None,
    ca_file: CaFile = None,
) -> None:
    """Erase a tenant's cached answers, vectors and KV blocks, and print the receipt. Needs KVFENCE_ADMIN_KEY."""
    from kvfence.cli.admin_client import call

    receipt = call("DELETE", f"/tenants/{quote(tenant, safe='')}/cache", url, ca_file)
    echo(json.dumps(receipt, indent=2))
    if not receipt["in_policy"] and not receipt["entries"]:
        echo("That tenant is not in the policy, and had nothing stored. Check the name.", err=True)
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
