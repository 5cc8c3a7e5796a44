"""Launching and looping in kernels where a workgroup, which on the CPU is a vector, handles one pair's matches."""

from collections.abc import Iterator
from typing import Any

from tensight import kernel as k
from tensight.array import launch
from tensight.backends import Device

GPU_WORKGROUP_SIZE = 256
"""No CPU's vector has more lanes, so memory that is padded to a multiple of this suits every device."""


def launch_workgroups(kernel: k.Kernel, device: Device, count: int, *args: Any, **constants: Any) -> None:
    """Launch a subgroup kernel as `count` workgroups: x is the thread and y the workgroup."""
    if device.target.is_gpu:
        launch(kernel.with_workgroup(GPU_WORKGROUP_SIZE), (GPU_WORKGROUP_SIZE, count), *args, **constants)
    else:
        launch(kernel, count, *args, **constants)


def workgroup_loop(count: k.Operand) -> Iterator[k.Value]:
    """Loop over the numbers below `count`, a thread each. The last iteration runs past it, to a whole workgroup."""
    for first in k.loop(0, count, k.workgroup.size()):
        yield first + k.position()[0]
