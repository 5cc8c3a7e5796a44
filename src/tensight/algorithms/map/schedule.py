"""Decides how a function is mapped over arrays: which axes to merge, and what block of elements a thread takes."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.axes import Axis, broadcast_strides, merged
from tensight.algorithms.dry_runs import wants_only_shapes
from tensight.algorithms.map.kernel import (
    ElementFunction,
    MapLayout,
    MapOperand,
    contiguous_along,
    cpu_map,
    cpu_map_half,
    cpu_map_wide,
    gpu_map,
)
from tensight.algorithms.map.traversal import Edge, ElementBlock, plan_traversal
from tensight.array import Array, launch, limits
from tensight.array.scalars import RuntimeNumber
from tensight.backends import Device

# A map of fewer elements takes no time, so it gets one element for each thread, and all layouts share a few kernels.
_MIN_FOR_BLOCKS = 2048
# From so many elements, wide blocks are worth a second launch for the columns that they leave over. WebGPU's limit is
# lower since it stores parts of a word by atomics.
_MIN_FOR_EDGE_LAUNCH = {"cuda": 1 << 22, "webgpu": 1 << 16}
# After a map of so many bytes, its result has mostly left the CPU's caches anyway, so its stores may bypass them.
_MIN_STREAMED_BYTES = 64 << 20
# Without AVX-512, a kernel of wide vectors takes ten times as long to compile, so a map needs this many elements.
_MIN_FOR_WIDE_AVX2 = 1 << 19
_SHORT_AXIS = 4  # one thread takes the whole of an innermost axis of up to this size
_MAX_TILED_LAYERS = 4  # on the CPU; a transposing kernel for more would take seconds to compile
_MAX_REPEATS = 8


class IndexRamp(NamedTuple):
    """A source without memory, whose element is the dot product of its coordinates with these strides."""

    strides: tuple[int, ...]


class LookupTable(NamedTuple):
    """A source that the function gets whole, as a `Ref`, to index for itself."""

    array: Array


class TargetElement:
    """A source that is the first target's own element, as it was before the map."""


MapSource: TypeAlias = Array | IndexRamp | LookupTable | TargetElement | np.generic | RuntimeNumber


def _elements(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def _strides(operand: MapSource, ndim: int) -> tuple[int, ...]:
    if type(operand) is Array:
        return broadcast_strides(operand, ndim)
    return operand.strides if type(operand) is IndexRamp else (0,) * ndim


def map_into(
    targets: Sequence[Array],
    function: ElementFunction,
    sources: Sequence[MapSource],
    *,
    layered: bool = False,
) -> None:
    """Fill same-shaped targets with a function of sources that broadcast to them and do not overlap them.

    With `layered` there is one target, which has an extra first axis, and `target[n]`, its layer n, gets the function's
    result n. That is how several arrays are stacked in one launch.
    """
    if wants_only_shapes() or not targets[0].size:
        return
    layers = Axis(targets[0].shape[0], targets[0].strides[:1]) if layered else Axis(1, (0,))
    operands: list[MapSource] = [*([targets[0][0, ...]] if layered else targets), *sources]
    shape = targets[0].shape[layered:]
    strides = [_strides(x, len(shape)) for x in operands]
    axes = [Axis(size, steps) for size, steps in zip(shape, zip(*strides, strict=True), strict=True)]
    axes = merged(sorted(axes, key=lambda axis: -abs(axis.strides[0])))
    _MapScheduler(function, operands, len(targets), layers, targets[0].device).run(axes, [0] * len(operands))


class _MapScheduler(NamedTuple):
    """Chooses and makes the launches of one map.

    Its methods work on a part of the map, given as `axes` and `starts`: each operand's offset, in elements, of that
    part. `run` takes the axes outermost first, and the methods that follow `kernel_order` take them in its order.
    """

    function: ElementFunction
    operands: list[MapSource]
    """The targets, and then the sources."""
    target_count: int
    layers: Axis
    device: Device

    @property
    def arrays(self) -> list[tuple[int, Array]]:
        """The operands that are arrays, with their numbers."""
        return [(number, x) for number, x in enumerate(self.operands) if type(x) is Array]

    @property
    def has_table(self) -> bool:
        return any(type(operand) is LookupTable for operand in self.operands)

    @property
    def is_in_place(self) -> bool:
        """Whether the target is read too. Then blocks must not overlap, as they do at the edges in `traversal`."""
        return any(type(operand) is TargetElement for operand in self.operands)

    @property
    def vector_width(self) -> int:
        """The elements that fit 16 bytes, in the widest dtype among the arrays that are not broadcast."""
        size = self.arrays[0][1].size
        return 16 // max(array.dtype.itemsize for _, array in self.arrays if array.size == size)

    def run(self, axes: list[Axis], starts: list[int]) -> None:
        """Launch a part of the map, in halves if an array of it is too large for a kernel to bind."""
        for number, array in self.arrays:
            extents = [(axis.size - 1) * abs(axis.strides[number]) for axis in axes]
            if not limits.fits_launch(self.device, nbytes=(sum(extents) + 1) * array.dtype.itemsize):
                axis = axes[extents.index(max(extents))]
                middle = axis.size // 2
                # A multiple of 16 keeps the second half aligned.
                return self.run_split(axes, starts, axis, middle // 16 * 16 or middle)
        return (self.run_on_gpu if self.device.target.is_gpu else self.run_on_cpu)(axes, starts)

    def run_split(self, axes: list[Axis], starts: list[int], axis: Axis, at: int) -> None:
        """Run the parts before and from index `at` of one axis separately."""
        for first, size in ((0, at), (at, axis.size - at)):
            part = [other._replace(size=size) if other is axis else other for other in axes]
            self.run(merged(part), [a + first * b for a, b in zip(starts, axis.strides, strict=True)])

    def run_on_gpu(self, given: list[Axis], starts: list[int]) -> None:
        x, v, *_ = axes = self.kernel_order(given)
        elements = _elements(axes)
        if elements < _MIN_FOR_BLOCKS:
            return self.launch(gpu_map, axes, starts, self.block(x, v, 1, 1))
        # Layers need registers too.
        widest = self.vector_width if self.layers.size == 1 else min(self.vector_width, 4)
        block = self.block(x, v, widest, min(widest, 8))
        x_size = self.aligned_x_size(axes, starts, block)
        if x.size % x_size and x.size > x_size and elements >= _MIN_FOR_EDGE_LAUNCH[self.device.kind]:
            return self.run_split(given, starts, x, x.size // x_size * x_size)
        block = block._replace(x_size=symbolic.gcd(x_size, x.size), v_size=symbolic.gcd(block.v_size, v.size))
        # A thread repeats small blocks until it moves 16 bytes. In a large, compute-bound map it takes at least two, so
        # that one block's arithmetic overlaps the other's loads.
        repeats = self.vector_width // (len(block.cells) * block.layers)
        is_compute_bound = getattr(self.function, "is_compute_bound", False)
        overlaps = is_compute_bound and elements >= _MIN_FOR_EDGE_LAUNCH["cuda"] and not block.tiled
        block = block._replace(
            repeats=1 if self.is_in_place else min(max(repeats, 1 + overlaps), _MAX_REPEATS)
        )
        return self.launch(gpu_map, axes, starts, block)

    def run_on_cpu(self, given: list[Axis], starts: list[int]) -> None:
        target, kernel = self.device.target, cpu_map
        # If the lanes must gather anyway, a longer innermost axis counts as short, so that all lanes are in use.
        short = _SHORT_AXIS * (2 if given and self.gathers_along(given[-1]) else 1)
        min_tile_side = cpu_map_half.lanes(target) if self.layers.size <= _MAX_TILED_LAYERS else math.inf
        x, v, *_ = axes = self.kernel_order(given, short, min_tile_side)
        if v.size > short and (self.vector_width == 2 or min(x.size, v.size) < target.lanes):
            kernel = cpu_map_half
        elif cpu_map_wide.lanes(target) > target.lanes and self.suits_wide_vectors(axes):
            kernel = cpu_map_wide
        lanes = kernel.lanes(target)
        block = self.block(x, v, 1, lanes, short)
        edge: Edge = "masked" if x.size < lanes else "tail" if self.is_in_place else "overlap"
        block = block._replace(edge=edge, streamed=self.suits_streaming(axes, block))
        return self.launch(kernel, axes, starts, block)

    def kernel_order(
        self, axes: list[Axis], short: int = _SHORT_AXIS, min_tile_side: float = 0
    ) -> list[Axis]:
        """The axes as the kernel takes them: x, v, and then the others from the innermost out.

        If the innermost axis is `short`, it is usually v and the next is x. Otherwise it is x, and v is an axis along
        which a transposed source is contiguous, or else has size 1.
        """
        unit = Axis(1, (0,) * len(self.operands))
        x, v = axes[-1] if axes else Axis(1, (1,) * len(self.operands)), unit
        if _elements(axes) >= _MIN_FOR_BLOCKS:
            transposed = (
                axis
                for axis in axes[:-1]
                if any(axis.strides[n] == 1 and x.strides[n] not in (0, 1) for n, _ in self.arrays)
            )
            if x.size > short:
                v = next(transposed, unit)
            elif not self.has_tiny_matrices(axes):
                x, v = axes[-2], x
            v = unit if v.size > short and (self.is_in_place or min(x.size, v.size) < min_tile_side) else v
        rest = [axis for axis in reversed(axes) if axis is not x and axis is not v]
        return [x, v, *(rest if rest or self.device.target.is_gpu else [unit])]  # the CPU's panels need rows

    def has_tiny_matrices(self, axes: list[Axis]) -> bool:
        """Whether the last two axes are both short, as in `poses[:, :3, :3]`.

        AVX-512's masked lanes then follow the innermost. Along the other they would be as few, and would also scatter.
        """
        is_plain = self.device.target.is_avx512 and not self.has_table and self.layers.size == 1
        if not (is_plain and self.vector_width <= 4 and 2 < axes[-2].size <= 2 * _SHORT_AXIS):
            return False
        return all(axes[-1].strides[n] in (0, 1) for n, _ in self.arrays)

    def block(self, x: Axis, v: Axis, x_size: int, tile_side: int, short: int = _SHORT_AXIS) -> ElementBlock:
        """A block of `x_size` by the whole of v if that is short, and otherwise a square of `tile_side`."""
        tiled = v.size > short
        interleaved = self.layers.strides == (1,) and x.strides[0] == self.layers.size
        sizes = (tile_side, tile_side) if tiled else (x_size, v.size)
        return ElementBlock(*sizes, tiled, layers=self.layers.size, interleaved=interleaved)

    def aligned_x_size(self, axes: list[Axis], starts: list[int], block: ElementBlock) -> int:
        """The most of a GPU's block along x that every target can store aligned. Narrower stores waste bandwidth."""
        x_size = block.x_size
        for number, target in self.arrays[: self.target_count]:
            x, v, *rest = (axis.strides[number] for axis in axes)
            others = [
                target.offset + starts[number],
                *rest,
                0 if block.interleaved else self.layers.strides[0],
            ]
            if x == 1 or block.interleaved:
                x_size = symbolic.gcd(x_size, v, *others)
            else:
                x_size = (
                    symbolic.gcd(x_size, *others) if (x, v, block.tiled) == (block.v_size, 1, False) else 1
                )
        return x_size

    def gathers_along(self, axis: Axis) -> bool:
        """Whether a lookup table is read by an array of indices that changes along this axis."""
        return self.has_table and any(axis.strides[number] for number, _ in self.arrays[self.target_count :])

    def suits_wide_vectors(self, axes: list[Axis]) -> bool:
        """Several CPU vectors at once pay for small elements, where nothing is gathered and few lanes are wasted."""
        x, v, *_ = axes
        gathers = any(abs(stride) > 2 for stride in x.strides) or self.gathers_along(x)
        is_plain = (
            v.size == 1
            and self.layers.strides != (1,)
            and self.vector_width >= (8 if self.has_table else 4)
            and not gathers
        )
        target = self.device.target
        least = _MIN_FOR_BLOCKS if target.is_avx512 else _MIN_FOR_WIDE_AVX2
        lanes = cpu_map_wide.lanes(target)
        fits = target.is_avx512 or x.size >= lanes  # AVX2 masks small elements one at a time
        return is_plain and fits and _elements(axes) >= least and 4 * (-x.size % lanes) <= x.size

    def suits_streaming(self, axes: list[Axis], block: ElementBlock) -> bool:
        """Whether the map would overrun the CPU's caches, and its stores cover whole 64-byte cache lines."""
        if (
            sum(array.nbytes for _, array in self.arrays) < _MIN_STREAMED_BYTES
            or block.interleaved
            or self.is_in_place
        ):
            return False
        return all(
            axes[0].strides[number] == 1
            and all(axis.strides[number] * target.dtype.itemsize % 64 == 0 for axis in axes[1:])
            and (target.dtype.itemsize * block.x_size >= 64 if block.tiled else block.v_size == 1)
            for number, target in self.arrays[: self.target_count]
        )

    def layout(self, number: int, axes: list[Axis], start: int, block: ElementBlock) -> MapLayout:
        """What to compile in about an operand. Only a few small strides are, so that layouts share kernels."""
        operand, on_gpu = self.operands[number], self.device.target.is_gpu
        x_stride, v_stride, *rest = (axis.strides[number] for axis in axes)
        if isinstance(operand, np.generic | RuntimeNumber):
            return MapLayout("number", operand.dtype, 0, 0, 1)
        if not isinstance(operand, Array | IndexRamp):
            return MapLayout("table" if isinstance(operand, LookupTable) else "target", None, 0, 0, 1)
        is_target = number < self.target_count
        is_interleaved = block.interleaved and is_target
        static_strides = (block.v_size, *((0, 1) if on_gpu else range(-2, _SHORT_AXIS + 1)))
        static_x = x_stride if is_interleaved or x_stride in static_strides else None
        layout = MapLayout("ramp", None, static_x, v_stride if v_stride in (0, 1) else None, 1)
        if isinstance(operand, IndexRamp):
            return layout
        # An access's width must divide the contiguous run, and every stride that moves that run, to stay aligned.
        multiples = {
            "x": (block.x_size, v_stride),
            "v": (block.v_size, x_stride),
            "both": (block.x_size * block.v_size,),
            None: (1,),
        }[contiguous_along(layout, block)]
        if is_interleaved:
            multiples = (block.x_size * block.layers, v_stride)
        elif is_target:
            multiples = (*multiples, *self.layers.strides)
        width = (
            symbolic.gcd(16 // operand.dtype.itemsize, operand.offset + start, *multiples, *rest)
            if on_gpu
            else 1
        )
        return layout._replace(kind="array", access_width=width)

    def argument(self, number: int, axes: list[Axis], start: int) -> MapOperand:
        given, strides = self.operands[number], tuple(axis.strides[number] for axis in axes)
        if isinstance(given, Array):
            layers = self.layers.size if number < self.target_count else 1
            sizes = [layers, *(axis.size for axis in axes)]
            return MapOperand(given.restrided(sizes, (*self.layers.strides, *strides), start), strides)
        if isinstance(given, IndexRamp):
            return MapOperand(start, strides)
        if isinstance(given, TargetElement):
            return MapOperand((), ())
        return MapOperand(given.array if isinstance(given, LookupTable) else number_words(given), ())

    def launch(self, kernel: k.Kernel, axes: list[Axis], starts: list[int], block: ElementBlock) -> None:
        target = self.device.target
        traversal, grid = plan_traversal([axis.size for axis in axes], block, target, kernel.lanes(target))
        arguments = tuple(self.argument(number, axes, start) for number, start in enumerate(starts))
        layouts = tuple(self.layout(number, axes, start, block) for number, start in enumerate(starts))
        launch(
            kernel, grid, arguments[: self.target_count], arguments[self.target_count :], traversal,
            self.layers.strides[0], function=self.function, block=block, layouts=layouts,
        )  # fmt: skip


def number_words(number: np.generic | RuntimeNumber) -> tuple[Any, ...]:
    """A number's bits, in the type that the kernel holds it in, as 32-bit arguments."""
    if isinstance(number, RuntimeNumber):
        return number.words()
    held = np.array([number], k.i32 if number.dtype == k.bool_ else k.register_type(number.dtype))
    return tuple(map(k.Word, held.view(np.int32).tolist()))
