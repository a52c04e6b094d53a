"""Renders the templates, with everything escaped, under a policy that lets the browser run and load nothing else."""

from datetime import UTC, datetime
from functools import cached_property
from importlib.resources import files
from typing import TYPE_CHECKING
from urllib.parse import urlencode

from fastapi.responses import HTMLResponse

if TYPE_CHECKING:
    from jinja2 import Environment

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
        templates.filters.update(number=_number, percent=_percent, ago=_ago, setting=_setting)
        templates.globals.update(tenant_url=tenant_url)
        return templates

    @cached_property
    def stylesheet(self) -> bytes:
        return (files(__package__) / "templates" / "console.css").read_bytes()

    def render(self, template: str, status: int = 200, **view: object) -> HTMLResponse:
        return HTMLResponse(self._templates.get_template(f"{template}.html").render(view), status, _HEADERS)

    def for_stranger(self, template: str, status: int = 200, **view: object) -> HTMLResponse:
        """Renders a page for someone who has no session."""
        return self.render(template, status, **view, form_token=None, problems=[])


def tenant_url(name: str) -> str:
    return "/console/tenant?" + urlencode({"id": name})


def _number(value: int | None) -> str:
    return "–" if value is None else f"{value:,}"


def _percent(share: float | None) -> str:
    return "–" if share is None else f"{share:.0%}"


def _ago(moment: str) -> str:
    seconds = max(int((datetime.now(UTC) - datetime.fromisoformat(moment)).total_seconds()), 0)
    return (
        f"{seconds} s ago"
        if seconds < 120
        else f"{seconds // 60} min ago"
        if seconds < 7200
        else f"{seconds // 3600} h ago"
    )


def _setting(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, dict):
        return ", ".join(["on", *(f"{name} {item}" for name, item in value.items() if item is not None)])
    if isinstance(value, tuple):
        return ", ".join(value) or "none"
    return "none" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
