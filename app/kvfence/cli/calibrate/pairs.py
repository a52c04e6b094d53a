"""Reads labelled pairs from JSON, JSON Lines, or a table as a spreadsheet saves it."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import orjson
from charset_normalizer import from_bytes

from kvfence.errors import ConfigError

MAX_BYTES = 256 * 2**20
_MAX_TITLE_ROWS = 20
_ENCODINGS = ("utf_8", "cp1252", "utf_16")
_NOUNS = ("", "q", "question", "sentence", "text", "query", "prompt")
_TEXT_COLUMNS = (
    *((noun + first, noun + second) for noun in _NOUNS for first, second in ("ab", "12")),
    *(("first", "second"), ("left", "right"), ("asked", "stored")),
)
_LABEL_COLUMNS = ("same", "issame", "samemeaning", "label", "isduplicate", "duplicate", "match", "ismatch", "similar")
_LABELS = {
    **dict.fromkeys(("1", "true", "t", "yes", "y", "same", "duplicate", "match", "wahr", "vrai", "verdadero"), True),
    **dict.fromkeys(("0", "false", "f", "no", "n", "different", "not same", "falsch", "faux", "falso"), False),
}
_SHAPE = "Give each pair two questions and a label, named a, b and same."

_Row = tuple[int, list[str]]


@dataclass(frozen=True, slots=True)
class Pair:
    a: str
    b: str
    same: bool


def read_pairs(path: Path) -> list[Pair]:
    try:
        text = _text_of(path)
        pairs = list(_from_json(text) if re.match(r'\s*(?:\[\s*)?\{\s*"', text) else _from_table(text))
        if not pairs:
            raise ConfigError(f"no pairs were found. {_SHAPE}")
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    return pairs


def _text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{error.strerror}. Name a file of labelled pairs, such as a CSV of a,b,same.") from None
    if len(raw) > MAX_BYTES:
        raise ConfigError("it is over 256 MiB. Calibrate on a sample.")
    # A few short questions are too little to judge by, so the first encoding that fits wins, however odd the text.
    fitting = from_bytes(raw, cp_isolation=list(_ENCODINGS), threshold=float("inf"))
    decoded = min(fitting, key=lambda match: (not match.bom, _ENCODINGS.index(match.encoding)), default=None)
    if decoded is None or "\0" in (text := str(decoded)):
        raise ConfigError("it is not text. Save it as CSV, in UTF-8.")
    return re.sub(r"\r\n?", "\n", text.replace("\ufeff", "")).rstrip("\x1a")


def _from_json(text: str) -> Iterator[Pair]:
    is_array = text.lstrip().startswith("[")
    for number, line in enumerate([text] if is_array else text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            value = orjson.loads(line)
        except orjson.JSONDecodeError as error:
            raise ConfigError(f"line {number + error.lineno - 1} is not JSON. Write one object a line.") from None
        for item, record in enumerate(value if is_array else [value], 1):
            where = f"item {item}" if is_array else f"line {number}"
            if not isinstance(record, dict) or not (columns := _named_columns(list(record))):
                raise ConfigError(f"{where} is not a pair. {_SHAPE}")
            cells = [str(cell) if isinstance(cell, str | int | float) else "" for cell in record.values()]
            yield _pair(where, cells, columns)


def _from_table(text: str) -> Iterator[Pair]:
    for find_columns in (_named_columns, _bare_columns):
        for delimiter in "\t;,|":
            for start, cells in islice(_rows(text, delimiter, strict=False), _MAX_TITLE_ROWS):
                if columns := find_columns(cells):
                    header = cells if find_columns is _named_columns else None
                    return _table_pairs(_rows(text, delimiter, strict=True), start, header, columns)
    raise ConfigError(f"no pairs were found. {_SHAPE}")


def _table_pairs(rows: Iterator[_Row], start: int, header: list[str] | None, columns: list[int]) -> Iterator[Pair]:
    for number, cells in rows:
        is_title = number < start and (header or sum(map(bool, cells)) < 2)
        if is_title or cells == header:
            continue
        if any(cells[len(header or columns) :]):
            raise ConfigError(f"line {number} has too many cells. Quote a question that holds the separator.")
        yield _pair(f"line {number}", cells, columns)


def _rows(text: str, delimiter: str, *, strict: bool) -> Iterator[_Row]:
    """Yields line numbers and cells. Without `strict`, a stray quotation mark swallows the rows below it."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    number = 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise ConfigError(f"line {number} cannot be read ({error}). Check its quotation marks.") from None


def _named_columns(cells: Sequence[str]) -> list[int] | None:
    names = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
    texts = next((both for both in _TEXT_COLUMNS if set(both) <= set(names)), None)
    label = next((name for name in _LABEL_COLUMNS if name in names), None)
    if not texts or not label:
        return None
    if twice := [name for name in (*texts, label) if names.count(name) > 1]:
        raise ConfigError(f"two columns are named {twice[0]}. Rename one.")
    return [names.index(name) for name in (*texts, label)]


def _bare_columns(cells: Sequence[str]) -> list[int] | None:
    return [0, 1, 2] if len(cells) == 3 and _label(cells[2]) is not None and cells[2].lower() != "same" else None


def _label(cell: str) -> bool | None:
    return _LABELS.get(re.sub(r"(?<=\d)(?:[.,]0+)?(?:e\+?0+)?$", "", cell.lower()))


def _pair(where: str, cells: Sequence[str], columns: list[int]) -> Pair:
    a, b, label = (cells[column].strip() if column < len(cells) else "" for column in columns)
    if not a or not b:
        raise ConfigError(f"{where} lacks a question. {_SHAPE}")
    if (same := _label(label)) is None:
        raise ConfigError(f"{where} has no clear label. Use 1 or 0, true or false, yes or no, same or different.")
    return Pair(a, b, same)
