"""Lets pages from the listed origins call the public port."""

from collections.abc import Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

_EXPOSED = (
    *("age", "cache-status", "retry-after", "x-request-id", "x-should-retry", "x-kvfence-dropped"),
    "x-kvfence-findings",
    *(f"x-ratelimit-{figure}-{kind}" for figure in ("limit", "remaining", "reset") for kind in ("requests", "tokens")),
)


def with_cors(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    """A key travels in a header, so cookies are not allowed."""
    if not origins:
        return app
    methods = ("GET", "POST", "DELETE")
    return CORSMiddleware(app, origins, allow_methods=methods, allow_headers=["*"], expose_headers=_EXPOSED)
