import json
from dataclasses import asdict
from typing import Annotated

from typer import Exit, Option, echo

from kvfence.cli.arguments import PolicyFlag
from kvfence.cli.check.result import CheckResult

_STYLES = {"ok": "green", "warning": "yellow", "fault": "bold red"}
_SUBJECT_WIDTH = 36


def check(
    policy: PolicyFlag = None,
    offline: Annotated[bool, Option("--offline", help="Check only the settings and the policy, as in CI.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print a line of JSON for each result.")] = False,
) -> None:
    """Check the settings, the policy, the stores and each upstream's isolation. Exits with 1 on a fault."""
    import asyncio

    from kvfence.cli.check.run import results

    async def count_faults() -> int:
        faults = 0
        async for result in results(policy, offline):
            faults += result.level == "fault"
            if as_json:
                echo(json.dumps(asdict(result)))
            else:
                _show(result)
        return faults

    faults = asyncio.run(count_faults())
    echo(f"Faults: {faults}." if faults else "No fault.", err=True)
    raise Exit(int(faults > 0))


def _show(result: CheckResult) -> None:
    from rich.table import Column, Table
    from rich.text import Text

    from kvfence.cli.tables import wide_console

    row = Table.grid(
        Column(width=_SUBJECT_WIDTH, overflow="fold"), Column(width=7), Column(overflow="fold"), padding=(0, 1)
    )
    finding = Text.assemble(result.finding, (f"\nFix: {result.fix}" if result.fix else "", "bold"))
    row.add_row(Text(result.subject), Text(result.level, _STYLES[result.level]), finding)
    wide_console().print(row)
