"""Times each row in this checkout and in another, side by side: `python -m benchmarks.compare OTHER/src`.

Each checkout has its own process, and they take turns, so that a change in the machine's speed reaches both. A row's
ratio is the median over those pairs of turns.
"""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache, lru_cache
from importlib import import_module
from pathlib import Path
from statistics import median

from benchmarks.ops import NAMES
from benchmarks.row import CannotRunError, Contestant, Row

_MOST_RATIO = 1.05
_ROUNDS, _MOST_ROUNDS = 3, 21  # a row that looks slower is timed again, to tell noise from a loss


def _use(source: Path) -> None:
    """tensight is imported only after this, and so from `source`."""
    sys.path.insert(0, str(source.resolve()))
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def _processes(source: Path, count: int = 1) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _use, (source,))


@cache
def _rows(op: str, device: str) -> dict[str, Row]:
    rows = import_module(f"benchmarks.ops.{op}").rows(import_module("tensight.backends").get_device(device))
    return {row.name: row for row in rows if row.unit == "seconds" and not row.times_itself}


def _names(op: str, device: str) -> list[str]:
    return list(_rows(op, device))


@lru_cache(maxsize=1)
def _ours(op: str, device: str, name: str) -> Contestant:
    return _rows(op, device)[name].build().ours


def _prepare(op: str, device: str, name: str) -> str:
    """Builds the row's inputs and compiles its kernels. Returns why that failed, if it did."""
    try:
        _ours(op, device, name).call()
        import_module("tensight.backends").get_device(device).synchronize()
    except (CannotRunError, TypeError, ValueError) as error:  # an older checkout may refuse a new row
        return f"{type(error).__name__}: {error}"
    return ""


def _time(op: str, device: str, name: str, seconds: float) -> float:
    timing, found = import_module("benchmarks.timing"), import_module("tensight.backends").get_device(device)
    timing.TIMING_SECONDS = seconds
    return timing.median_seconds(_ours(op, device, name).call, found.synchronize, found.kind == "cpu")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument("other", type=Path, help="the other checkout's src folder")
    parser.add_argument("--device", required=True)
    parser.add_argument("--op", choices=NAMES, nargs="+", default=NAMES, metavar="NAME")
    parser.add_argument("--rows", nargs="+", default=[""], metavar="SUBSTRING")
    parser.add_argument("--seconds", type=float, default=0.03, help="for each turn")
    parser.add_argument(
        "--compile", type=int, metavar="N", help="only fill the cache, in N processes for each"
    )
    args = parser.parse_args()
    sources, slower = (args.other, Path(__file__).parent.parent / "src"), 0
    with (
        _processes(sources[0], args.compile or 1) as other,
        _processes(sources[1], args.compile or 1) as ours,
    ):
        rows = [
            (op, args.device, name)
            for op in args.op
            for name in ours.submit(_names, op, args.device).result()
            if any(part in name for part in args.rows)
        ]
        if args.compile:  # the last rows compile longest
            for started in [side.submit(_prepare, *row) for row in rows[::-1] for side in (other, ours)]:
                started.result()
            return 0
        print(f"{'other, us':>12}{'this, us':>12}{'ratio':>7}")
        for row in rows:
            if failure := " ".join(
                each.result() for each in [s.submit(_prepare, *row) for s in (other, ours)]
            ).strip():
                print(f"{'not timed':>31}  {row[0]}: {row[2]}: {failure[:160]}", flush=True)
                continue
            turns: list[list[float]] = []
            while len(turns) < _MOST_ROUNDS:
                turns.append([side.submit(_time, *row, args.seconds).result() for side in (other, ours)])
                ratio = median(new / old for old, new in turns)
                if len(turns) >= _ROUNDS and ratio <= _MOST_RATIO:
                    break
            old, new = (median(times) * 1e6 for times in zip(*turns, strict=True))
            slower += ratio > _MOST_RATIO
            print(f"{old:12.1f}{new:12.1f}{ratio:7.2f}  {row[0]}: {row[2]}", flush=True)
    print(f"{slower} of {len(rows)} rows are more than {_MOST_RATIO - 1:.0%} slower")
    return int(slower > 0)


if __name__ == "__main__":
    sys.exit(main())
