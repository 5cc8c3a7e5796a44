"""Decides how a function is mapped over arrays: which axes to merge, and what block an item takes."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensight import kernel as k
from tensight.algorithms.axes import Axis, broadcast_strides, merged
from tensight.algorithms.map import mapping, walks
from tensight.algorithms.map.mapping import Form, Function, Operand, runs_along
from tensight.algorithms.map.walks import Block
from tensight.array import Array, launch, limits
from tensight.array.scalars import LateNumber
from tensight.backends import Device

_FEWEST_FOR_BLOCKS = 2048  # elements; fewer take no time, so all layouts share a few kernels
# Elements for which wider blocks repay a launch for the last columns. WebGPU stores parts of a word by atomics.
_FEWEST_FOR_EDGES = {"cuda": 1 << 22, "webgpu": 1 << 16}
_MOST_CACHED = 64 << 20  # bytes; after a map of more, its result has mostly left the CPU's caches anyway
_SHORT_AXIS = 4
_MOST_TURNED_LAYERS = 4  # on the CPU; a kernel for more would take seconds to compile
_MOST_REPEATS = 8


class Ramp(NamedTuple):
    """A source whose element is its coordinates' dot product with these strides."""

    strides: tuple[int, ...]


class Table(NamedTuple):
    """A source that the function gets whole, to index for itself."""

    array: Array


Source: TypeAlias = Array | Ramp | Table | np.generic | LateNumber


def _elements(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def map_into(
    targets: Sequence[Array], function: Function, sources: Sequence[Source], *, layered: bool = False
) -> None:
    """Fill same-shaped targets with a function of sources that broadcast to them and do not overlap them.

    A `layered` target, which is the only one, has an extra first axis, and takes a result for each entry of it.
    """
    if not targets[0].size:
        return
    layers = Axis(len(targets[0]), targets[0].strides[:1]) if layered else Axis(1, (0,))
    every: list[Source] = [*([targets[0][0]] if layered else targets), *sources]
    shape = targets[0].shape[layered:]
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
    _Job(function, every, len(targets), layers, targets[0].device).run(axes, [0] * len(every))


class _Job(NamedTuple):
    function: Function
    operands: list[Source]
    targets: int
    layers: Axis
    device: Device

    @property
    def arrays(self) -> list[tuple[int, Array]]:
        return [(number, x) for number, x in enumerate(self.operands) if type(x) is Array]

    @property
    def has_table(self) -> bool:
        return any(type(operand) is Table for operand in self.operands)

    @property
    def wide(self) -> int:
        """Elements that fit 16 bytes, in the widest array that is not broadcast."""
        size = self.arrays[0][1].size
        return 16 // max(array.dtype.itemsize for _, array in self.arrays if array.size == size)

    def split(self, axes: list[Axis], starts: list[int], axis: Axis, at: int) -> None:
        for first, size in ((0, at), (at, axis.size - at)):
            part = [other._replace(size=size) if other is axis else other for other in axes]
            self.run(merged(part), [a + first * b for a, b in zip(starts, axis.strides, strict=True)])

    def run(self, axes: list[Axis], starts: list[int]) -> None:
        for number, array in self.arrays:
            reaches = [(axis.size - 1) * abs(axis.strides[number]) for axis in axes]
            if not limits.fits_launch(self.device, nbytes=(sum(reaches) + 1) * array.dtype.itemsize):
                axis = axes[reaches.index(max(reaches))]
                middle = axis.size // 2
                return self.split(axes, starts, axis, middle // 16 * 16 or middle)
        return (self.run_on_gpu if self.device.target.is_gpu else self.run_on_cpu)(axes, starts)

    def ordered(self, axes: list[Axis], short: int = _SHORT_AXIS, least_side: float = 0) -> list[Axis]:
        """x, v and the others from the inside out. v is short, or a side of tiles, or else of size 1."""
        none = Axis(1, (0,) * len(self.operands))
        x, v = axes[-1] if axes else Axis(1, (1,) * len(self.operands)), none
        if _elements(axes) >= _FEWEST_FOR_BLOCKS:
            # An axis that some source runs along, while it strides through x.
            crossing = (
                axis
                for axis in axes[:-1]
                if any(axis.strides[n] == 1 and x.strides[n] not in (0, 1) for n, _ in self.arrays)
            )
            x, v = (axes[-2], x) if x.size <= short else (x, next(crossing, none))
            v = none if v.size > short and min(x.size, v.size) < least_side else v
        rest = [axis for axis in reversed(axes) if axis is not x and axis is not v]
        return [x, v, *(rest if rest or self.device.target.is_gpu else [none])]  # the CPU's panels need rows

    def block(self, x: Axis, v: Axis, across: int, side: int, short: int = _SHORT_AXIS) -> Block:
        tiled = v.size > short
        woven = self.layers.strides == (1,) and x.strides[0] == self.layers.size
        return Block(
            *((side, side) if tiled else (across, v.size)), tiled, layers=self.layers.size, woven=woven
        )

    def run_on_gpu(self, given: list[Axis], starts: list[int]) -> None:
        x, v, *_ = axes = self.ordered(given)
        if _elements(axes) < _FEWEST_FOR_BLOCKS:
            return self.launch(mapping.apply_by_items, axes, starts, self.block(x, v, 1, 1))
        widest = self.wide if self.layers.size == 1 else min(self.wide, 4)  # layers need registers too
        block = self.block(x, v, widest, min(widest, 8))
        across = self.aligned(axes, starts, block)
        if x.size % across and x.size > across and _elements(axes) >= _FEWEST_FOR_EDGES[self.device.kind]:
            return self.split(given, starts, x, x.size // across * across)
        block = block._replace(across=math.gcd(across, x.size), down=math.gcd(block.down, v.size))
        wanted = self.wide // (len(block.cells) * block.layers)
        # Long arithmetic hides under the next block's loads.
        is_long = (
            getattr(self.function, "is_compute_bound", False) and _elements(axes) >= _FEWEST_FOR_EDGES["cuda"]
        )
        block = block._replace(repeats=min(max(wanted, 1 + (is_long and not block.tiled)), _MOST_REPEATS))
        return self.launch(mapping.apply_by_items, axes, starts, block)

    def run_on_cpu(self, given: list[Axis], starts: list[int]) -> None:
        target, kernel = self.device.target, mapping.apply_by_subgroups
        half, wide = mapping.apply_by_half_subgroups, mapping.apply_by_wide_subgroups
        # Lanes that gather anyway had better all be in use.
        short = _SHORT_AXIS * (2 if given and self.looks_up(given[-1]) else 1)
        least_side = half.lanes(target) if self.layers.size <= _MOST_TURNED_LAYERS else math.inf
        x, v, *_ = axes = self.ordered(given, short, least_side)
        if v.size > short and (self.wide == 2 or min(x.size, v.size) < target.lanes):
            kernel = half
        elif target.is_avx512 and self.widens(axes, wide.lanes(target)):
            kernel = wide
        lanes = kernel.lanes(target)
        block = self.block(x, v, 1, lanes, short)
        self.launch(
            kernel, axes, starts, block._replace(masked=x.size < lanes, streamed=self.streams(axes, block))
        )

    def aligned(self, axes: list[Axis], starts: list[int], block: Block) -> int:
        """The most of a GPU's block along x that targets can take in whole pieces. Stores of less waste bandwidth."""
        across = block.across
        for number, target in self.arrays[: self.targets]:
            x, v, *rest = (axis.strides[number] for axis in axes)
            others = [target.offset + starts[number], *rest, 0 if block.woven else self.layers.strides[0]]
            if x == 1 or block.woven:
                across = math.gcd(across, v, *others)
            else:
                across = math.gcd(across, *others) if (x, v, block.tiled) == (block.down, 1, False) else 1
        return across

    def looks_up(self, axis: Axis) -> bool:
        """Whether a table is read by indices that change along it."""
        return self.has_table and any(axis.strides[number] for number, _ in self.arrays[self.targets :])

    def widens(self, axes: list[Axis], lanes: int) -> bool:
        """Several vectors at once pay for small elements, where nothing is gathered and few lanes are wasted."""
        x, v, *_ = axes
        gathers = any(abs(stride) > 2 for stride in x.strides) or self.looks_up(x)
        is_plain = (
            v.size == 1
            and self.layers.strides != (1,)
            and self.wide >= (8 if self.has_table else 4)
            and not gathers
        )
        return is_plain and 4 * (-x.size % lanes) <= x.size and _elements(axes) >= _FEWEST_FOR_BLOCKS

    def streams(self, axes: list[Axis], block: Block) -> bool:
        """Whether the CPU's caches would be overrun, and its stores are whole lines."""
        if sum(array.nbytes for _, array in self.arrays) < _MOST_CACHED or block.woven:
            return False
        return all(
            axes[0].strides[number] == 1
            and all(axis.strides[number] * target.dtype.itemsize % 64 == 0 for axis in axes[1:])
            and (target.dtype.itemsize * block.across >= 64 if block.tiled else block.down == 1)
            for number, target in self.arrays[: self.targets]
        )

    def form(self, number: int, axes: list[Axis], start: int, block: Block) -> Form:
        operand, on_gpu = self.operands[number], self.device.target.is_gpu
        x_stride, v_stride, *rest = (axis.strides[number] for axis in axes)
        if not isinstance(operand, Array | Ramp):
            return (
                Form("number", operand.dtype, 0, 0, 1)
                if isinstance(operand, np.generic | LateNumber)
                else Form("table", None, 0, 0, 1)
            )
        is_woven = block.woven and number < self.targets
        is_fixed = is_woven or x_stride in (block.down, *((0, 1) if on_gpu else range(-2, _SHORT_AXIS + 1)))
        form = Form("ramp", None, x_stride if is_fixed else None, v_stride if v_stride in (0, 1) else None, 1)
        if isinstance(operand, Ramp):
            return form
        # A piece must divide its run, and be aligned wherever the other axes put it.
        limits = {
            "x": (block.across, v_stride),
            "v": (block.down, x_stride),
            "both": (block.across * block.down,),
            None: (1,),
        }[runs_along(form, block)]
        if number < self.targets:
            limits = (block.across * block.layers, v_stride) if is_woven else (*limits, *self.layers.strides)
        chunk = (
            math.gcd(16 // operand.dtype.itemsize, operand.offset + start, *limits, *rest) if on_gpu else 1
        )
        return form._replace(kind="array", chunk=chunk)

    def operand(self, number: int, axes: list[Axis], start: int) -> Operand:
        given, strides = self.operands[number], tuple(axis.strides[number] for axis in axes)
        if isinstance(given, Array):
            layers = self.layers.size if number < self.targets else 1
            sizes = [layers, *(axis.size for axis in axes)]
            return Operand(given.restrided(sizes, (*self.layers.strides, *strides), start), strides)
        if isinstance(given, Ramp):
            return Operand(start, strides)
        return Operand(given.array if isinstance(given, Table) else _words(given), ())

    def launch(self, kernel: k.Kernel, axes: list[Axis], starts: list[int], block: Block) -> None:
        target = self.device.target
        walk, items = walks.plan([axis.size for axis in axes], block, target, kernel.lanes(target))
        operands = [self.operand(number, axes, start) for number, start in enumerate(starts)]
        launch(
            kernel, items, tuple(operands[: self.targets]), tuple(operands[self.targets :]), walk,
            self.layers.strides[0], function=self.function, block=block,
            forms=tuple(self.form(number, axes, start, block) for number, start in enumerate(starts)),
        )  # fmt: skip


def _words(number: np.generic | LateNumber) -> tuple[Any, ...]:
    """Its bits as the kernel would hold it."""
    if isinstance(number, LateNumber):
        return number.words()
    held = np.array([number], k.i32 if number.dtype == k.bool_ else k.register_type(number.dtype))
    return tuple(map(k.Word, held.view(np.int32).tolist()))
