"""A list of steps in the form that the driver takes."""

import ctypes
import functools
import struct
from array import array
from collections.abc import Sequence
from ctypes import c_void_p
from itertools import compress
from typing import Any, NamedTuple

from tensight.backends.cuda.compiler import Cubin
from tensight.backends.cuda.driver import KernelNode, LaunchConfig
from tensight.backends.device import Step
from tensight.backends.slots import Address, append_slots

_MOST_BLOCKS_X, _MOST_BLOCKS_Y = 2**31 - 1, 65535  # CUDA's limits on a grid
_pack_grid = struct.Struct("II").pack_into  # a tenth of the time that ctypes takes to set the field


class CompiledKernel(NamedTuple):
    function: c_void_p
    cubin: Cubin


def grid_and_arguments(step: Step) -> tuple[tuple[int, int], list[Any]]:
    """As the driver takes them: the grid in blocks, and the arguments that are not compiled in."""
    (_, cubin), (width, height), args, _ = step
    if block := cubin.block:
        grid, args = (-(-width // block[0]) * -(-height // block[1]), 1), [width, height, *args]
    else:  # a Triton kernel
        *own, scratch = args
        grid, args = (width, height), [*compress(own, cubin.is_passed), scratch, 0]  # 0 for Triton's profiler
    if grid[0] > _MOST_BLOCKS_X or grid[1] > _MOST_BLOCKS_Y:  # ctypes would wrap it
        raise ValueError(f"a launch of {grid} blocks is past CUDA's grid of {_MOST_BLOCKS_X, _MOST_BLOCKS_Y}")
    return grid, args


class KernelSequence:
    """The launches of a program, packed once for the driver. They share one argument table, which each run fills in."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._slots = array("q")
        self._addresses: list[Address] = []
        self.users: dict[int, set[int]] = {}
        """The steps that take each handle."""
        self.configs, starts = [], []
        for number, step in enumerate(steps):
            (grid, args), cubin = grid_and_arguments(step), step.code.cubin
            self.configs.append(LaunchConfig((*grid, 1), (cubin.threads, 1, 1), cubin.shared_bytes))
            starts.append(len(self._slots))
            self._addresses += (own := append_slots(self._slots, args))
            for _, handle, _ in own:
                self.users.setdefault(handle, set()).add(number)
        first, self._slot_bytes = self._slots.buffer_info()[0], memoryview(self._slots).cast("B")
        # The driver takes a pointer to each argument. `calls` holds the arguments of each `cuLaunchKernelEx`.
        self._pointers = array("q", range(first, first + 8 * len(self._slots), 8))
        self.calls = [
            (
                ctypes.byref(config),
                step.code.function,
                c_void_p(self._pointers.buffer_info()[0] + 8 * start),
                None,
            )
            for step, config, start in zip(steps, self.configs, starts, strict=True)
        ]

    def fill(self, handles: Sequence[int]) -> None:
        slots = self._slots
        for slot, handle, offset in self._addresses:
            slots[slot] = handles[handle] + offset

    def replace(self, slots: bytes, grids: Sequence[tuple[int, int, int]]) -> None:
        """Set every argument, and some grids, each given as the step's number, a width and a height."""
        self._slot_bytes[:] = slots
        for number, width, height in grids:
            _pack_grid(self.configs[number], 0, width, height)

    @functools.cached_property
    def nodes(self) -> list[KernelNode]:
        return [
            KernelNode(function, config.grid, config.block, config.shared_bytes, arguments)
            for config, (_, function, arguments, _) in zip(self.configs, self.calls, strict=True)
        ]
