"""The command line of the breadth benchmark."""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks import machine, timing
from benchmarks.breadth import ranking
from benchmarks.breadth.measure import measure, operations
from tensight.backends import get_device


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.breadth", description=__doc__)
    parser.add_argument("--device", required=True, help="cpu, cuda, or webgpu on an NVIDIA card")
    parser.add_argument(
        "--only", nargs="+", metavar="NAME", help="operations, families, or rows such as conv2d:3"
    )
    parser.add_argument("--seed", type=int, default=0, help="another one gives other shapes")
    parser.add_argument("--all-peers", action="store_true", help="time NumPy or CuPy too")
    parser.add_argument(
        "--new-sizes", action="store_true", help="also with a size not seen before at every call"
    )
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only every Nth row")
    parser.add_argument("--seconds", type=float, default=0.02, help="to time each contestant for")
    parser.add_argument("--check", type=int, metavar="N", help="only check and compile, in N processes")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="write a file for the device here")
    args = parser.parse_args(argv)
    timing.TIMING_SECONDS = args.seconds
    chosen = [
        (operation.name, number)
        for operation in operations().values()
        for number in range(operation.rows)
        if not args.only or {operation.name, operation.family, f"{operation.name}:{number}"} & set(args.only)
    ][:: args.every]
    run = partial(
        measure,
        seed=args.seed,
        device=args.device,
        all_peers=args.all_peers,
        timed=not args.check,
        with_new_sizes=args.new_sizes,
    )
    rows = []
    with ProcessPoolExecutor(args.check or 1, multiprocessing.get_context("spawn")) as pool:
        # The last families compile longest, so they start first.
        for row in pool.map(run, chosen[::-1]) if args.check else map(run, chosen):
            rows.append(row)
            if row.failure or not args.check:
                print(row, flush=True)
    if args.save:
        device = get_device(args.device)
        versions = ", ".join(f"{name} {number}" for name, number in machine.versions().items())
        setup = f"{machine.hardware(device)}. Seed {args.seed}; {versions}."
        name = str(device).replace(":", "-") + (".new-sizes" if args.new_sizes else "")
        ranking.save(args.save / f"{name}.jsonl", setup, rows)
    print("", *ranking.summary(rows), f"{len(rows)} rows", sep="\n\n")
    return int(not rows or any(row.failure for row in rows))


if __name__ == "__main__":
    sys.exit(main())
