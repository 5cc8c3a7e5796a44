"""Condenses a folder of results into the few figures that the docs show, which `figures.json` keeps."""

import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

from benchmarks import report
from benchmarks.breadth import ranking
from benchmarks.headlines import HEADLINES, Headline
from benchmarks.results import Result, load

SAVED = Path(__file__).with_name("figures.json")


class DeviceFigures(TypedDict):
    hardware: str
    versions: str
    rows: list[list[str]]
    """The cells of its table."""
    chart: dict[str, float]
    breadth: list[str]
    """Sentences."""


def _cells(headline: Headline, kind: str, results: list[Result]) -> list[str]:
    if len(results) > 1:
        ratios = [each.ratio for each in results]
        peers = sorted({each.best_peer.name.partition(",")[0] for each in results})
        mean, least, most = map(report.ratio, (statistics.geometric_mean(ratios), min(ratios), max(ratios)))
        return [
            headline.label,
            f"mean of {len(results)}",
            "",
            " or ".join(peers),
            f"{mean} ({least} to {most})",
        ]
    (result,) = results
    peer, size = result.best_peer, "".join(headline.match(kind, result.op, result.row).groups())
    theirs = f"{peer.name} {report.figure(peer.value, result.unit)}" if peer else ""
    return [
        headline.label,
        size,
        report.figure(result.ours.value, result.unit),
        theirs,
        report.ratio(result.ratio),
    ]


def _breadth(folder: Path, device: str) -> Iterator[str]:
    for suffix, summary in ((".jsonl", ranking.summary), (".new-sizes.jsonl", ranking.new_sizes_summary)):
        if (path := folder / f"{device}{suffix}").exists():
            yield next(summary(ranking.load(path)[1]))


def condensed(path: Path) -> DeviceFigures:
    """From a device's results, and its breadth files beside them. Every headline must have been measured."""
    kind, results = path.stem.partition("-")[0], load(path)
    if len(hardware := {each.hardware for each in results}) != 1:
        raise SystemExit(f"{path} must be from one machine, not from {sorted(hardware)}")
    rows, chart = [], {}
    for headline in (each for each in HEADLINES if kind in each.devices.split()):
        found = [each for each in results if headline.match(kind, each.op, each.row)]
        if not found or not all(each.ours.value for each in found):
            raise SystemExit(
                f"{path} lacks a figure for {headline.label}: run `python -m benchmarks --headlines`"
            )
        rows.append(_cells(headline, kind, found))
        if headline.is_charted:
            chart[headline.label] = round(statistics.geometric_mean(each.ratio for each in found), 2)
    versions = sorted({f"{name} {number}" for each in results for name, number in each.versions.items()})
    breadth = list(_breadth(path.parent, path.stem))
    return DeviceFigures(
        hardware=hardware.pop(), versions=", ".join(versions), rows=rows, chart=chart, breadth=breadth
    )


def saved() -> dict[str, DeviceFigures]:
    """By the kind of device."""
    return json.loads(SAVED.read_text(encoding="utf-8"))


def update(folder: Path) -> None:
    """Replace the figures of the devices that the folder has results for."""
    paths = sorted(folder.glob("*.json"))
    if not paths:
        raise SystemExit(f"no results in {folder}: run `python -m benchmarks --headlines --save {folder}`")
    figures = saved() | {path.stem.partition("-")[0]: condensed(path) for path in paths}
    lines = (f"{json.dumps(kind)}: {json.dumps(each, ensure_ascii=False)}" for kind, each in figures.items())
    SAVED.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
