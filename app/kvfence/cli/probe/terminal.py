"""Terminal output of the probe: progress and result tables."""

from collections.abc import Mapping

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from rich.text import Text

from kvfence.cli.probe import length
from kvfence.cli.probe.endpoint import Target
from kvfence.cli.probe.results import ProbeReport, ProbeVerdict
from kvfence.cli.probe.run import ProbePlan, run_probe

_STYLES = {
    ProbeVerdict.ISOLATED: "green",
    ProbeVerdict.LEAK: "bold red",
    ProbeVerdict.INCONCLUSIVE: "yellow",
    ProbeVerdict.NO_CACHE: "dim",
}
_PROGRESS_LINES = 4


def cost_of(plan: ProbePlan) -> str:
    cost = f"up to {plan.requests:,} requests and about {plan.tokens:,} tokens"
    if not plan.searches:
        return cost
    return (
        f"{cost}. If prompts of {length.FIRST:,} tokens show no reuse, they grow to as many as {length.LONGEST:,}, "
        f"and the total to as many as {plan.most_tokens:,} tokens. --prompt-tokens fixes their length"
    )


async def run_with_progress(target: Target, plan: ProbePlan, label: str, *, log_lines: bool = False) -> ProbeReport:
    """Runs the probe with a progress bar on a terminal. Elsewhere, `log_lines` prints a few progress lines."""
    console = Console(stderr=True, highlight=False)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    # The bar is redrawn only between requests, since a drawing thread would add noise to the timings.
    bar = Progress(*columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal)
    task = bar.add_task(label, total=plan.requests)
    total, done = plan.requests, 0

    def advance(requests: int) -> None:
        nonlocal done
        lines_before = done * _PROGRESS_LINES // total
        done += requests
        bar.update(task, completed=done, refresh=True)
        if log_lines and not console.is_terminal and done * _PROGRESS_LINES // total > lines_before:
            console.print(f"{label}: {done} of {total}")

    if not console.is_terminal:
        return await run_probe(target, plan, advance)
    with bar:
        return await run_probe(target, plan, advance)


def show(report: ProbeReport) -> None:
    table = Table("Check", "Verdict", "Evidence")
    table.columns[0].no_wrap = table.columns[1].no_wrap = True
    for check in report.checks:
        table.add_row(check.name, _styled(check.verdict), Text(check.detail))
    console = Console(highlight=False)
    console.print(table)
    if report.checks_prefixes:
        console.print(f"The prefix checks used prompts of about {report.prompt_tokens:,} tokens.")
    for note in report.notes:
        console.print(note)
    console.print(Text.assemble(f"{report.model} at {report.url}: ", _styled(report.verdict)), soft_wrap=True)


def show_side_by_side(reports: Mapping[str, ProbeReport]) -> None:
    table = Table("Check", *reports)
    for row in zip(*(report.checks for report in reports.values()), strict=True):
        table.add_row(row[0].name, *(_styled(check.verdict) for check in row))
    table.add_section()
    table.add_row("overall", *(_styled(report.verdict) for report in reports.values()))
    console = Console(highlight=False)
    console.print(table)
    for title, report in reports.items():
        for check in report.checks:
            if check.verdict is ProbeVerdict.INCONCLUSIVE:
                console.print(Text(f"{title}, {check.name}: {check.detail}"))


def _styled(verdict: ProbeVerdict) -> Text:
    return Text(verdict.value, _STYLES[verdict])
