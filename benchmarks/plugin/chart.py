"""The charts of the plugin's benchmarks."""

_LEFT, _TOP, _WIDTH, _HEIGHT = 64, 44, 620, 190
_COLOURS = {"Stock vLLM": "#c0392b", "With the plugin": "#1769aa"}


def chart(series):
    """Each series has a point for each of the quiet tenant's requests: flood prompts so far, and seconds."""
    right, top = (max(point[axis] for points in series.values() for point in points) for axis in (0, 1))
    step = next(step for step in (0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 60) if top <= 5 * step)

    def place(prompts, seconds):
        return round(_LEFT + _WIDTH * prompts / right), round(_TOP + _HEIGHT * (1 - seconds / (5 * step)))

    lines = ['<text x="12" y="22" font-weight="bold">A quiet tenant\'s time to first token, during a flood</text>']
    for tick in range(6):
        y = place(0, tick * step)[1]
        lines += [
            f'<path d="M{_LEFT} {y}h{_WIDTH}" stroke="#ddd"/>',
            f'<text x="{_LEFT - 8}" y="{y + 4}" text-anchor="end">{tick * step:g} s</text>',
        ]
    for name, points in series.items():
        placed, colour = [place(*point) for point in points], _COLOURS[name]
        lines += [f'<circle cx="{x}" cy="{y}" r="3" fill="{colour}"/>' for x, y in placed]
        lines += [
            f'<path d="M{"L".join(f"{x} {y}" for x, y in placed)}" fill="none" stroke="{colour}" stroke-width="2"/>',
            f'<text x="{placed[-1][0] + 8}" y="{placed[-1][1] + 4}" fill="{colour}">{name}</text>',
        ]
    base = _TOP + _HEIGHT
    lines += [f'<text x="{place(n, 0)[0]}" y="{base + 18}" text-anchor="middle">{n}</text>' for n, _ in points]
    lines += [
        f'<text x="{_LEFT + _WIDTH // 2}" y="{base + 38}" text-anchor="middle">Prompts from another tenant</text>'
    ]
    return _svg(lines, 284)


def bars(title, panels, rows):
    """`panels` gives the format of each column's figures, by its title. The last row stands out."""
    lines = [f'<text x="12" y="22" font-weight="bold">{title}</text>']
    lines += [f'<text x="160" y="{80 + 30 * row}" text-anchor="end">{name}</text>' for row, name in enumerate(rows)]
    for column, (heading, form) in enumerate(panels.items()):
        x, values = 172 + 210 * column, [figures[column] for figures in rows.values()]
        lines.append(f'<text x="{x}" y="52">{heading}</text>')
        for row, value in enumerate(values):
            width, colour = max(round(140 * value / max(values)), 1), "#1769aa" if row == len(rows) - 1 else "#999"
            lines += [
                f'<rect x="{x}" y="{65 + 30 * row}" width="{width}" height="20" fill="{colour}"/>',
                f'<text x="{x + width + 6}" y="{80 + 30 * row}">{form.format(value)}</text>',
            ]
    return _svg(lines, 70 + 30 * len(rows))


def _svg(lines, height):
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 800 {height}" width="800" font-family="sans-serif"'
    return "\n".join([f'{head} font-size="13">', '<rect width="100%" height="100%" fill="#fff"/>', *lines, "</svg>\n"])
