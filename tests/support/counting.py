"""Counting how often operations plan, and what they launch."""

from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

from tensight.backends import Program
from tensight.symbolic import Code


@dataclass
class Counts:
    plans: int = 0
    """Programs that were made. A call that hits a cache makes none."""
    runs: int = 0
    launches: int = 0


@contextmanager
def counting():
    """Only programs that are made inside the block are seen to run."""
    counts, make = Counts(), Program.__init__

    def counted(program, device, steps, *args):
        make(program, device, steps, *args)
        counts.plans += 1

        def note(handles):
            counts.runs += 1
            counts.launches += len(steps)

        program._runs.append(Code.call(note, None) if args[-1] is True else note)

    with mock.patch.object(Program, "__init__", counted):
        yield counts
