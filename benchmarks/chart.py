"""Draws the README's chart from saved results."""

import math
from collections.abc import Iterator
from pathlib import Path
from xml.sax.saxutils import escape

from benchmarks.results import Result, load

# A label; the benchmark; and how its row starts on CUDA and on the CPU.
HEADLINES = (
    ("SVD of 100,000 3x3 matrices", "linalg", "svd 100000 x 3x3", "svd 100000 x 3x3"),
    ("SIFT", "sift", "1600x1080", "741x500"),
    ("Descriptor matching", "match", "8192 x 8192 x 128 float32, half", "4096 x 4096 x 128 float32, half"),
    ("ALIKE-n features", "alike", "ALIKE-n, 640", "ALIKE-n, 640"),
    ("SuperPoint's network", "networks", "SuperPoint", "SuperPoint"),
    ("3x3 convolution, 64 channels", "conv", "3x3, 64 to 64", "3x3, 64 to 64"),
    ("Attention, 1,370 tokens", "attention", "(8, 6, 1370, 64), float32", "(1, 6, 1370"),
    ("Large matmul", "products", "matmul (4096, 4096) by (4096, 4096), float32", "matmul (2048"),
    ("DINOv2-small", "vit", "DINOv2", "DINOv2"),
    ("3x3 max pooling", "pool", "max pool (64, 64, 112", "max pool (8, 64"),
)
SERIES = (("cuda-0", "#1f6fb2"), ("cpu", "#e08a1e"))
WIDTH, LEFT, TOP, ROW, BAR = 720, 200, 58, 26, 10
PER_DECADE = 160


def _x(ratio: float) -> float:
    """On a logarithmic axis that starts at a half."""
    return round(LEFT + PER_DECADE * math.log10(max(ratio, 0.5) * 2), 1)


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}"{style and " "}{style}>{escape(text)}</text>'


def _series(results: list[Result], number: int, colour: str) -> Iterator[str]:
    hardware = results[0].hardware.partition(", sm_")[0]
    yield f'<rect x="{LEFT + 160 * number}" y="33" width="{BAR}" height="{BAR}" fill="{colour}"/>'
    yield _text(LEFT + 160 * number + 15, 42, hardware)
    for place, (_, op, *starts) in enumerate(HEADLINES):
        ratio = next(each for each in results if each.op == op and each.row.startswith(starts[number])).ratio
        y = TOP + ROW * place + BAR * number
        yield f'<rect x="{LEFT}" y="{y}" width="{_x(ratio) - LEFT:.1f}" height="{BAR}" fill="{colour}"/>'
        yield _text(_x(ratio) + 4, y + 9, f"{ratio:.{int(ratio < 10)}f}x", 'font-size="10"')


def draw(folder: Path) -> str:
    bottom = TOP + ROW * len(HEADLINES)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 22}" '
        'font-family="sans-serif" font-size="12" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        _text(LEFT, 20, "Times as fast as the best peer, in float32", 'font-size="14" font-weight="bold"'),
    ]
    for tick in (1, 2, 10, 100):
        parts.append(f'<path d="M{_x(tick)} {TOP - 4}V{bottom}" stroke="{"#777" if tick == 1 else "#ddd"}"/>')
        parts.append(_text(_x(tick), bottom + 14, f"{tick}x", 'text-anchor="middle"'))
    for place, (label, *_) in enumerate(HEADLINES):
        parts.append(_text(LEFT - 8, TOP + ROW * place + 14, label, 'text-anchor="end"'))
    for number, (device, colour) in enumerate(SERIES):
        parts += _series(load(folder / f"{device}.json"), number, colour)
    return "\n".join([*parts, "</svg>\n"])
