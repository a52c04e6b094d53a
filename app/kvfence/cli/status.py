"""What `kvfence status` prints: health first, then the upstreams, then the tenants."""

from collections import Counter
from typing import Any

from jinja2.filters import do_filesizeformat
from rich import box
from rich.table import Table
from rich.text import Text

from kvfence.cli.tables import PREFIX_HEADINGS, prefix_rows, wide_console

BUSIEST = 20
_NONE_OF_ITS_OWN = "Your tenants have no problem of their own. Your role does not show the gateway's."
_COUNTS = {
    "Requests": "requests",
    "Tokens used": "tokens_used",
    "Reused by the engine": "tokens_cached",
    "Saved by hits": "tokens_saved",
    "Findings": "findings",
    "Refusals": "refusals",
}
_LEVELS = {"good": "green", "warning": "yellow", "fault": "bold red"}
_STYLES = {
    "isolated": "green",
    "uncached": "blue",
    "proven": "green",
    "dedicated": "green",
    "fenced": "blue",
    "leaking": "bold red",
    "down": "red",
}

Json = dict[str, Any]


def show_problems(state: Json) -> None:
    console = wide_console()
    if summary := state.get("summary"):
        console.print(Text(summary["sentence"], _LEVELS[summary["level"]]))
    for problem in state["problems"]:
        style = _LEVELS[problem["level"]]
        console.print(Text.assemble((f"{problem['level']}: {problem['what']}", style), "\n", problem["remedy"]))
    if not state["problems"]:
        console.print(Text("No problem is known." if "upstreams" in state else _NONE_OF_ITS_OWN, "green"))


def show_status(state: Json, tenants: list[Json], every: bool) -> None:
    show_problems(state)
    busiest = sorted(tenants, key=lambda one: -one["requests"])[: None if every else BUSIEST]
    console = wide_console()
    if "upstreams" in state:
        console.print(_upstreams(state["upstreams"]), *_plugins(state["upstreams"]), *_prefixes(state["prefixes"]))
    console.print(_tenants(busiest))
    if len(busiest) < len(tenants):
        console.print(Text(f"These are the {len(busiest)} busiest of {len(tenants):,} tenants. --all lists them all."))


def show_tenant(state: Json, tenant: Json) -> None:
    show_problems(state)
    reasons = Table("Outcome", "Reason", "Requests", "Why, and what would change it", box=box.SIMPLE_HEAD)
    for one in tenant["reasons"]:
        reasons.add_row(one["outcome"], one["reason"] or "-", f"{one['requests']:,}", Text(one["advice"]))
    findings = [
        Text(f"The rule {rule} matched {count:,} requests.") for rule, count in tenant["findings_by_rule"].items()
    ]
    ending = Text(f"Plan: {tenant['plan'] or 'none'}. Evictions: {tenant['evictions']:,}.")
    idle = Text("No request has reached the cache within its TTL.")
    for part in (_tenants([tenant]), reasons if tenant["reasons"] else idle, *findings, ending):
        wide_console().print(part)


def _tenants(tenants: list[Json]) -> Table:
    table = Table("Tenant", "Entries", "Size", "Hit rate", *_COUNTS, "Most missed by", box=box.SIMPLE_HEAD)
    for one in tenants:
        cells = (
            one["tenant"] + " (suspended)" * one["disabled"],
            f"{one['entries']:,} / {one['max_entries']:,}",
            f"{do_filesizeformat(one['bytes'], True)} / {do_filesizeformat(one['max_bytes'], True)}",
            "-" if one["hit_rate"] is None else f"{one['hit_rate']:.0%}",
            *[f"{one[name]:,}" for name in _COUNTS.values()],
            next((why["reason"] or why["outcome"] for why in one["reasons"] if why["outcome"] != "hit"), "-"),
        )
        table.add_row(*map(Text, cells))  # Rich would search a string for markup, which doubles its time.
    return table


def _upstreams(upstreams: list[Json]) -> Table:
    channels = ("Prefix", "Media", "Grammar", "Eviction")
    table = Table("Upstream", "Engine", "Running", "Queued", "Replica", "State", *channels, "Why", box=box.SIMPLE_HEAD)
    for one in upstreams:
        load = Text(one["upstream"]), one["engine"], f"{one['running']} / {one['max_concurrency']}", str(one["queued"])
        for replica in (*one["routers"], *one["replicas"]):
            why = next((check["reason"] for check in replica["canary"] if check["verdict"] == replica["state"]), "")
            if replica["state"] == "unverified":
                why = replica["channels"][0]["remedy"] or why  # Its commands are complete.
            states = [replica["state"], *(channel["state"] for channel in replica["channels"])]
            styled = [Text(state, _STYLES.get(state, "yellow")) for state in states]
            styled += [Text("")] * (len(channels) + 1 - len(styled))
            table.add_row(*load, Text(replica["url"] + " (router)" * (replica in one["routers"])), *styled, Text(why))
    return table


def _prefixes(prefixes: list[Json]) -> list[Table]:
    table = Table("Public prefix", *PREFIX_HEADINGS[1:], box=box.SIMPLE_HEAD)
    for row in prefix_rows(prefixes):
        table.add_row(*map(Text, row))
    return [table] if table.rows else []


def _plugins(upstreams: list[Json]) -> list[Table]:
    table = Table("Replica", "vLLM plugin", "Tenant", "Resident tokens", box=box.SIMPLE_HEAD)
    for replica in (replica for upstream in upstreams for replica in upstream["replicas"]):
        if plugin := replica["plugin"]:
            off = f"{'installed but off' if plugin.get('installed') else 'off'}: {plugin['reason']}"
            state = f"active, with {plugin['pool_tokens']:,} tokens" if plugin["active"] else off
            table.add_row(Text(replica["url"]), Text(state))
            for tenant, tokens in Counter(plugin["resident_tokens"]).most_common(BUSIEST):
                table.add_row("", "", Text(tenant), f"{tokens:,}")
    return [table] if table.rows else []
