"""The general product kernel for any GPU and dtype, built on `algorithms.tiles`."""

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.epilogue import Epilogue, accumulator_type, store_with_epilogue
from tensight.algorithms.rounding import ceil_div, round_up
from tensight.algorithms.tiles import VECTOR, MatrixLoader, ThreadTile, WorkgroupTiling, launch_tiles
from tensight.array import Array, empty, limits
from tensight.ops.matmul.kernels.gpu_padding import padded
from tensight.ops.matmul.problem import SUM_BLOCK, MatmulProblem


def _matmul_tiled(
    out: k.Ref,
    a: k.Ref,
    b: k.Ref,
    sizes: tuple[k.Value, ...],
    strides: tuple[tuple[k.Value, ...], ...],
    epilogue: Epilogue,
    *,
    tiling: WorkgroupTiling,
    activation: str | None,
) -> None:
    """A workgroup computes one tile.

    `a` is (count, depth, m) and `b` is (count, depth, n). `strides` has those of the first two axes of `out`, `a` and
    `b`.
    """
    (_, tile), (m, n, depth), thread = k.position(), sizes, ThreadTile(tiling, accumulator_type(a.dtype))
    down, across = ceil_div(m, tiling.height), ceil_div(n, tiling.width)
    matrix = tile // (down * across)
    top, left = tile % down * tiling.height, tile // down % across * tiling.width
    (out_step, out_pitch), (a_step, a_pitch), (b_step, b_pitch) = strides
    loaders = (
        MatrixLoader(tiling, tiling.height, a.shifted(matrix * a_step + top), a_pitch, depth, m - top),
        MatrixLoader(tiling, tiling.width, b.shifted(matrix * b_step + left), b_pitch, depth, n - left),
    )
    # The totals are in local memory, not registers: they are touched once a block, and the epilogue can then be a loop.
    totals = k.local(size := tiling.rows * tiling.columns, thread.dtype)
    for slot in k.loop(0, size):
        totals[slot] = 0
    for block in k.loop(0, depth, SUM_BLOCK):
        sums = thread.zeros(tiling.columns)
        thread.multiply(sums, loaders, block, k.minimum(block + SUM_BLOCK, depth))
        for number, part in enumerate(part for row_sums in sums for part in row_sums):
            totals[number] = totals[number] + part
    for slot in k.loop(0, size):
        row, column = top + thread.row(slot // tiling.columns), left + thread.column(slot % tiling.columns)
        with k.if_((row < m) & (column < n)):
            offset = matrix * out_step + row * out_pitch + column
            store_with_epilogue(out, offset, column, totals[slot], epilogue._replace(activation=activation))


def choose_tiling(problem: MatmulProblem) -> WorkgroupTiling:
    """Larger tiles need fewer loads, but only pay while there are enough of them to fill the device."""
    (count, m, n, _), device = problem.sizes, problem.a.device
    chunk = 64 // accumulator_type(problem.a.dtype).itemsize
    if symbolic.min(m, n) <= 32:
        return WorkgroupTiling(8, 8, 4, 4, chunk)
    if symbolic.min(m, n) <= 64 or count * m * n < 512 * device.parallelism or chunk < 16:
        return WorkgroupTiling(16, 16, 4, 4, chunk)
    # CUDA gives a thread 255 registers, and some other cards half as many.
    return (
        WorkgroupTiling(16, 8, 8, 16, chunk, 8)
        if device.kind == "cuda"
        else WorkgroupTiling(16, 16, 8, 8, 8, 8)
    )


def _vector_aligned(array: Array) -> Array:
    """The array with its last axis in aligned vectors, copied if need be."""
    steps = [stride for size, stride in zip(array.shape[:2], array.strides, strict=False) if size > 1]
    if (
        array.strides[2] == 1
        and not any(number % VECTOR for number in (array.shape[2], array.offset, *steps))
        and limits.can_bind(array)
    ):
        return array
    return padded(array, VECTOR)


def _launch(out: Array, a: Array, b: Array, epilogue: Epilogue, tiling: WorkgroupTiling) -> None:
    """`a` is (count, m, depth) and `b` is (count, n, depth). A problem too large for one launch is halved."""
    (count, m, n), depth, device = out.shape, a.shape[2], out.device
    a_bytes, b_bytes = (count * round_up(size, VECTOR) * depth * a.dtype.itemsize for size in (m, n))
    work = out.size * depth if out.size > 1 else 0  # a single result cannot be halved
    if not limits.fits_launch(device, nbytes=symbolic.max(out.span_bytes, a_bytes, b_bytes), work=work):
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
    arrays = (out, _vector_aligned(a.mT), _vector_aligned(b.mT))
    launch_tiles(
        _matmul_tiled, count * ceil_div(m, tiling.height) * ceil_div(n, tiling.width), *arrays, (m, n, depth),
        tuple(x.strides[:2] for x in arrays), epilogue._replace(activation=None),
        tiling=tiling, activation=epilogue.activation, work=out.size * depth,
    )  # fmt: skip


def multiply(problem: MatmulProblem, epilogue: Epilogue, dtype: k.DType) -> Array:
    out = empty(problem.sizes[:3], dtype, problem.a.device)
    residual = None if epilogue.residual is None else epilogue.residual.restrided(out.shape)
    _launch(out, *problem.flat(), epilogue._replace(residual=residual), choose_tiling(problem))
    return out.restrided(problem.shape)
