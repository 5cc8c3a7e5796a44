"""Kernels in which a workgroup, which on the CPU is a vector, goes through one pair's matches."""

from collections.abc import Iterator
from typing import Any

from tensight import kernel as k
from tensight.array import launch
from tensight.backends import Device

WIDEST = 256
"""The threads of a workgroup on a GPU. No CPU's vector has more lanes."""


def launch_workgroups(kernel: k.Kernel, device: Device, count: int, *args: Any, **constants: Any) -> None:
    """Launch a subgroup kernel as `count` workgroups: x is the thread and y the workgroup."""
    if device.target.is_gpu:
        launch(kernel.with_workgroup(WIDEST), (WIDEST, count), *args, **constants)
    else:
        launch(kernel, count, *args, **constants)


def sweep(count: k.Operand) -> Iterator[k.Value]:
    """Loop over the numbers below `count`, rounded up to whole workgroups, a thread each."""
    for first in k.loop(0, count, k.workgroup.size()):
        yield first + k.position()[0]
