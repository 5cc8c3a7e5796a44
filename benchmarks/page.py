"""Rewrites the performance page's tables and the README's chart from saved results: `python -m benchmarks.page`."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks import chart, report
from benchmarks.breadth import ranking
from benchmarks.results import Result, load

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results"
START, END = "<!-- results:start -->", "<!-- results:end -->"


def rewrite(page: Path, folder: Path) -> None:
    before, start, rest = page.read_text(encoding="utf-8").partition(START)
    _, end, after = rest.partition(END)
    if not (start and end):
        raise SystemExit(f"{page} needs the line {START} and, after it, {END}")
    paths = sorted(folder.glob("*.json"))
    if not paths:
        raise SystemExit(f"no results in {folder}: run `python -m benchmarks --save {folder}`")
    tables = [block for path in paths for block in _device_blocks(path.stem.replace("-", ":"), load(path))]
    breadth = [block for path in sorted(folder.glob("*.jsonl")) for block in _breadth_blocks(path)]
    tables = breadth + tables
    page.write_text(before + "\n\n".join([START, *tables, END]) + after, encoding="utf-8")


def _breadth_blocks(path: Path) -> Iterator[str]:
    setup, rows = ranking.load(path)
    device, _, has_new_sizes = path.stem.partition(".")
    yield f"### Breadth on `{device.replace('-', ':')}`" + (", with new sizes" if has_new_sizes else "")
    yield setup
    yield from (ranking.new_sizes_summary if has_new_sizes else ranking.summary)(rows)


def _device_blocks(device: str, results: list[Result]) -> Iterator[str]:
    """A section for each machine, so that no figure stands under another machine's name."""
    for hardware in dict.fromkeys(result.hardware for result in results):
        section = [result for result in results if result.hardware == hardware]
        versions = sorted({f"{name} {number}" for each in section for name, number in each.versions.items()})
        limits = {each.limits.dtype: report.describe_limits(each.limits) for each in section if each.limits}
        yield f"### `{device}`: {hardware}"
        yield f"Versions: {', '.join(versions)}."
        if limits:
            yield f"Measured limits: {'; '.join(limits.values())}."
        for op in dict.fromkeys(result.op for result in section):
            yield report.table(
                [(op, *report.COLUMNS), *((r.row, *report.cells(r)) for r in section if r.op == op)]
            )


if __name__ == "__main__":
    rewrite(ROOT / "docs" / "performance.md", RESULTS)
    (ROOT / "docs" / "speed.svg").write_text(chart.draw(RESULTS), encoding="utf-8")
