"""A CPU's product of a block of pixels by a panel of weights, with its sums in registers."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product

from tensight import kernel as k
from tensight.algorithms.rounding import ceil_div
from tensight.backends import Device

Uses = Sequence[tuple[int, int]]
"""The rows of a block that a pixel adds to, each with its step among those that are taken together."""
Totals = dict[tuple[int, int], k.Var]
"""A block's sums, by their row and their first output."""


def panel_width(outputs: int, dtype: k.DType, device: Device) -> int:
    """The output channels that are summed together: as many vectors as there are registers for."""
    lanes = device.target.lanes
    most, vectors = (5 if lanes == 16 else 2) * 4 // dtype.itemsize, ceil_div(outputs, lanes)
    # A panel costs a little beside its vectors, and one of five crowds the first-level cache.
    costs = {
        size: ceil_div(vectors, size) * (size + (0.4 if size < 5 else 0.6)) for size in range(1, most + 1)
    }
    return lanes * min(costs, key=costs.__getitem__)


def block_height(width: int, dtype: k.DType, lanes: int) -> int:
    """The pixels that are summed together."""
    size = width * dtype.itemsize
    return 6 if lanes < 16 else 12 if size <= 128 else 6 if size <= 256 else 4


def run_length(height: int) -> int:
    """A block's pixels come in runs along a row, since there are registers for only a few addresses."""
    return 4 if height % 4 == 0 else 3


def factor_type(dtype: k.DType, device: Device) -> k.DType:
    """What is multiplied: floats; or where the processor multiplies pairs of bfloat16, those as int32."""
    return k.i32 if k.is_bfloat16(dtype) and device.target.bfloat_dot else k.register_type(dtype)


def block_sums(height: int, width: int, dtype: k.DType) -> Totals:
    return {place: k.var(0.0, dtype) for place in product(range(height), range(0, width, k.target().lanes))}


def add_products(
    totals: Totals, pixels: Iterator[tuple[k.Value, Uses]], weights: k.Ref, at: k.Value, width: int,
    together: int = 1,
) -> None:  # fmt: skip
    """Multiply a block's pixels by `together` rows of a panel.

    It is fast because the sums fill the registers, so that a load feeds four to twelve multiply-adds. No register
    is spare, so `pixels` must load each one only when it is asked for.
    """
    at, parts = at + k.position()[0], sorted({part for _, part in totals})
    factors = [{part: weights[at + (n * width + part)] for part in parts} for n in range(together)]
    for pixel, uses in pixels:
        for (row, n), part in product(uses, parts):
            factor, total = factors[n][part], totals[row, part]
            total.set(
                k.bfloat_dot(total, factor, pixel) if weights.dtype == k.i32 else pixel * factor + total
            )


def multiply_block(
    sums: k.Ref,
    target: k.Value,
    pixels: Callable[[k.Value], Iterator[tuple[k.Value, Uses]]],
    height: int,
    weights: k.Ref,
    first: k.Value,
    width: int,
    steps: tuple[k.Value, k.Value],
    together: int = 1,
    used: int | None = None,
) -> None:
    """Multiply `height` pixels by some rows of a panel, into `sums` at `target`; or after row 0, add to them.

    Only the first `used` outputs are computed.
    """
    lane, totals = k.position()[0], block_sums(height, used or width, sums.dtype)
    for step in k.loop(*steps, together):
        add_products(totals, pixels(step), weights, first + step * width, width, together)
    with k.if_(steps[0] == 0):
        for (row, part), total in totals.items():
            sums[target + (row * width + part) + lane] = total
    with k.else_():
        for (row, part), total in totals.items():
            at = target + (row * width + part) + lane
            sums[at] = sums[at] + total
