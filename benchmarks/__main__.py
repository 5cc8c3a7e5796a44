"""The command line of the benchmark runner."""

import argparse
import os
import sys
from importlib import import_module
from pathlib import Path

from benchmarks import timing
from benchmarks.headlines import is_headline
from benchmarks.ops import NAMES
from benchmarks.row import Device
from benchmarks.runner import run, run_in_workers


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
        "--processes", type=int, metavar="N", help="prepare N rows at once, and time each alone"
    )
    args = parser.parse_args(argv)
    timing.TIMING_SECONDS = args.seconds

    # JAX would otherwise take most of the GPU's memory from the other contestants.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    results, options = [], {"peers": not args.no_peers, "folder": args.save}
    for device in find_devices(args.device):
        rows = [
            (op, row)
            for op in args.op or NAMES
            for row in import_module(f"benchmarks.ops.{op}").rows(device)
            if args.rows in row.name
            and (row.target or not args.targets)
            and (not args.headlines or is_headline(device.kind, op, row.name))
        ]
        # A row that measures itself may do so at any time, so it waits until the workers are done.
        if args.processes:
            timed = [(op, row) for op, row in rows if row.is_timed]
            results += run_in_workers(timed, device, args.processes, **options)
        for op, row in rows:
            if not (args.processes and row.is_timed):
                results += run(op, [row], device, **options)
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
