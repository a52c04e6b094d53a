"""Renders the templates, with everything escaped, under a policy that lets the browser run and load nothing else."""

from datetime import UTC, datetime
from functools import cached_property
from importlib.resources import files
from typing import TYPE_CHECKING
from urllib.parse import urlencode

from fastapi.responses import HTMLResponse, RedirectResponse

from kvfence.cache.receipt import unconfirmed_in

if TYPE_CHECKING:
    from jinja2 import Environment

HOME = "/console"
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; style-src 'self'; img-src data:; form-action 'self'; "
        "frame-ancestors 'none'; base-uri 'none'"
    ),
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


class Pages:
    @cached_property
    def _templates(self) -> "Environment":
        """Jinja holds 2 MB, and most processes never show a page."""
        from jinja2 import Environment, PackageLoader, StrictUndefined

        loader = PackageLoader(__package__)
        templates = Environment(
            loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
        )
        templates.filters.update(number=_number, percent=_percent, clock=_clock, from_now=_from_now, setting=_setting)
        templates.globals.update(url_of=url_of, unconfirmed_in=unconfirmed_in)
        return templates

    @cached_property
    def stylesheet(self) -> bytes:
        return (files(__package__) / "templates" / "console.css").read_bytes()

    def render(self, template: str, status: int = 200, **view: object) -> HTMLResponse:
        return HTMLResponse(self._templates.get_template(f"{template}.html").render(view), status, _HEADERS)

    def for_stranger(self, template: str, status: int = 200, **view: object) -> HTMLResponse:
        """Renders a page for someone who has no session."""
        return self.render(template, status, **view, operator=None, outcome=None, problems=[])


def url_of(page: str, **query: object) -> str:
    """Leaves out what is None or empty."""
    given = urlencode({name: value for name, value in query.items() if value not in (None, "")})
    return f"{HOME}/{page}?{given}" if given else f"{HOME}/{page}"


def redirect(url: str) -> RedirectResponse:
    return RedirectResponse(url, 303)


def _number(value: int | None) -> str:
    return "–" if value is None else f"{value:,}"


def _percent(share: float | None) -> str:
    return "–" if share is None else f"{share:.0%}"


def _clock(moment: float | str) -> str:
    when = datetime.fromisoformat(moment) if isinstance(moment, str) else datetime.fromtimestamp(moment, UTC)
    return f"{when:%H:%M:%S} UTC" if when.date() == datetime.now(UTC).date() else f"{when:%Y-%m-%d %H:%M:%S} UTC"


def _from_now(moment: str) -> str:
    ahead = round((datetime.fromisoformat(moment) - datetime.now(UTC)).total_seconds())
    seconds = abs(ahead)
    span = f"{seconds} s" if seconds < 120 else f"{seconds // 60} min" if seconds < 7200 else f"{seconds // 3600} h"
    return f"in {span}" if ahead > 0 else f"{span} ago"


def _setting(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, dict):
        return ", ".join(["on", *(f"{name} {item}" for name, item in value.items() if item is not None)])
    if isinstance(value, tuple):
        return ", ".join(value) or "none"
    return "none" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
