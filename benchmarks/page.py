"""Rewrites the performance page's tables and the README's chart: `python -m benchmarks.page [FOLDER]`."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from benchmarks import chart, figures, report

DOCS = Path(__file__).parent.parent / "docs"
START, END = "<!-- results:start -->", "<!-- results:end -->"
_TITLES = {"cuda": "CUDA", "cpu": "CPU", "webgpu": "WebGPU"}


def _blocks(saved: dict[str, figures.DeviceFigures]) -> Iterator[str]:
    for kind, title in _TITLES.items():
        if device := saved.get(kind):
            yield f"### {title}"
            yield f"{device['hardware']}. Versions: {device['versions']}."
            yield report.table(
                [("Work", "Size", "tensight", "Best peer", "Ratio"), *map(tuple, device["rows"])]
            )
            yield from device["breadth"]


def rewritten(text: str, saved: dict[str, figures.DeviceFigures]) -> str:
    before, start, rest = text.partition(START)
    _, end, after = rest.partition(END)
    if not (start and end):
        raise SystemExit(f"the page needs the line {START} and, after it, {END}")
    return before + "\n\n".join([START, *_blocks(saved), END]) + after


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.page", description=__doc__)
    parser.add_argument(
        "folder", nargs="?", type=Path, help="new results, which replace their devices' figures"
    )
    if folder := parser.parse_args().folder:
        figures.update(folder)
    page = DOCS / "performance.md"
    page.write_text(rewritten(page.read_text(encoding="utf-8"), figures.saved()), encoding="utf-8")
    (DOCS / "speed.svg").write_text(chart.draw(figures.saved()), encoding="utf-8")
