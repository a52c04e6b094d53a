"""Prints the admin API's figures as tables."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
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
_AMOUNTS = ("requests", "hits", "prompt_tokens", "cached_tokens", "completion_tokens", "saved_tokens")


def print_rows(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints plain columns, which suit a pipe and stay quick with 100,000 rows."""
    table = [headings, *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    print("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table))


def print_usage(rows: Iterable[dict[str, Any]]) -> None:
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for row in rows:
        totals[row["tenant"]].update({name: row[name] for name in _AMOUNTS})
    lines = [(tenant, *(f"{total[name]:,}" for name in _AMOUNTS)) for tenant, total in sorted(totals.items())]
    print_rows(["TENANT", *map(str.upper, _AMOUNTS)], lines)


def wide_console() -> Console:
    """Returns a console that is 200 columns wide, not 80, when output goes to a pipe or a file."""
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
    wide_console().print(tenants, upstreams, _plugins(figures["upstreams"]))


def _plugins(upstreams: list[dict[str, Any]]) -> Table:
    table = Table("Replica", "vLLM plugin", "Tenant", "Resident tokens", box=box.SIMPLE_HEAD)
    for replica in (replica for upstream in upstreams for replica in upstream["replicas"]):
        plugin = replica["plugin"] or {"active": False, "reason": "", "resident_tokens": {}}
        off = f"off: {plugin['reason']}" if replica["plugin"] else "no answer"
        state = f"active, with {plugin['pool_tokens']:,} tokens" if plugin["active"] else off
        table.add_row(Text(replica["url"]), Text(state))
        for tenant, tokens in plugin["resident_tokens"].items():
            table.add_row("", "", Text(tenant), f"{tokens:,}")
    return table
