"""Crews: the items that sweep one pair's matches together. A vector on the CPU, a workgroup on a GPU."""

import dataclasses
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from tensight import kernel as k
from tensight.array import launch
from tensight.backends import Device

WIDEST = 256
_BOARD = 12  # sums that a workgroup's 16 KiB has room for at once
_RUN = 16  # the square root of WIDEST


def size(target: k.Target) -> int:
    return WIDEST if target.is_gpu else target.lanes


@cache
def _as_workgroups(kernel: k.Kernel) -> k.Kernel:
    return dataclasses.replace(kernel, subgroup=False, padded=True, block=(WIDEST, 1))


def launch_crews(kernel: k.Kernel, device: Device, crews: int, *args: Any, **constants: Any) -> None:
    """Launch a subgroup kernel as crews: x is the member and y the crew."""
    shaped = _as_workgroups(kernel) if device.target.is_gpu else kernel
    launch(shaped, (size(device.target), crews), *args, **constants)


def sweep(count: k.Operand) -> Iterator[k.Value]:
    """Loop over the numbers below `count`, rounded up to whole crews, a member each."""
    for first in k.loop(0, count, size(k.target())):
        yield first + k.position()[0]


def scan(value: k.Value) -> tuple[k.Value, k.Value]:
    """The sum of an int32 over the members before this one, and over all. Call it once from each place."""
    if not k.target().is_gpu:
        return k.subgroup.running_total(value) - value, k.subgroup.total(value)
    member, board, runs = k.position()[0], k.shared(WIDEST, k.i32), k.shared(_RUN, k.i32)
    board[member] = value
    k.barrier()
    first = member // _RUN * _RUN
    within = k.add_up(k.where(first + n < member, board[first + n], 0) for n in range(_RUN))
    with k.if_(member == first + _RUN - 1):
        runs[member // _RUN] = within + value
    k.barrier()
    totals = runs.load_wide(0, _RUN)
    before = k.add_up(k.where(n * _RUN < first, total, 0) for n, total in enumerate(totals))
    return before + within, k.add_up(totals)


class Adder:
    """Adds up values over the crew, in a fixed order. Every member must call it together."""

    def __init__(self, most: int) -> None:
        if k.target().is_gpu:
            # Rows are padded so that the members who add up different runs use different banks.
            self._board = k.shared(min(most, _BOARD) * _RUN * (_RUN + 1), k.f32)
            self._runs = k.shared(most * (_RUN + 1), k.f32)

    def __call__(self, values: Sequence[k.Value]) -> list[k.Value]:
        if not k.target().is_gpu:
            return [k.subgroup.total(value) for value in values]
        member, board, runs = k.position()[0], self._board, self._runs
        place, run = member + member // _RUN, member * (_RUN + 1)
        for first in range(0, len(values), _BOARD):
            some = values[first : first + _BOARD]
            k.barrier()
            for row, value in enumerate(some):
                board[place + row * _RUN * (_RUN + 1)] = value
            k.barrier()
            with k.if_(member < len(some) * _RUN):
                runs[place + first * (_RUN + 1)] = k.add_up(board.load_wide(run, _RUN))
        k.barrier()
        with k.if_(member < len(values)):
            runs[run] = k.add_up(runs.load_wide(run, _RUN))
        k.barrier()
        return [runs[row * (_RUN + 1)] for row in range(len(values))]
