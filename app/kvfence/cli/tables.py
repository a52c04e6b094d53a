"""The tables of `kvfence status`."""

from typing import Any

from rich import box, filesize
from rich.console import Console
from rich.table import Table
from rich.text import Text

_COUNTS = {
    "Requests": "requests",
    "Tokens used": "tokens_used",
    "Tokens saved": "tokens_saved",
    "Findings": "findings",
    "Refusals": "refusals",
}
_STYLES = {"isolated": "green", "leaking": "bold red", "down": "red"}


def wide_console() -> Console:
    """Into a pipe or a file, lines are not folded at 80 columns."""
    console = Console()
    return console if console.is_terminal else Console(width=200)


def show_stale_policy(policy: dict[str, Any]) -> None:
    if policy["stale"]:
        headline = f"The policy is stale: its files have been rejected since {policy['since']}."
        lines = [policy["reason"], *(f"In force all the same: {change}." for change in policy["withdrawn"])]
        wide_console().print(Text(headline, "bold red"), *map(Text, lines), sep="\n")


def show_status(figures: dict[str, Any]) -> None:
    tenants = Table("Tenant", "Entries", "Size", "Hit rate", *_COUNTS, box=box.SIMPLE_HEAD)
    for one in figures["tenants"]:
        tenants.add_row(
            Text(one["tenant"] + " (disabled)" * one["disabled"]),
            f"{one['entries']:,} / {one['max_entries']:,}",
            f"{filesize.decimal(one['bytes'])} / {filesize.decimal(one['max_bytes'])}",
            "-" if one["hit_rate"] is None else f"{one['hit_rate']:.0%}",
            *[f"{one[name]:,}" for name in _COUNTS.values()],
        )
    upstreams = Table("Upstream", "Engine", "Running", "Queued", "Replica", "State", "Why", box=box.SIMPLE_HEAD)
    for one in figures["upstreams"]:
        load = (
            Text(one["upstream"]),
            one["engine"],
            f"{one['running']} / {one['max_concurrency']}",
            str(one["queued"]),
        )
        for replica in one["replicas"] or [{"url": "no address", "state": "down", "canary": []}]:
            why = next((check["reason"] for check in replica["canary"] if check["verdict"] == replica["state"]), "")
            upstreams.add_row(
                *load, Text(replica["url"]), Text(replica["state"], _STYLES.get(replica["state"], "yellow")), Text(why)
            )
    wide_console().print(tenants, upstreams)
