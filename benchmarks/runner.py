"""Checks and measures rows."""

import gc
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import as_completed
from contextlib import redirect_stdout
from importlib import import_module
from io import StringIO
from pathlib import Path

import tensight as ts
from benchmarks import machine, report, results, timing, turns
from benchmarks.limits import Limits, measure_limits
from benchmarks.results import Result, Score
from benchmarks.row import CannotRunError, Contestant, Device, Row, Work, WrongResultError
from benchmarks.timing import median_seconds
from tensight.backends import get_device


def run(op: str, rows: Iterable[Row], device: Device, *, peers: bool, folder: Path | None) -> list[Result]:
    """Print and save each row as it finishes, so that a run which is cut short keeps what it has."""
    finished = []
    for row in rows:
        print(f"\n{device} {op}: {row.name}", flush=True)
        start = time.perf_counter()
        try:
            ours, others = _score_row(row, device, peers)
        except CannotRunError as reason:
            print(f"  skipped: {reason}", flush=True)
            continue
        limits = _limits(device, row.work) if row.work and ours.value else None
        setup = machine.hardware(device), machine.versions()
        result = Result(op, row.name, row.unit, ours, others, row.target, row.work, limits, *setup)
        _print(result, time.perf_counter() - start)
        _save(result, device, folder)
        finished.append(result)
    return finished


def run_in_workers(
    rows: Iterable[tuple[str, Row]], device: Device, count: int, *, peers: bool, folder: Path | None
) -> list[Result]:
    """As `run`, for rows that are `is_timed`, each with its operation. They finish in any order."""
    finished = []
    with turns.workers(count) as pool:
        shared = str(device), peers, timing.TIMING_SECONDS
        for future in as_completed([pool.submit(_run_quietly, op, row.name, *shared) for op, row in rows]):
            printed, found = future.result()
            print(printed, end="", flush=True)
            for result in found:
                _save(result, device, folder)
            finished += found
    return finished


def _run_quietly(
    op: str, name: str, device_name: str, peers: bool, seconds: float
) -> tuple[str, list[Result]]:
    """Runs one row in a worker process. Returns what it would have printed, and its result."""
    timing.TIMING_SECONDS, device = seconds, get_device(device_name)
    rows = [row for row in import_module(f"benchmarks.ops.{op}").rows(device) if row.name == name]
    with redirect_stdout(StringIO()) as printed:
        finished = run(op, rows, device, peers=peers, folder=None)
    gc.collect()  # the workers share one GPU, whose memory their pools would soon fill
    ts.empty_cache()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    return printed.getvalue(), finished


def _save(result: Result, device: Device, folder: Path | None) -> None:
    if folder:
        results.save(result, folder / f"{str(device).replace(':', '-')}.json")


def _score_row(row: Row, device: Device, with_peers: bool) -> tuple[Score, list[Score]]:
    try:
        contest = row.build()
        answer = contest.ours.call()
        remark = contest.ours.check(answer)
        value = median_seconds(contest.ours.call, device.synchronize) if row.is_timed else answer
    except CannotRunError:
        raise
    except Exception as error:
        traceback.print_exc()
        return Score("tensight", None, f"FAILED: {_one_line(error)}"), []
    peers = contest.peers if with_peers else {}
    ours = Score("tensight", float(value), remark or "")
    return ours, [_score_peer(name, build, row.is_timed) for name, build in peers.items()]


def _score_peer(name: str, build: Callable[[], Contestant], timed: bool) -> Score:
    try:
        peer = build()
        answer = peer.call()
        try:
            remark = peer.check(answer)
        except WrongResultError as error:
            remark = f"inexact: {error}"  # It still counts: leaving it out would flatter us.
        value = median_seconds(peer.call, lambda: None) if timed else answer
    except ModuleNotFoundError as error:
        return Score(name, None, f"not run: {error.name} is not installed")
    except Exception as error:
        return Score(name, None, f"failed: {_one_line(error)}")
    return Score(name, float(value), remark or "")


def _limits(device: Device, work: Work) -> Limits | None:
    native = machine.native_device(device)
    try:
        return measure_limits(native, work.dtype) if native else None
    except Exception as error:
        print(f"  hardware limits not measured: {_one_line(error)}", flush=True)
        return None


def _one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]


def _print(result: Result, seconds: float) -> None:
    ours, peers, *rest = report.cells(result)
    summary = [f"{name.lower()} {text}" for name, text in zip(report.COLUMNS[2:], rest, strict=True) if text]
    if result.limits:
        summary[-1] += f" ({report.describe_limits(result.limits)})"
    for line in (f"tensight {ours}", peers, "; ".join([*summary, f"row took {seconds:.1f} s"])):
        if line:
            print(f"  {line}", flush=True)
