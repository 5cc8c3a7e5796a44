"""Compiling a program's kernels side by side."""

import os
import threading
from functools import partial

import pytest

from support.planning import PlanOnly
from tensight.backends import builds, device
from tensight.backends.builds import Build
from tensight.backends.workers import Workers
from tensight.cli import compiling


class Building(PlanOnly):
    """Its kernels are functions, which its builds call."""

    def compile(self, kernel, variant):
        return Build(kernel, bytes.upper)


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr(builds, "thread_count", lambda: 4)


def test_builds_run_at_once_and_each_only_once(monkeypatch):
    barrier, counts, cpu = threading.Barrier(3, timeout=60), [], Building("cpu")
    monkeypatch.setattr(device, "compile_listeners", [counts.append])
    kernels = [(partial(lambda name: (barrier.wait(), name)[1], name), None) for name in (b"a", b"b", b"c")]
    assert cpu.codes(kernels * 2) == [b"A", b"B", b"C"] * 2 == cpu.codes(kernels) * 2
    assert counts == [1, 2, 3, 2, 1, 0]


def test_a_failed_build_raises_its_error_and_leaves_the_device_usable():
    cpu, good = Building("cpu"), (lambda: b"a", None)
    with pytest.raises(ZeroDivisionError):
        cpu.codes([good, (lambda: 1 / 0, None)])
    assert cpu.codes([good]) == [b"A"]


def test_a_worker_process_gives_a_result_or_none_and_is_gone_afterwards():
    workers = Workers()
    assert workers.run(partial(bytes, 3)) == bytes(3)
    assert workers.run(partial(bytes, -1)) is None
    used = workers.run(os.getpid)
    assert workers.run(os.getpid) == used != os.getpid()
    workers.stop()
    with pytest.raises(ProcessLookupError):
        os.kill(used, 0)


@pytest.mark.parametrize(("seconds", "lines"), [(0.3, 0), (0.9, 1)])
def test_the_commands_say_when_compiling_has_taken_two_seconds(seconds, lines, monkeypatch, capsys):
    clock = iter(n * seconds for n in range(100))
    monkeypatch.setattr(compiling, "monotonic", lambda: next(clock))
    with compiling.compiling_shown():
        Building("cpu").codes([(partial(bytes, n), None) for n in range(3)])
    assert capsys.readouterr().err.count("compiling kernels") == lines
