"""Prints lists."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console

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
