"""Exact distances. A subgroup's lanes divide the descriptors' width among them, and take a group of rows at once."""

from collections.abc import Callable, Iterator, Sequence

from tensight import kernel as k
from tensight.ops.neighbors.problem import GROUP, DescriptorRows, SearchConfig

# The factor on a vector whose squares underflow, and the divisor of one whose squares overflow.
_RESCALE = 2.0**90
_SUM_BLOCK = 32  # the terms in a lane's partial sum; one long sum would be less accurate


def columns(
    width: int, start: k.Operand = 0, stop: k.Operand = 2**30
) -> Iterator[tuple[k.Value, k.Value | None]]:
    """Loop a subgroup across `width` columns, or part of them, giving each lane's column and whether it exists."""
    lanes, (lane, _) = k.target().lanes, k.position()
    for first in k.loop(start, k.minimum(stop, width), lanes):
        yield first + lane, first + lane < width if width % lanes else None


def batch_size() -> int:
    """How many rows a subgroup measures at once. Lane n gets the result for row n modulo this."""
    return min(GROUP, k.target().lanes)


def lengths(
    vectors: Callable[[k.Value, k.Value | None], list[k.Value]], width: int, *, any_scale: bool
) -> k.Value:
    """The Euclidean lengths of a batch of vectors, whose elements at a column `vectors` gives.

    With `any_scale`, those whose squares overflow or vanish are summed again, scaled by a power of two.
    """

    def sum_of_squares(scale: k.Operand) -> k.Value:
        sums = [k.var(0.0) for _ in range(batch_size())]
        block = _SUM_BLOCK * k.target().lanes
        for start in k.loop(0, width, block) if width > block else [0]:
            parts = [k.var(0.0) for _ in sums]
            for column, exists in columns(width, start, start + block):
                for part, element in zip(parts, vectors(column, exists), strict=True):
                    scaled = element * scale
                    part.set(part + scaled * scaled)
            for total, part in zip(sums, parts, strict=True):
                total.set(total + part)
        return k.subgroup.sums([total.get() for total in sums])

    if not any_scale:
        return k.sqrt(sum_of_squares(1))
    # `wanted` is the scale that this lane's vector needs, or 0 once it is done. Each iteration serves the greatest.
    length, scale, wanted = k.var(0.0), k.var(1.0), k.var(1.0)
    with k.while_(lambda: scale > 0.0):
        square, is_served = sum_of_squares(scale.get()), wanted == scale
        undo = k.where(scale > 1.0, 1 / _RESCALE, k.where(scale < 1.0, _RESCALE, 1.0))
        length.set(k.where(is_served, k.sqrt(square) * undo, length))
        rescale = k.where(k.is_finite(square), k.where(square < 1e-30, _RESCALE, 0.0), 1 / _RESCALE)
        wanted.set(k.where(is_served, k.where(scale == 1.0, rescale, 0.0), wanted))
        scale.set(k.subgroup.max(wanted.get()))
    return length.get()


def distances(
    queries: DescriptorRows,
    query: k.Value,
    targets: DescriptorRows,
    rows: Sequence[k.Value],
    config: SearchConfig,
) -> k.Value:
    """The float32 distances from one query to `batch_size()` targets. Lane n gets that of `rows[n % len(rows)]`."""

    def elements(side: DescriptorRows, row: k.Value, column: k.Value, exists: k.Value | None) -> k.Value:
        element: k.Value = side.data.load(row * side.stride + column, exists)
        return element

    if config.metric == "hamming":
        counts = [k.var(0, k.i32) for _ in rows]
        for column, exists in columns(config.width):
            query_element = elements(queries, query, column, exists)
            for count, row in zip(counts, rows, strict=True):
                count.set(count + k.popcount((query_element ^ elements(targets, row, column, exists)) & 255))
        return k.subgroup.sums([count.get() for count in counts]).to(k.f32)

    def differences(column: k.Value, exists: k.Value | None) -> list[k.Value]:
        query_element = elements(queries, query, column, exists)
        return [(query_element - elements(targets, row, column, exists)).to(k.f32) for row in rows]

    if config.metric == "cosine":
        # The rows are unit vectors, so 1 - a.b = |a - b|^2 / 2, and this form keeps its accuracy at small angles.
        chord = lengths(differences, config.width, any_scale=False)
        return chord * chord * 0.5
    return lengths(differences, config.width, any_scale=targets.data.dtype == k.f32)
