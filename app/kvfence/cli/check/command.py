from typer import Exit

from kvfence.cli.arguments import PolicyFlag

_STYLES = {"ok": "green", "warning": "yellow", "fault": "bold red"}


def check(policy: PolicyFlag = None) -> None:
    """Check the settings, the policy, the stores and each upstream's isolation. Exits with 1 on a fault."""
    import asyncio

    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    from kvfence.cli.check.result import CheckResult
    from kvfence.cli.check.run import results
    from kvfence.cli.tables import wide_console

    async def collect() -> list[CheckResult]:
        return [result async for result in results(policy)]

    with Console(stderr=True).status("Checking; each canary makes about 17 short calls"):
        found = asyncio.run(collect())
    table = Table(Column("Check", overflow="fold"), "Result", Column("Finding", overflow="fold"), box=box.SIMPLE_HEAD)
    for result in found:
        finding = Text.assemble(result.finding, (f"\nFix: {result.fix}" if result.fix else "", "bold"))
        table.add_row(Text(result.subject), Text(result.level, _STYLES[result.level]), finding)
    wide_console().print(table)
    raise Exit(int(any(result.level == "fault" for result in found)))
