"""The product kernel for any GPU and dtype."""

import math

from tensight import kernel as k
from tensight.algorithms.copy import copy_into
from tensight.algorithms.epilogue import Epilogue, accumulator_type, store_with_epilogue
from tensight.algorithms.rounding import ceil_div, round_up
from tensight.algorithms.tiles import RUN, Item, Panel, Tiling, launch_tiles
from tensight.array import Array, empty, limits
from tensight.ops.matmul.problem import ADDED_IN_A_ROW, Product


def _multiply(
    out: k.Ref,
    a: k.Ref,
    b: k.Ref,
    sizes: tuple[k.Value, ...],
    strides: tuple[tuple[k.Value, ...], ...],
    epilogue: Epilogue,
    *,
    tiling: Tiling,
    activation: str | None,
) -> None:
    """`a` is (count, depth, m) and `b` (count, depth, n). `strides` has those of each array's first two axes."""
    (_, tile), (m, n, depth), item = k.position(), sizes, Item(tiling, accumulator_type(a.dtype))
    down, across = ceil_div(m, tiling.height), ceil_div(n, tiling.width)
    matrix, top, left = (
        tile // (down * across),
        tile % down * tiling.height,
        tile // down % across * tiling.width,
    )
    (out_step, out_pitch), (a_step, a_pitch), (b_step, b_pitch) = strides
    panels = (
        Panel(tiling, tiling.height, a.shifted(matrix * a_step + top), a_pitch, depth, m - top),
        Panel(tiling, tiling.width, b.shifted(matrix * b_step + left), b_pitch, depth, n - left),
    )
    # In memory, not registers: they are touched once a block, and the epilogue can then be a loop.
    totals = k.local(size := tiling.rows * tiling.columns, item.dtype)
    for slot in k.loop(0, size):
        totals[slot] = 0
    for block in k.loop(0, depth, ADDED_IN_A_ROW):
        sums = item.zeros(tiling.columns)
        item.multiply(sums, panels, block, k.minimum(block + ADDED_IN_A_ROW, depth))
        for number, part in enumerate(part for row_sums in sums for part in row_sums):
            totals[number] = totals[number] + part
    for slot in k.loop(0, size):
        row, column = top + item.row(slot // tiling.columns), left + item.column(slot % tiling.columns)
        with k.if_((row < m) & (column < n)):
            place = matrix * out_step + row * out_pitch + column
            store_with_epilogue(out, place, column, totals[slot], epilogue._replace(activation=activation))


def choose_tiling(product: Product) -> Tiling:
    """Larger tiles need fewer loads, but only pay while there are enough of them to fill the device."""
    (count, m, n, _), device = product.sizes, product.a.device
    chunk = 64 // accumulator_type(product.a.dtype).itemsize
    if min(m, n) <= 32:
        return Tiling(8, 8, 4, 4, chunk)
    if min(m, n) <= 64 or count * m * n < 512 * device.parallelism or chunk < 16:
        return Tiling(16, 16, 4, 4, chunk)
    # NVIDIA's cards give an item 255 registers, and some others half as many.
    is_roomy = device.kind == "cuda" or "NVIDIA" in device.description
    return Tiling(16, 8, 8, 16, chunk, 8) if is_roomy else Tiling(16, 16, 8, 8, chunk, 8)


def _in_runs(array: Array) -> Array:
    """With its last axis in aligned runs, copied if need be. What fills the last run may be anything."""
    count, height, length = array.shape
    steps = [stride for size, stride in zip(array.shape[:2], array.strides, strict=False) if size > 1]
    if (
        array.strides[2] == 1
        and math.gcd(RUN, length, array.offset, *steps) == RUN
        and limits.can_bind(array)
    ):
        return array
    result = empty((count, height, round_up(length, RUN)), array.dtype, array.device)
    copy_into(result[..., :length], array)
    return result


def _launch(out: Array, a: Array, b: Array, epilogue: Epilogue, tiling: Tiling) -> None:
    """`a` is (count, m, depth) and `b` (count, n, depth). What is too much for one launch is halved."""
    (count, m, n), depth, device = out.shape, a.shape[2], out.device
    a_bytes, b_bytes = (count * round_up(size, RUN) * depth * a.dtype.itemsize for size in (m, n))
    work = out.size * depth if out.size > 1 else 0  # a single result cannot be halved
    if not limits.fits_launch(device, nbytes=max(out.span_bytes, a_bytes, b_bytes), work=work):
        axis = 0 if count > 1 else 1 if m > 1 and limits.fits_launch(device, nbytes=b_bytes) else 2
        middle = out.shape[axis] // 2 // 16 * 16 or out.shape[axis] // 2
        for half in (slice(middle), slice(middle, None)):
            cut = tuple(half if number == axis else slice(None) for number in range(3))
            bias, residual = (
                None if x is None else x[at] for x, at in zip(epilogue[:2], (cut[2], cut), strict=True)
            )
            _launch(
                out[cut], a[cut[:2]], b[cut[::2]], epilogue._replace(bias=bias, residual=residual), tiling
            )
        return
    arrays = (out, _in_runs(a.mT), _in_runs(b.mT))
    launch_tiles(
        _multiply, count * ceil_div(m, tiling.height) * ceil_div(n, tiling.width), *arrays, (m, n, depth),
        tuple(x.strides[:2] for x in arrays), epilogue._replace(activation=None),
        tiling=tiling, activation=epilogue.activation, work=out.size * depth,
    )  # fmt: skip


def multiply(product: Product, epilogue: Epilogue, dtype: k.DType) -> Array:
    out = empty(product.sizes[:3], dtype, product.a.device)
    residual = None if epilogue.residual is None else epilogue.residual.restrided(out.shape)
    _launch(out, *product.flat(), epilogue._replace(residual=residual), choose_tiling(product))
    return out.restrided(product.shape)
