"""Renders the report as one page that loads nothing."""

from collections.abc import Collection
from datetime import UTC, date, datetime, timedelta
from importlib.metadata import version
from pathlib import Path

from jinja2 import Environment, PackageLoader

from kvfence.cli.audit.evidence import Evidence
from kvfence.cli.audit.verifier import Integrity


def report_page(evidence: Evidence, integrity: Integrity, paths: Collection[Path], keys: Collection[str]) -> str:
    templates = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters.update(
        moment=_moment, duration=lambda seconds: timedelta(seconds=round(seconds)), count="{:,}".format
    )
    first, last = evidence.period
    return templates.get_template("report.html").render(
        found=evidence,
        integrity=integrity,
        first=first if first > date.min else "the start of the log",
        last=last if last < date.max else "the end of the log",
        files=[path.name for path in paths],
        keys=keys,
        made=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC by kvfence {version('kvfence')}",
    )


def _moment(time: float | str) -> str:
    return time[:19].replace("T", " ") if isinstance(time, str) else f"{datetime.fromtimestamp(time, UTC):%F %T}"
