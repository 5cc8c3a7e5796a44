"""Decides how a function is mapped over arrays: which axes to merge, and what block an item takes."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tensight import kernel as k
from tensight.array import Array, launch
from tensight.backends import Device
from tensight.ops.elementwise import mapping
from tensight.ops.elementwise.mapping import Block, Form, Function, Operand

_FEWEST_FOR_BLOCKS = 2048  # below this many elements, a launch for the edges costs more than blocks save
_SHORT_AXIS = 4
TILES = {"cpu": (4, 16), "cuda": (8, 16), "webgpu": (8, 16)}
"""Blocks along x and v in a tile."""


class Ramp(NamedTuple):
    """A source whose element is its coordinates' dot product with these strides."""

    strides: tuple[int, ...]


class Table(NamedTuple):
    """A source that the function gets whole, to index for itself."""

    array: Array


Source: TypeAlias = Array | Ramp | Table | np.generic


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]
    """One for each operand."""


def merged(axes: Iterable[Axis]) -> list[Axis]:
    """Axes, outermost first, with those of size 1 dropped and neighbours joined where every operand allows."""
    kept: list[Axis] = []
    for axis in axes:
        if kept and kept[-1].strides == tuple(stride * axis.size for stride in axis.strides):
            kept[-1] = Axis(kept[-1].size * axis.size, axis.strides)
        elif axis.size != 1:
            kept.append(axis)
    return kept


def broadcast_strides(array: Array, ndim: int) -> tuple[int, ...]:
    own = (0 if size == 1 else stride for size, stride in zip(array.shape, array.strides, strict=True))
    return (*[0] * (ndim - array.ndim), *own)


def map_into(targets: Sequence[Array], function: Function, sources: Sequence[Source]) -> None:
    """Fill same-shaped targets with a function of sources that broadcast to them."""
    shape = targets[0].shape
    if 0 in shape:
        return
    every: list[Source] = [*targets, *sources]
    strides = [
        broadcast_strides(x, len(shape))
        if type(x) is Array
        else x.strides
        if type(x) is Ramp
        else [0] * len(shape)
        for x in every
    ]
    axes = [Axis(size, steps) for size, steps in zip(shape, zip(*strides, strict=True), strict=True)]
    axes = merged(sorted(axes, key=lambda axis: -abs(axis.strides[0])))
    _Job(function, every, len(targets), targets[0].device).run(axes, [0] * len(every))


class _Job(NamedTuple):
    function: Function
    operands: list[Source]
    targets: int
    device: Device

    @property
    def arrays(self) -> list[tuple[int, Array]]:
        return [(number, x) for number, x in enumerate(self.operands) if type(x) is Array]

    def split(self, axes: list[Axis], starts: list[int], axis: Axis, at: int, *, blocks_after: bool) -> None:
        for first, size, blocks in ((0, at, True), (at, axis.size - at, blocks_after)):
            part = [other._replace(size=size) if other is axis else other for other in axes]
            self.run(merged(part), [a + first * b for a, b in zip(starts, axis.strides, strict=True)], blocks)

    def run(self, axes: list[Axis], starts: list[int], blocks: bool = True) -> None:
        for number, array in self.arrays:
            reaches = [(axis.size - 1) * abs(axis.strides[number]) for axis in axes]
            if (sum(reaches) + 1) * array.dtype.itemsize > self.device.window_limit:
                axis = axes[reaches.index(max(reaches))]
                middle = axis.size // 2
                return self.split(axes, starts, axis, middle // 16 * 16 or middle, blocks_after=blocks)
        x, v, block = self.choose(
            axes, blocks and math.prod(axis.size for axis in axes) >= _FEWEST_FOR_BLOCKS
        )
        if self.device.target.is_gpu:
            for axis, step in ((x, block.across), (v, block.down)):
                if axis.size % step:
                    return self.split(axes, starts, axis, axis.size // step * step, blocks_after=False)
        rest = [axis for axis in reversed(axes) if axis is not x and axis is not v]
        return self.launch([x, v, *rest], starts, block)

    def choose(self, axes: list[Axis], blocks: bool) -> tuple[Axis, Axis, Block]:
        """The axes x and v, and the block."""
        target, none = self.device.target, Axis(1, (0,) * len(self.operands))
        x = axes[-1] if axes else Axis(1, (1,) * len(self.operands))
        if not blocks:
            return x, none, Block()
        wide = 16 // max(array.dtype.itemsize for _, array in self.arrays) if target.is_gpu else 1
        # An axis that some source runs along, while it strides through x.
        crossing = (
            axis
            for axis in axes[:-1]
            if any(axis.strides[n] == 1 and x.strides[n] not in (0, 1) for n, _ in self.arrays)
        )
        x, v = (axes[-2], x) if x.size <= _SHORT_AXIS else (x, next(crossing, none))
        side = min(wide, 8) if target.is_gpu else target.lanes
        if v.size > _SHORT_AXIS:
            if min(x.size, v.size) >= side:
                return x, v, Block(side, side, tiled=True)
            v = none
        return x, v, Block(wide if x.size >= wide else 1, v.size)

    def form(self, number: int, axes: list[Axis], start: int, block: Block) -> Form:
        operand, on_gpu = self.operands[number], self.device.target.is_gpu
        x_stride, v_stride, *rest = (axis.strides[number] for axis in axes)
        if not isinstance(operand, Array | Ramp):
            return (
                Form("number", operand.dtype, 0, 0, 1)
                if isinstance(operand, np.generic)
                else Form("table", None, 0, 0, 1)
            )
        fixed = (0, 1, block.down) if on_gpu else range(_SHORT_AXIS + 1)
        form = Form(
            "ramp", None, x_stride if x_stride in fixed else None, v_stride if v_stride in (0, 1) else None, 1
        )
        if isinstance(operand, Ramp):
            return form
        # A piece must divide its run, and be aligned wherever the other axes put it.
        limits = {
            "x": (block.across, v_stride),
            "v": (block.down, x_stride),
            "both": (block.across * block.down,),
            None: (1,),
        }[mapping.runs_along(form, block)]
        chunk = (
            math.gcd(16 // operand.dtype.itemsize, operand.offset + start, *limits, *rest) if on_gpu else 1
        )
        return form._replace(kind="array", chunk=chunk)

    def launch(self, axes: list[Axis], starts: list[int], block: Block) -> None:
        sizes, operands = tuple(axis.size for axis in axes), []
        for number, (operand, start) in enumerate(zip(self.operands, starts, strict=True)):
            strides = tuple(axis.strides[number] for axis in axes)
            if isinstance(operand, Array):
                operands.append(Operand(operand.restrided(sizes, strides, start), strides))
            elif isinstance(operand, Ramp):
                operands.append(Operand(start, strides))
            else:
                operands.append(Operand(operand.array if isinstance(operand, Table) else _words(operand), ()))
        counts = [-(-sizes[0] // block.across), -(-sizes[1] // block.down)]
        tile: tuple[int, ...] = ()
        if block.tiled:
            tiles = [-(-count // most) for count, most in zip(counts, TILES[self.device.kind], strict=True)]
            tile = (*(-(-count // number) for count, number in zip(counts, tiles, strict=True)), *tiles)
        items = math.prod(tile or counts) * math.prod(sizes[2:])
        on_gpu = self.device.target.is_gpu
        launch(
            mapping.apply_by_teams if block.tiled and not on_gpu else mapping.apply_by_items,
            items if on_gpu or block.tiled else (sizes[0], items // sizes[0]),
            tuple(operands[: self.targets]), tuple(operands[self.targets :]), sizes, tile,
            function=self.function, block=block,
            forms=tuple(self.form(number, axes, start, block) for number, start in enumerate(starts)),
        )  # fmt: skip


def _words(number: np.generic) -> tuple[k.Word, ...]:
    """Its bits as the kernel would hold it."""
    held = np.array([number], k.i32 if number.dtype == k.bool_ else k.register_type(number.dtype))
    return tuple(map(k.Word, held.view(np.int32).tolist()))
