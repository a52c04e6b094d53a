"""Draws timing distributions as SVG: a dot for each request, a row for each arm."""

import math
from collections.abc import Iterator, Mapping
from html import escape
from statistics import median

from kvfence.probe.results import Timings

_LABELS, _PANEL, _GAP, _TOP, _ROW = 110, 700, 36, 44, 56
_ARMS = (("Same key", "#0072b2"), ("Other key", "#d55e00"), ("Fresh {}", "#666666"))
_BOTTOM = _TOP + len(_ARMS) * _ROW
_LEGEND = "ms (bar: median; arrow: off scale)"
_GOLDEN_RATIO = 0.618


def plot(panels: Mapping[str, Timings], noun: str = "prompt") -> str:
    """The panels stand side by side, on one scale. Each must have a trial."""
    # A few stalls must not squeeze the rest together.
    arms = [sorted(arm) for timings in panels.values() for arm in _milliseconds(timings)]
    step = _tick_step(max(arm[len(arm) * 9 // 10] for arm in arms))
    width = _PANEL / len(panels)
    total = _LABELS + len(panels) * (width + _GAP)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {total:.0f} {_BOTTOM + 50}" role="img" '
        'font-family="system-ui, sans-serif" font-size="13" fill="#222">',
        "<title>Time to answer, by arm</title>",
        '<rect width="100%" height="100%" fill="#fff"/>',
    ]
    for row, (name, colour) in enumerate(_ARMS):
        parts.append(f'<text x="8" y="{_TOP + (row + 0.6) * _ROW:.0f}" fill="{colour}">{name.format(noun)}</text>')
    for index, (title, timings) in enumerate(panels.items()):
        parts.append(f'<g transform="translate({_LABELS + index * (width + _GAP):.0f})">')
        parts += [*_frame(title, width, step), *_dots(timings, width, width / (5 * step)), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _frame(title: str, width: float, step: float) -> Iterator[str]:
    yield f'<text y="24" font-size="15" font-weight="600">{escape(title)}</text>'
    for tick in range(6):
        x = tick * width / 5
        yield f'<path d="M{x:.0f} {_TOP}V{_BOTTOM}" stroke="#e2e2e2"/>'
        yield f'<text x="{x:.0f}" y="{_BOTTOM + 17}" text-anchor="middle">{tick * step:g}</text>'
    yield f'<text x="{width / 2:.0f}" y="{_BOTTOM + 39}" text-anchor="middle">{_LEGEND}</text>'


def _dots(timings: Timings, width: float, scale: float) -> Iterator[str]:
    for row, ((_, colour), values) in enumerate(zip(_ARMS, _milliseconds(timings), strict=True)):
        top = _TOP + row * _ROW
        yield f'<g fill="{colour}" fill-opacity=".55">'
        for index, value in enumerate(values):
            y = top + 12 + index * _GOLDEN_RATIO % 1 * (_ROW - 24)
            x = value * scale
            yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3"/>' if x <= width else _arrow(width, y)
        yield f'</g><path d="M{median(values) * scale:.1f} {top + 6}v{_ROW - 12}" stroke="#000" stroke-width="2"/>'


def _arrow(x: float, y: float) -> str:
    return f'<path d="M{x:.0f} {y - 4:.1f}l8 4-8 4z"/>'


def _milliseconds(timings: Timings) -> list[list[float]]:
    return [[value * 1000 for value in arm] for arm in (timings.same_key, timings.other_key, timings.fresh_prompt)]


def _tick_step(longest: float) -> float:
    """A round number, five of which cover the longest."""
    least = max(longest, 1) / 5
    unit = 10.0 ** math.floor(math.log10(least))
    return next(unit * factor for factor in (1, 2, 3, 4, 5, 6, 8, 10, 20) if unit * factor >= least)
