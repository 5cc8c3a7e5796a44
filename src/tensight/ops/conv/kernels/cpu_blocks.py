"""The CPU's microkernel: a block of pixels times a panel of weights, with the sums in registers.

As a matrix, a block has a row for each pixel and a column for each output. A panel has a row for each step of the sum.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import product

from tensight import kernel as k
from tensight.algorithms.rounding import ceil_div
from tensight.backends import Device

PixelUses = Sequence[tuple[int, int]]
"""Where one loaded pixel is used: pairs of a row of the block, and a step among those that are taken together."""
BlockSums = dict[tuple[int, int], k.Var]
"""A block's sums, a vector each, by their row and their first output."""


def panel_width(outputs: int, dtype: k.DType, device: Device) -> int:
    """The output channels that are summed together: as many vectors as there are registers for."""
    lanes = device.target.lanes
    most, vectors = (5 if lanes == 16 else 2) * 4 // dtype.itemsize, ceil_div(outputs, lanes)
    # Each panel has a small overhead beside its vectors, and a panel of five vectors crowds the first-level cache.
    costs = {
        size: ceil_div(vectors, size) * (size + (0.4 if size < 5 else 0.6)) for size in range(1, most + 1)
    }
    return lanes * min(costs, key=costs.__getitem__)


def block_height(width: int, dtype: k.DType, lanes: int) -> int:
    """The pixels that are summed together, for a panel of `width` outputs."""
    size = width * dtype.itemsize
    return 6 if lanes < 16 else 12 if size <= 128 else 6 if size <= 256 else 4


def run_length(height: int) -> int:
    """The pixels of a run: neighbours in a row, which share an address. Few registers are left for addresses."""
    return 4 if height % 4 == 0 else 3


def column_uses(pixels: int, stride: int, taps: Sequence[int]) -> dict[int, PixelUses]:
    """For each input column, the neighbouring pixels and the taps that read it. `taps` are those taps' columns."""
    uses: dict[int, PixelUses] = {}
    for pixel, (tap, offset) in product(range(pixels), enumerate(taps)):
        column = pixel * stride + offset
        uses[column] = [*uses.get(column, ()), (pixel, tap)]
    return uses


def operand_type(dtype: k.DType, device: Device) -> k.DType:
    """The dtype that is multiplied: a float, or int32 for pairs of bfloat16 where the processor multiplies those."""
    return k.i32 if k.is_bfloat16(dtype) and device.target.bfloat_dot else k.register_type(dtype)


def block_sums(height: int, width: int, dtype: k.DType) -> BlockSums:
    return {place: k.var(0.0, dtype) for place in product(range(height), range(0, width, k.target().lanes))}


def add_products(
    totals: BlockSums, pixels: Iterator[tuple[k.Value, PixelUses]], weights: k.Ref, at: k.Value, width: int,
    steps_at_once: int = 1,
) -> None:  # fmt: skip
    """Multiply a block's pixels by `steps_at_once` rows of a panel.

    It is fast because the sums fill the registers, so that a load feeds four to twelve multiply-adds. No register
    is spare, so `pixels` must load each one only when it is asked for.
    """
    at, parts = at + k.position()[0], sorted({part for _, part in totals})
    panel_rows = [{part: weights[at + (n * width + part)] for part in parts} for n in range(steps_at_once)]
    for pixel, uses in pixels:
        for (row, n), part in product(uses, parts):
            weight, total = panel_rows[n][part], totals[row, part]
            total.set(
                k.bfloat_dot(total, weight, pixel) if weights.dtype == k.i32 else pixel * weight + total
            )


def multiply_block(
    sums: k.Ref,
    target: k.Value,
    pixels: Callable[[k.Value], Iterator[tuple[k.Value, PixelUses]]],
    height: int,
    weights: k.Ref,
    first: k.Value,
    width: int,
    steps: tuple[k.Value, k.Value],
    steps_at_once: int = 1,
    used_width: int | None = None,
) -> None:
    """Multiply `height` pixels by the rows `steps` (start, stop) of the panel that begins at `weights[first]`.

    If `steps` starts at 0, the products are stored in `sums` at `target`; otherwise they are added there. Only the
    first `used_width` outputs are computed.
    """
    lane, totals = k.position()[0], block_sums(height, used_width or width, sums.dtype)
    for step in k.loop(*steps, steps_at_once):
        add_products(totals, pixels(step), weights, first + step * width, width, steps_at_once)
    with k.if_(steps[0] == 0):
        for (row, part), total in totals.items():
            sums[target + (row * width + part) + lane] = total
    with k.else_():
        for (row, part), total in totals.items():
            at = target + (row * width + part) + lane
            sums[at] = sums[at] + total
