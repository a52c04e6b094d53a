"""Prints lists."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any

from rich.console import Console

PREFIX_HEADINGS = ("Name", "Route", "Model", "Replica", "State", "Tokens", "Saved", "Why")
_AMOUNTS = ("requests", "hits", "prompt_tokens", "cached_tokens", "completion_tokens", "saved_tokens")


def print_rows(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints plain columns, which suit a pipe and stay quick with 100,000 rows."""
    table = [headings, *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    print("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table))


def print_usage(totals: Sequence[dict[str, Any]]) -> None:
    """Takes the totals by tenant, in which each holder of a name has a row of its own."""
    holders = Counter(row["tenant"] for row in totals)

    def label(row: dict[str, Any]) -> str:
        which = f" ({row['incarnation'] or 'first'}, {row['first_day']} to {row['last_day']})"
        return f"{row['tenant']}{which if holders[row['tenant']] > 1 else ''}"

    in_order = sorted(totals, key=itemgetter("tenant", "first_day", "last_day"))
    lines = [(label(row), *(f"{row[name]:,}" for name in _AMOUNTS)) for row in in_order]
    print_rows(["TENANT", *map(str.upper, _AMOUNTS)], lines)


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
