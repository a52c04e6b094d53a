"""For how long each prefix was public on each replica."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

_SILENT_SECONDS = 2 * 3600
"""A gateway reports a pinned prefix every hour. It cannot report a withdrawal on a replica that it no longer uses."""


@dataclass
class PublicSpan:
    name: str
    digest: str
    model: str
    upstream: str
    url: str
    began: float
    seen: float
    ended: float | None = None


def public_spans(events: Iterable[tuple[Any, ...]], start: float, end: float) -> list[PublicSpan]:
    """Takes events in the order of time, and returns the spans that touch the period. Each process reports alike."""
    spans: list[PublicSpan] = []
    unended: dict[tuple[str, str, str], PublicSpan] = {}
    for when, is_published, name, digest, model, upstream, url in events:
        span = unended.pop((digest, upstream, url), None)
        if is_published:
            if span is None or when > span.seen + _SILENT_SECONDS:
                spans.append(span := PublicSpan(name, digest, model, upstream, url, when, when))
            span.seen, unended[digest, upstream, url] = when, span
        elif span:
            span.ended = when
    return [span for span in spans if span.began <= end and (span.ended or span.seen + _SILENT_SECONDS) >= start]
