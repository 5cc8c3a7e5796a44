"""The command line of the benchmark runner."""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path

from benchmarks import timing
from benchmarks.headlines import is_headline
from benchmarks.ops import NAMES
from benchmarks.row import Device
from benchmarks.runner import run, run_quietly


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Check tensight's results and measure it against its peers."
    )
    several = {"nargs": "+", "action": "extend", "metavar": "NAME"}
    parser.add_argument("--op", choices=NAMES, help=f"any of {', '.join(NAMES)} (default: all)", **several)
    parser.add_argument("--device", help="cuda, webgpu, cpu (default: all but software adapters)", **several)
    parser.add_argument("--rows", default="", metavar="SUBSTRING", help="only rows whose name contains this")
    parser.add_argument("--targets", action="store_true", help="only rows that have a must and a goal")
    parser.add_argument("--headlines", action="store_true", help="only rows that the performance page shows")
    parser.add_argument("--no-peers", action="store_true", help="check and measure tensight alone")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="merge results into a JSON file a device")
    parser.add_argument(
        "--seconds", type=float, default=timing.TIMING_SECONDS, help="to time each contestant for"
    )
    parser.add_argument(
        "--check", type=int, metavar="N", help="check and compile, in N processes and without peers"
    )
    args = parser.parse_args(argv)
    timing.TIMING_SECONDS = args.seconds

    # JAX would otherwise take most of the GPU's memory from the other contestants.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    results, to_check = [], []
    for device in find_devices(args.device):
        for op in args.op or NAMES:
            rows = [
                row for row in import_module(f"benchmarks.ops.{op}").rows(device) if args.rows in row.name
            ]
            rows = [row for row in rows if row.target or not args.targets]
            rows = [row for row in rows if not args.headlines or is_headline(device.kind, op, row.name)]
            if args.check:
                to_check += [(op, row.name, str(device), args.seconds) for row in rows]
            else:
                results += run(op, rows, device, peers=not args.no_peers, folder=args.save)
    if to_check:
        with ProcessPoolExecutor(args.check, multiprocessing.get_context("spawn")) as pool:
            for printed, finished in pool.map(run_quietly, *zip(*to_check, strict=True)):
                print(printed, end="", flush=True)
                results += finished
    failures = sum(result.ours.value is None for result in results)
    print(f"\n{len(results)} rows ran, {failures} failed")
    return 1 if failures or not results else 0


def find_devices(names: list[str] | None) -> list[Device]:
    import tensight as ts
    from tensight.backends import get_device

    if names:
        return [get_device(name) for name in names]
    return [device for device in ts.devices() if not device.software]


if __name__ == "__main__":
    sys.exit(main())
