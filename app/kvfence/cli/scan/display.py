"""Shows what the sanitizer finds."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvfence.apis.content import RequestContent
from kvfence.cli.scan.samples import SampleLine
from kvfence.cli.tables import printable
from kvfence.errors import BadRequestError
from kvfence.sanitize.boundaries import CONTROL_TOKEN, EVERYDAY_TOKEN
from kvfence.sanitize.sanitizer import Sanitizer

_CONTEXT = 40
_LONGEST_SHOWN = 2000
_EXAMPLES = 5
_TOKEN_RULES = {
    CONTROL_TOKEN: "A token that a chat template uses to mark turns, thinking or tool calls",
    EVERYDAY_TOKEN: "A control token of some models that also occurs in ordinary text",
}


def show_one(
    console: Console, sanitizer: Sanitizer, descriptions: Mapping[str, str], request_content: RequestContent
) -> None:
    refs = {ref.path: ref for passage in request_content.passages for ref in passage.refs}
    before = {path: ref.read() for path, ref in refs.items()}
    report = sanitizer.clean(request_content)
    for found in report.findings:
        text, why = before[found.path], {**_TOKEN_RULES, **descriptions}[found.rule]
        console.print(Text.assemble((found.rule, "bold"), f" {found.action} in {found.path} at {found.start}: {why}"))
        lead, tail = text[max(found.start - _CONTEXT, 0) : found.start], text[found.end : found.end + _CONTEXT]
        match = f"»{_visible(text[found.start : found.end])}«"
        console.print(Text.assemble("  ", (_visible(lead), "dim"), (match, "bold red"), (_visible(tail), "dim")))
    try:
        report.require_unblocked()
    except BadRequestError as refusal:
        console.print(Text(f"\nThe request would be refused: {refusal.message}"))
        return
    for path, ref in refs.items():
        if ref.read() != before[path]:
            console.print(Text.assemble((f"\n{path} would become:\n", "bold"), "  ", _visible(ref.read())))
    console.print("\nThe exchange would not be cached." if report.findings else "Nothing found.")


def show_counts(console: Console, sanitizer: Sanitizer, lines: Iterable[SampleLine]) -> None:
    by_rule: defaultdict[str, list[int]] = defaultdict(list)
    totals: Counter[str] = Counter()
    for line in lines:
        rules, fault = _try(sanitizer, line)
        for rule in rules:
            by_rule[rule].append(line.number)
        totals.update(scanned=not fault, flagged=bool(rules), skipped=bool(fault))
        if fault and totals["skipped"] <= _EXAMPLES:
            console.print(Text(f"Line {line.number} was skipped: {_visible(fault)}"))
    if by_rule:
        table = Table("Rule", "Prompts", "First lines", box=None)
        for rule, numbers in sorted(by_rule.items(), key=lambda item: -len(item[1])):
            table.add_row(Text(rule), str(len(numbers)), ", ".join(map(str, numbers[:_EXAMPLES])))
        console.print(table)
    share = totals["flagged"] / max(totals["scanned"], 1)
    console.print(
        f"{totals['flagged']:d} of {totals['scanned']:d} flagged ({share:.2%}); {totals['skipped']:d} skipped."
    )


def _try(sanitizer: Sanitizer, line: SampleLine) -> tuple[Iterable[str], str | None]:
    try:
        return (sanitizer.clean(line.content).rules, None) if line.content else ((), line.fault)
    except BadRequestError as error:
        return (), error.message


def _visible(text: str) -> str:
    """Escapes unprintable characters, so that hidden ones show and the terminal does not obey control codes."""
    shown = printable(text[:_LONGEST_SHOWN])
    return shown + "…" * (len(text) > _LONGEST_SHOWN)
