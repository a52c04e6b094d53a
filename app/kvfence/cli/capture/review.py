"""Shows the operator what a file would make public, and which of its lines look local or private."""

import getpass
import json
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from kvfence.cli.capture.opening import Opening, strings_in
from kvfence.cli.tables import printable

Signs = Mapping[str, re.Pattern[str]]

_MAX_FINDINGS = 50
_CONTEXT_CHARS = 60
_KEY = (
    r"\b(?:kvf_|sk-|[sr]k_live_|gh[pousr]_|github_pat_|glpat-|hf_|xox[a-z]-|AKIA|AIza|eyJ)[\w-]{16}"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY|://[^\s/:@]{1,64}:[^\s/@]{1,256}@"
    r"|(?i:bearer |(?:key|token|secret|password)[\"']? ?[:=] ?[\"']?)(?=[\w+/.-]{0,64}\d)[\w+/.-]{8}"
    r"|\b(?=[A-Za-z]{0,31}\d)[A-Za-z0-9]{32}"
)
_WHY_IT_MATTERS = """\
Any tenant can confirm a guess at anything in the file. And a prefix is shared only up to the first token that differs,
so nothing after a line of your own is reused by others. Take what is private out of the file before you publish it."""
_RAW_PROMPT = "A completion has no system text, so its whole prompt is kept. Cut it where the common text ends."


def local_signs() -> Signs:
    """The client may run in another folder or account, so general patterns stand beside this process's own values."""
    days = {datetime.now(UTC), datetime.now(UTC).astimezone()}
    forms = ("%Y-%m-%d", "%Y/%m/%d", "%b %d %Y", "%b %-d, %Y", "%B %-d, %Y", "%B %d, %Y", "%-d %B %Y", "%-m/%-d/%Y")
    user = ""
    with suppress(KeyError, OSError):  # A container's user may have no name.
        user = getpass.getuser()
    patterns = {
        "something like a key": _KEY,
        "a home folder": _any_of(str(Path.home())) + r"|(?:/home/|/Users/|\\Users\\)\w",
        "the working directory": _any_of(str(Path.cwd())) + r"|(?i:working directory|cwd)[:>] ?(?:/|[A-Z]:)",
        "a local path": r"(?<![^\s`'\"=(])(?:/(?!path/|v\d)(?:[\w.-]+/){2}|[A-Z]:\\\w)",
        # These names are everyday words in prompts.
        "your user name": _any_of(*{user} - {"root", "user", "admin", "agent"}),
        "this machine's name": _any_of(*{socket.gethostname()} - {"localhost"}),
        "today's date": _any_of(*(day.strftime(form) for day in days for form in forms)),
        "this machine's system": r"(?i)\b(?:platform|os version|shell): ?\S",
        "an email address": r"\w@[\w-]{1,63}\.[A-Za-z]{2}",
        "an id": r"(?i)\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b",
    }
    return {meaning: re.compile(pattern) for meaning, pattern in patterns.items()}


def describe(opening: Opening, signs: Signs) -> str:
    lines = ["", f"This would become public, on {opening.route}:", "", *_contents(opening.body), ""]
    findings = list(_findings(opening, signs))
    lines.append("These lines look local or private:" if findings else "No line looks local or private.")
    lines += findings[:_MAX_FINDINGS]
    if len(findings) > _MAX_FINDINGS:
        lines.append(f"  and {len(findings) - _MAX_FINDINGS:,} more")
    lines += ["", *_WHY_IT_MATTERS.splitlines(), *[_RAW_PROMPT] * opening.is_raw]
    return "\n".join(map(printable, lines))


def _any_of(*texts: str) -> str:
    known = [re.escape(text) for text in texts if len(text) > 1]
    return rf"(?<!\w)(?:{'|'.join(known)})(?![\w-])" if known else "(?!)"


def _contents(value: Any, path: str = "") -> Iterator[str]:
    """Text of several lines stands behind a bar, so that none of it can pass for the command's own words."""
    if type(value) is str and "\n" in value:
        yield f"{path}:"
        yield from (f"  | {line}" for line in value.split("\n"))
    elif type(value) is list and any(type(item) is dict for item in value):
        for index, item in enumerate(value):
            yield from _contents(item, f"{path}[{index}]")
    elif type(value) is dict and (not path or any("\n" in text for _, text in strings_in(value))):
        for name, inner in value.items():
            yield from _contents(inner, f"{path}.{name}" if path else name)
    else:
        yield f"{path}: {json.dumps(value, ensure_ascii=False)}"


def _findings(opening: Opening, signs: Signs) -> Iterator[str]:
    for path, text in strings_in(opening.body):
        for number, line in enumerate(text.split("\n"), 1):
            if found := {meaning: match for meaning, sign in signs.items() if (match := sign.search(line))}:
                first = next(iter(found.values()))
                excerpt = line[max(0, first.start() - _CONTEXT_CHARS) : first.end() + _CONTEXT_CHARS]
                yield f"  {path}, line {number}, has {' and '.join(found)}: {excerpt.strip()}"
