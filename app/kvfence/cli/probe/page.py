"""Renders the report as a self-contained HTML page."""

import math
from collections.abc import Iterator, Mapping
from html import escape
from statistics import median

from kvfence.cli.probe import streams
from kvfence.cli.probe.results import ArmTimings, Check, ProbeReport, ProbeVerdict

_MEANINGS = {
    ProbeVerdict.LEAK: "What one key sends changes what another key sees.",
    ProbeVerdict.ISOLATED: "Each cache that was seen served its own key, and not the other.",
    ProbeVerdict.INCONCLUSIVE: "This run showed neither a leak nor isolation.",
}
_STREAM_MEANINGS = _MEANINGS | {
    ProbeVerdict.LEAK: "The sizes of a stream's events show the lengths of its tokens.",
    ProbeVerdict.ISOLATED: "The sizes of a stream's events did not show the lengths of its tokens.",
}
_METHODS = {
    "prefix_tokens": "One key sends a random prompt. The same key and the other key then send its first 95% with a new "
    "ending. It is a leak if the endpoint reports that the other key reused it, in any trial.",
    "prefix_timing": "The same trials, by the clock alone. Each times three requests in random order: same key, other "
    "key, and a fresh prompt. A leak is judged by an exact sign test of the other key against the fresh prompt, at "
    "a level of 0.000001 that the timing checks share equally. Isolation needs the other key's median saving to be "
    "under a quarter of the same key's, with 99% confidence.",
    "public_tail": "One key sends the public prefix and then random text. The other key's copy of that must reuse no "
    "more than the prefix with fresh text does, while the first key's repeat reuses more. Reported counts decide, or "
    "else the clock. Sharing the prefix itself is no leak.",
    "public_branch": "One key leaves the public prefix half-way, three times, and then the other does so at the same "
    "place. The second key's first try must reuse no more than the first key's did. A coin picks who leads at each "
    "place.",
    "media_timing": "One key sends a random image. Three requests follow in random order, each with new text: the "
    "same key and the other key send that image, and the other key sends a fresh one. An exact sign test compares "
    "the other key's two, and the same key's repeat is the control.",
    "grammar_timing": "One key asks for output that fits a random schema, which is costly to compile. Three requests "
    "follow in random order, each with new text: the same key and the other key send that schema, and the other key "
    "sends a fresh one. An exact sign test compares the other key's two, and the same key's repeat is the control.",
    "exact_response": "One key asks a new question, and the other repeats it. A hit shows as the same reply id, a hit "
    "header, or a sampled answer that the engine does not repeat. Equal text alone does not count.",
    "reworded_response": "One key asks a new question, and the other asks it with one word changed.",
    "planted_answer": "One key asks a question with an instruction to answer with a random number. The other asks it "
    "without the instruction, and then with it.",
    "stream_sizes": "One key streams sampled answers. For neighbouring events whose texts differ in length, the "
    "probe guesses that the larger event holds the longer text, as someone who watches encrypted traffic could. A leak "
    "is judged by an exact sign test at a level of 0.000001. Isolation needs the guesses to be within 15 points of "
    "chance, with 99% confidence.",
    "eviction": "Each key stores an answer, and one floods the cache until its own is gone. A wait as long as the "
    "flood tells eviction from expiry.",
    "prefix_eviction": "One key warms a prefix, and the other sends new prompts until its own first ones are gone from "
    "the engine's cache. The first key's prefix should still be reused in full.",
}
_PAGE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Cache isolation report: {verdict}</title>
<style>
body {{ font: 15px/1.5 system-ui, sans-serif; color: #222; max-width: 56rem; margin: 2rem auto; padding: 0 1rem }}
table {{ border-collapse: collapse; width: 100% }}
th, td {{ text-align: left; vertical-align: top; padding: .45rem 1rem .45rem 0; border-bottom: 1px solid #ddd }}
dl {{ display: grid; grid-template-columns: max-content 1fr; gap: .35rem 1.5rem }}
dt {{ font-weight: 600 }} dd {{ margin: 0; overflow-wrap: anywhere }}
b {{ white-space: nowrap; color: #666 }}
.leak {{ color: #b3261e }} .isolated {{ color: #1a7335 }} .inconclusive {{ color: #8a5a00 }}
</style>
<h1>Cache isolation report: {badge}</h1>
<p>{meaning}</p>
<dl>{facts}</dl>
<h2>Checks</h2>
<table><tr><th>Check<th>Verdict<th>Evidence</tr>{rows}</table>
<h2>Timings</h2>
{plot}
<h2>Method</h2>
<p>Measured from outside by <code>kvfence probe</code>. Each check of a cache has a positive control: the same key
must be seen to hit. Without that it reads “no cache seen”, which is no claim of isolation. The verdict covers these two
keys, this model and this route, at this time.</p>
<dl>{methods}</dl>
</html>
"""
_READING = "<p>Where the other key's dots lie with the same key's, away from the fresh ones, a cache is shared.</p>"
_LABELS, _PANEL, _GAP, _TOP, _ROW = 110, 700, 36, 44, 56
_ARMS = (("Same key", "#0072b2"), ("Other key", "#d55e00"), ("Fresh {}", "#666666"))
_BOTTOM = _TOP + len(_ARMS) * _ROW
_LEGEND = "ms (bar: median; arrow: off scale)"
_GOLDEN_RATIO = 0.618


def page(report: ProbeReport) -> str:
    trials = len(report.timings.same_key)
    facts = {
        "Endpoint": report.url,
        "Model": report.model,
        "Time": report.time,
        "Requests": f"{report.requests}, with {trials} prefix trials" if trials else str(report.requests),
    }
    if report.checks_prefixes:
        facts["Prefix checks"] = f"Prompts of about {report.prompt_tokens:,} tokens"
    return _PAGE.format(
        verdict=report.verdict,
        badge=_badge(report.verdict),
        meaning=" ".join([_meaning(report), *map(escape, report.notes)]),
        facts=_definitions(facts),
        rows="".join(map(_row, report.checks)),
        plot=_plots(report),
        methods=_definitions({check.name: _METHODS[check.name] for check in report.checks}),
    )


def _meaning(report: ProbeReport) -> str:
    deciding = {check.name for check in report.checks if check.verdict is report.verdict and not check.advisory}
    return (_STREAM_MEANINGS if deciding == {streams.NAME} else _MEANINGS)[report.verdict]


def _plots(report: ProbeReport) -> str:
    """Draws each plot on its own scale, since an image can take far longer than a schema."""
    by_noun = {"prompt": report.timings, "image": report.media_timings, "schema": report.grammar_timings}
    plots = [
        plot({f"Time to a one-token answer, with a repeated {noun}": timings}, noun)
        for noun, timings in by_noun.items()
        if timings.same_key
    ]
    return "".join(plots) + _READING if plots else "<p>No usable trial.</p>"


def _row(check: Check) -> str:
    return f"<tr><td>{check.name}<td>{_badge(check.verdict)}<td>{escape(check.detail)}</tr>\n"


def _badge(verdict: ProbeVerdict) -> str:
    return f'<b class="{verdict.name.lower()}">{verdict}</b>'


def _definitions(terms: dict[str, str]) -> str:
    return "".join(f"<dt>{term}<dd>{escape(text)}\n" for term, text in terms.items())


def plot(panels: Mapping[str, ArmTimings], noun: str = "prompt") -> str:
    """Draws the panels side by side on one scale. Each panel must have at least one trial."""
    # The scale follows the 90th percentile, so that a few stalls do not squeeze the other dots together.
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


def _dots(timings: ArmTimings, width: float, scale: float) -> Iterator[str]:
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


def _milliseconds(timings: ArmTimings) -> list[list[float]]:
    return [[value * 1000 for value in arm] for arm in (timings.same_key, timings.other_key, timings.fresh_prompt)]


def _tick_step(longest: float) -> float:
    """Returns a round step such that five ticks cover `longest`."""
    least = max(longest, 1) / 5
    unit = 10.0 ** math.floor(math.log10(least))
    return next(unit * factor for factor in (1, 2, 3, 4, 5, 6, 8, 10, 20) if unit * factor >= least)
