"""The chart in docs/performance.md."""

from benchmarks.gateways.report import UNITS

PANELS = ("misses", "hits", "miss_p50", "idle_mb")
_WIDTH, _HEIGHT, _ROW, _LABELS, _LONGEST_BAR = 400, 140, 24, 90, 240


def chart(figures):
    panels = [
        f'<g transform="translate({place % 2 * _WIDTH},{place // 2 * _HEIGHT})">\n{_panel(name, figures[name])}\n</g>'
        for place, name in enumerate(PANELS)
    ]
    size = f'viewBox="0 0 {2 * _WIDTH} {2 * _HEIGHT}" width="{2 * _WIDTH}" font-family="sans-serif" font-size="13"'
    lines = [f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', '<rect width="100%" height="100%" fill="#fff"/>']
    return "\n".join([*lines, *panels, "</svg>\n"])


def _panel(name, values):
    lines = [f'<text x="12" y="22" font-weight="bold">{UNITS[name]}</text>']
    for row, (who, value) in enumerate(values.items()):
        top, length = 34 + row * _ROW, round(_LONGEST_BAR * value / max(values.values()))
        colour, label = "#1769aa" if who == "kvfence" else "#a8b0b8", f"{value:,.0f}" if value >= 50 else f"{value:.1f}"
        lines += [
            f'<text x="{_LABELS - 8}" y="{top + 13}" text-anchor="end">{who}</text>',
            f'<rect x="{_LABELS}" y="{top}" width="{length}" height="17" fill="{colour}"/>',
            f'<text x="{_LABELS + length + 6}" y="{top + 13}">{label}</text>',
        ]
    return "\n".join(lines)
