"""Results in words, shared by the terminal and the performance page."""

from collections.abc import Iterable

from benchmarks.limits import Limits
from benchmarks.results import Result, Score
from benchmarks.row import Unit

COLUMNS = ("tensight", "Peers", "Ratio", "Must / goal", "Share of limit")
SCALES = {"seconds": ((1e-6, "µs"), (1e-3, "ms"), (1, "s")), "bytes": ((1e6, "MB"), (1e9, "GB"))}


def cells(result: Result) -> tuple[str, ...]:
    """One text for each of COLUMNS, empty where there is nothing to say."""
    share = result.share_of_limit
    return (
        _score(result.ours, result.unit),
        "; ".join(f"{peer.name} {_score(peer, result.unit)}" for peer in result.peers),
        ratio(result.ratio),
        _target(result),
        "" if share is None else f"{share:.1%}",
    )


def ratio(value: float | None) -> str:
    return "" if value is None else f"{_number(value)}x"


def describe_limits(limits: Limits) -> str:
    return (
        f"copy {_number(limits.bytes_per_second / 1e9)} GB/s, "
        f"{limits.dtype} matmul {_number(limits.operations_per_second / 1e12)} TFLOP/s"
    )


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def figure(value: float, unit: Unit) -> str:
    if unit not in SCALES:
        return f"{value:.1%}" if unit == "fraction" else _number(value)
    scale, suffix = max((pair for pair in SCALES[unit] if pair[0] <= value), default=SCALES[unit][0])
    return f"{_number(value / scale)} {suffix}"


def table(rows: list[tuple[str, ...]]) -> str:
    """In Markdown, with the first row as the header and without the columns that are empty."""

    def line(cells: Iterable[str]) -> str:
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"

    header, *body = zip(*(column for column in zip(*rows, strict=True) if any(column[1:])), strict=True)
    return "\n".join(map(line, [header, ["---"] * len(header), *body]))


def _score(score: Score, unit: Unit) -> str:
    if score.value is None:
        return score.remark
    return figure(score.value, unit) + (f" ({score.remark})" if score.remark else "")


def _target(result: Result) -> str:
    target = result.target
    if target is None:
        return ""
    levels = " / ".join(
        figure(level, result.unit) if target.absolute else f"{level:g}x"
        for level in (target.must, target.goal)
    )
    if result.reaches(target.goal):
        return f"{levels}: goal met"
    return levels + {True: ": must met", False: ": missed", None: ""}[result.reaches(target.must)]
