"""Draws the README's chart from the saved figures."""

import math
from collections.abc import Iterator
from xml.sax.saxutils import escape

from benchmarks.figures import DeviceFigures

SERIES = (("cuda", "#1f6fb2"), ("cpu", "#e08a1e"))
WIDTH, LEFT, TOP, ROW, BAR = 720, 200, 58, 26, 10
PER_DECADE = 160


def _x(ratio: float) -> float:
    """On a logarithmic axis that starts at a half."""
    return round(LEFT + PER_DECADE * math.log10(max(ratio, 0.5) * 2), 1)


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}"{style and " "}{style}>{escape(text)}</text>'


def _series(device: DeviceFigures, labels: list[str], number: int, colour: str) -> Iterator[str]:
    hardware = device["hardware"].partition(", sm_")[0]
    yield f'<rect x="{LEFT + 160 * number}" y="33" width="{BAR}" height="{BAR}" fill="{colour}"/>'
    yield _text(LEFT + 160 * number + 15, 42, hardware)
    for place, ratio in enumerate(map(device["chart"].get, labels)):
        y = TOP + ROW * place + BAR * number
        yield f'<rect x="{LEFT}" y="{y}" width="{_x(ratio) - LEFT:.1f}" height="{BAR}" fill="{colour}"/>'
        yield _text(_x(ratio) + 4, y + 9, f"{ratio:.{int(ratio < 10)}f}x", 'font-size="10"')


def draw(saved: dict[str, DeviceFigures]) -> str:
    labels = sorted(saved["cuda"]["chart"], key=saved["cuda"]["chart"].get, reverse=True)
    bottom = TOP + ROW * len(labels)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 22}" '
        'font-family="sans-serif" font-size="12" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        _text(
            LEFT,
            20,
            "Times as fast as the best peer, on repeated shapes",
            'font-size="14" font-weight="bold"',
        ),
    ]
    for tick in (1, 2, 10, 100):
        parts.append(f'<path d="M{_x(tick)} {TOP - 4}V{bottom}" stroke="{"#777" if tick == 1 else "#ddd"}"/>')
        parts.append(_text(_x(tick), bottom + 14, f"{tick}x", 'text-anchor="middle"'))
    for place, label in enumerate(labels):
        parts.append(_text(LEFT - 8, TOP + ROW * place + 14, label, 'text-anchor="end"'))
    for number, (device, colour) in enumerate(SERIES):
        parts += _series(saved[device], labels, number, colour)
    return "\n".join([*parts, "</svg>\n"])
