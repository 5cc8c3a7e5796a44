"""The measured rows: keeping them, and summing them up."""

import json
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.report import figure, table

SLOW = 100e-6
"""A row that takes us longer than this must reach `LEAST_RATIO`."""
LEAST_RATIO = 0.8


@dataclass
class Measured:
    operation: str
    number: int
    family: str
    size: str
    interface: str
    arguments: str
    seconds: dict[str, float] = field(default_factory=dict)
    failure: str = ""
    new_sizes: dict[str, float] = field(default_factory=dict)
    """Like `seconds`, where every call has a size not seen before."""
    compiling: float = 0
    """The seconds spent compiling or loading kernels for new sizes, before those were timed."""

    def __str__(self) -> str:
        times = ", ".join(f"{name} {figure(value, 'seconds')}" for name, value in self.seconds.items())
        outcome = (
            f"FAILED {self.failure}" if self.failure else f"{self.to_best:.2f}x: {times}" if times else "ok"
        )
        if self.new_sizes and not self.failure:
            ours, compiling = figure(self.new_sizes["tensight"], "seconds"), figure(self.compiling, "seconds")
            outcome += f"; new sizes {self.new_to_torch:.2f}x: {ours}, after {compiling}"
        return f"{self.operation}:{self.number} [{self.arguments}] {self.interface} -> {outcome}"

    @property
    def to_torch(self) -> float:
        return self.seconds["PyTorch"] / self.seconds["tensight"]

    @property
    def new_to_torch(self) -> float:
        return self.new_sizes["PyTorch"] / self.new_sizes["tensight"]

    @property
    def to_best(self) -> float:
        return (
            min(value for name, value in self.seconds.items() if name != "tensight")
            / self.seconds["tensight"]
        )

    @property
    def is_slow(self) -> bool:
        return self.seconds["tensight"] > SLOW


def save(path: Path, setup: str, rows: Sequence[Measured]) -> None:
    """A line that says where they were measured, and then a line a row."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = [
        json.loads(json.dumps(asdict(row)), parse_float=lambda x: float(f"{float(x):.3g}")) for row in rows
    ]
    path.write_text("".join(json.dumps(line) + "\n" for line in [setup, *lines]))


def load(path: Path) -> tuple[str, list[Measured]]:
    setup, *lines = map(json.loads, path.read_text().splitlines())
    return setup, [Measured(**line) for line in lines]


def _mean(rows: Iterable[Measured]) -> float:
    return statistics.geometric_mean(row.to_torch for row in rows)


def _grouped(rows: Iterable[Measured], key: Callable[[Measured], str]) -> dict[str, list[Measured]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def new_sizes_summary(measured: Sequence[Measured], worst: int = 5) -> Iterator[str]:
    rows = [row for row in measured if row.new_sizes and not row.failure]
    if not rows:
        return

    def means(group: Sequence[Measured]) -> tuple[str, ...]:
        repeats, new = _mean(group), statistics.geometric_mean(row.new_to_torch for row in group)
        return f"{repeats:.2f}", f"{new:.2f}", f"{new / repeats:.2f}"

    repeats, new, ratio = means(rows)
    yield (
        f"With a size not seen before at every call, the geometric mean of {len(rows)} calls is **{new} times eager "
        f"PyTorch**. That is {ratio} of the same calls' {repeats} with repeats. Compiling or loading kernels for the "
        f"new sizes took {figure(sum(row.compiling for row in rows), 'seconds')} besides."
    )
    groups = _grouped(rows, lambda row: row.family) | _grouped(rows, lambda row: f"all, {row.size}")
    groups |= _grouped(rows, lambda row: f"all, through {row.interface}")
    header = "Times PyTorch", "Rows", "Repeats", "New sizes", "Ratio"
    yield table([header, *((name, str(len(group)), *means(group)) for name, group in groups.items())])
    lines = [("Most slowed by new sizes", "Arguments", "Through", "Repeats", "New sizes")]
    for row in sorted(rows, key=lambda row: row.new_to_torch / row.to_torch)[:worst]:
        times = (figure(each["tensight"], "seconds") for each in (row.seconds, row.new_sizes))
        lines.append((row.operation, row.arguments, row.interface, *times))
    yield table(lines)


def summary(rows: Sequence[Measured], worst: int = 10) -> Iterator[str]:
    """Blocks of Markdown."""
    timed = [row for row in rows if row.seconds and not row.failure]
    beside = [row for row in timed if "PyTorch" in row.seconds]
    if beside:
        slow = [row for row in beside if row.is_slow]
        evenly = statistics.geometric_mean(map(_mean, _grouped(beside, lambda row: row.operation).values()))
        yield (
            f"The geometric mean of {len(beside)} calls at random shapes is "
            f"**{_mean(beside):.2f} times eager PyTorch**, or {evenly:.2f} "
            f"with equal weight for each function. Of the {len(slow)} that take over 100 µs, "
            f"{sum(row.to_torch < LEAST_RATIO for row in slow)} fell under {LEAST_RATIO} times. "
            f"{sum(bool(row.failure) for row in rows)} failed."
        )
        sizes = ("tiny", "small", "usual", "large")
        families = _grouped(beside, lambda row: row.family) | _grouped(
            beside, lambda row: f"all, through {row.interface}"
        )
        lines = [("Times PyTorch", "Rows", "All", *map(str.capitalize, sizes))]
        for name, group in families.items():
            parts = [group, *([row for row in group if row.size == size] for size in sizes)]
            lines.append((name, str(len(group)), *(f"{_mean(part):.2f}" if part else "" for part in parts)))
        yield table(lines)
    lines = [("Worst over 100 µs", "Arguments", "Through", "tensight", "Peers", "Ratio to the best")]
    for row in sorted((row for row in timed if row.is_slow), key=lambda row: row.to_best)[:worst]:
        ours, *peers = (f"{name} {figure(value, 'seconds')}" for name, value in row.seconds.items())
        lines.append(
            (
                row.operation,
                row.arguments,
                row.interface,
                ours.removeprefix("tensight "),
                "; ".join(peers),
                f"{row.to_best:.2f}x",
            )
        )
    if lines[1:]:
        yield table(lines)
    yield from new_sizes_summary(rows, worst)
