"""The chart in docs/performance.md."""

from statistics import median

from benchmarks.gateways.report import UNITS, rounded

PANELS = ("later 200 KB chat", "first 200 KB chat", "misses", "hits", "miss_p50", "loaded_mb")
_WIDTH, _HEIGHT, _ROW, _LABELS, _LONGEST_BAR = 400, 188, 24, 110, 230
_NAMES = {"release": "last release"}


def chart(figures):
    panels = [
        f'<g transform="translate({place % 2 * _WIDTH},{place // 2 * _HEIGHT})">\n{_panel(name, figures[name])}\n</g>'
        for place, name in enumerate(PANELS)
    ]
    height = len(PANELS) // 2 * _HEIGHT
    size = f'viewBox="0 0 {2 * _WIDTH} {height}" width="{2 * _WIDTH}" font-family="sans-serif" font-size="13"'
    lines = [f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', '<rect width="100%" height="100%" fill="#fff"/>']
    return "\n".join([*lines, *panels, "</svg>\n"])


def _panel(name, rounds):
    values = {who: median(results) for who, results in rounds.items()}
    lines = [f'<text x="12" y="22" font-weight="bold">{UNITS[name]}</text>']
    for row, (who, value) in enumerate(values.items()):
        top, length = 34 + row * _ROW, round(_LONGEST_BAR * value / max(values.values()))
        colour = "#1769aa" if who == "kvfence" else "#a8b0b8"
        lines += [
            f'<text x="{_LABELS - 8}" y="{top + 13}" text-anchor="end">{_NAMES.get(who, who)}</text>',
            f'<rect x="{_LABELS}" y="{top}" width="{length}" height="17" fill="{colour}"/>',
            f'<text x="{_LABELS + length + 6}" y="{top + 13}">{rounded(value)}</text>',
        ]
    return "\n".join(lines)
