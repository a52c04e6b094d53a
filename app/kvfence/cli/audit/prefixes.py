"""For how long each prefix was public on each replica."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


@dataclass
class PublicSpan:
    name: str
    digest: str
    model: str
    upstream: str
    url: str
    began: float
    ended: float | None = None


def public_spans(events: Iterable[tuple[Any, ...]], start: float, end: float) -> list[PublicSpan]:
    """Takes events in the order of time, and returns the spans that touch the period. Each process reports alike."""
    spans: list[PublicSpan] = []
    unended: dict[tuple[str, str, str], PublicSpan] = {}
    for when, is_published, name, digest, model, upstream, url in events:
        if is_published and (digest, upstream, url) not in unended:
            spans.append(span := PublicSpan(name, digest, model, upstream, url, when))
            unended[digest, upstream, url] = span
        elif not is_published and (digest, upstream, url) in unended:
            unended.pop((digest, upstream, url)).ended = when
    return [span for span in spans if span.began <= end and (span.ended is None or span.ended >= start)]
