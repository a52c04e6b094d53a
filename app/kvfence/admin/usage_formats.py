"""Writes rows of usage as JSON, as plain CSV, or as CSV for Excel."""

import csv
import io
import re
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from itertools import starmap
from typing import Any

import msgspec

Rows = Sequence[Sequence[Any]]
Cells = Callable[[str, Sequence[Any]], Iterable[Any]]
"""Takes a column's name and values, and returns its cells."""

_NAMES = frozenset(("month", "tenant", "incarnation", "model", "engine_model", "key_id", "key_name", "user"))
"""The columns that must stay text. A spreadsheet should read the others as days and numbers."""
_FORMULA = r" *[-=+@\t\r\n＝＋－＠]"
_CONVERTED = r"(?i:(?![1-9]\d{0,10}$)[$(.]?\d[\d .,:/e%)+-]*|true|false)\Z"
"""What a spreadsheet reads as a number, a date or a truth value, and shows in another form."""
_RISKY_TEXT, _RISKY_TENANT = re.compile(_FORMULA), re.compile(f"{_FORMULA}|{_CONVERTED}")
_LITERAL = re.compile(r"[^;\t]{0,119}.", re.DOTALL)
"""Excel allows 255 UTF-16 units in a formula's string. One also ends wherever some locale's Excel would split the cell,
so that what follows starts with a quote, and never with a formula."""
_CONTROL = re.compile(r"[\x00-\x08\n-\x1f]")


async def as_json(columns: Sequence[str], pieces: AsyncIterator[Rows]) -> AsyncIterator[bytes]:
    row_type = msgspec.defstruct("Row", columns, gc=False)
    separator = b""
    yield b'{"data":['
    async for rows in pieces:
        yield separator + msgspec.json.encode(list(starmap(row_type, rows)))[1:-1]
        separator = b","
    yield b"]}"


def as_csv(columns: Sequence[str], pieces: AsyncIterator[Rows]) -> AsyncIterator[str]:
    return _lines("", columns, pieces, plain_cells)


def as_excel(columns: Sequence[str], pieces: AsyncIterator[Rows]) -> AsyncIterator[str]:
    """Without a byte order mark, Excel reads a file in the system's old code page."""
    return _lines("\ufeff", columns, pieces, excel_cells)


async def _lines(start: str, columns: Sequence[str], pieces: AsyncIterator[Rows], cells: Cells) -> AsyncIterator[str]:
    yield start + ",".join(columns) + "\r\n"
    async for rows in pieces:
        text = io.StringIO()
        by_column = zip(columns, zip(*rows, strict=True), strict=True)
        written = (cells(column, values) if column in _NAMES else values for column, values in by_column)
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(zip(*written, strict=True))
        yield text.getvalue()


def plain_cells(column: str, values: Sequence[str | None]) -> Iterable[str | None]:
    """An apostrophe keeps a spreadsheet from running text as a formula, or from turning the tenant 007 into 7."""
    is_risky = (_RISKY_TENANT if column == "tenant" else _RISKY_TEXT).match
    quoted: dict[str | None, str] = {value: f"'{value}" for value in set(values) if value and is_risky(value)}
    return map(quoted.get, values, values)


def excel_cells(_column: str, values: Sequence[str | None]) -> Iterable[str | None]:
    """Writes every name as ="name". Excel converts text in plain quotes, shows an apostrophe, and what it takes for a
    date depends on its language, so no list of risky names would do.
    """
    formulas: dict[str | None, str] = {value: _formula_for(value) for value in set(values) if value}
    return map(formulas.get, values)


def _formula_for(text: str) -> str:
    literals = _LITERAL.findall(_CONTROL.sub("\ufffd", text))
    return "=" + "&".join('"' + literal.replace('"', '""') + '"' for literal in literals)
