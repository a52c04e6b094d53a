"""Prints lists."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich.console import Console

PREFIX_HEADINGS = ("Name", "Route", "Model", "Replica", "State", "Tokens", "Saved", "Why")
_AMOUNTS = ("requests", "hits", "prompt_tokens", "cached_tokens", "completion_tokens", "saved_tokens")


def printable(text: str) -> str:
    """Escapes unprintable characters, so that hidden ones show and the terminal obeys none."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def print_rows(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints plain columns, which suit a pipe and stay quick with 100,000 rows."""
    table = [headings, *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    print("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table))


def print_usage(totals: Sequence[dict[str, Any]], groups: Sequence[str]) -> None:
    """Each holder of a tenant's name has totals of its own. Only a name with several says which holder it is."""
    holders = Counter(tenant for tenant, _ in {(row.get("tenant"), row.get("incarnation")) for row in totals})
    labels = [*dict.fromkeys(groups), *["key_name"] * ("key_id" in groups)]
    amounts = [*_AMOUNTS, *["unpriced_requests"] * any(row["cost"] and row["unpriced_requests"] for row in totals)]

    def label(row: dict[str, Any], name: str) -> str:
        if name == "tenant" and holders[row[name]] > 1:
            return f"{row[name]} ({row['incarnation'] or 'first'}, {row['first_day']} to {row['last_day']})"
        # A client chooses the model's name, which must not steer the terminal.
        return printable(row[name] or "-")

    in_order = sorted(totals, key=lambda row: [row[name] or "" for name in (*labels, "first_day", "last_day")])
    lines = [
        (*(label(row, name) for name in labels), *(f"{row[name]:,}" for name in amounts), row["cost"] or "-")
        for row in in_order
    ]
    print_rows([name.upper() for name in (*labels, *amounts, "cost")], lines)


def prefix_rows(prefixes: Iterable[dict[str, Any]]) -> Iterator[tuple[str, ...]]:
    for prefix in prefixes:
        head = prefix["name"], prefix["route"]
        for one in prefix["engines"]:
            figures = f"{one['tokens']:,}", f"{one['saved_tokens']:,}"
            yield *head, one["model"], one["url"], one["state"], *figures, one["reason"] or ""
        if not prefix["engines"]:
            yield *head, *"-" * 5, "no engine is known to serve its models"


def wide_console() -> Console:
    """Returns a console that is 200 columns wide, not 80, when output goes to a pipe or a file."""
    console = Console()
    return console if console.is_terminal else Console(width=200)
