"""Exact distances. A subgroup's lanes share the descriptors' width, and take a group of rows at once."""

from collections.abc import Callable, Iterator, Sequence

from tensight import kernel as k
from tensight.ops.neighbors.problem import GROUP, Rows, Scheme

_RESCUE = 2.0**90
_LONGEST_SUM = 32  # terms that a lane adds in a row; longer sums go in blocks, to keep their accuracy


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
        block = _LONGEST_SUM * k.target().lanes
        for start in k.loop(0, width, block) if width > block else [0]:
            parts = [k.var(0.0) for _ in sums]
            for column, exists in columns(width, start, start + block):
                for part, element in zip(parts, vectors(column, exists), strict=True):
                    scaled = element * scale
                    part.set(part + scaled * scaled)
            for total, part in zip(sums, parts, strict=True):
                total.set(total + part)
        return k.subgroup.totals([total.get() for total in sums])

    if not any_scale:
        return k.sqrt(sum_of_squares(1))
    length, scale, wanted = k.var(0.0), k.var(1.0), k.var(1.0)
    with k.while_(lambda: scale > 0.0):
        square, mine = sum_of_squares(scale.get()), wanted == scale
        undo = k.where(scale > 1.0, 1 / _RESCUE, k.where(scale < 1.0, _RESCUE, 1.0))
        length.set(k.where(mine, k.sqrt(square) * undo, length))
        rescue = k.where(k.is_finite(square), k.where(square < 1e-30, _RESCUE, 0.0), 1 / _RESCUE)
        wanted.set(k.where(mine, k.where(scale == 1.0, rescue, 0.0), wanted))
        scale.set(k.subgroup.greatest(wanted.get()))
    return length.get()


def distances(
    queries: Rows, query: k.Value, targets: Rows, rows: Sequence[k.Value], scheme: Scheme
) -> k.Value:
    """From one query to a batch of targets, in float32."""

    def elements(side: Rows, row: k.Value, column: k.Value, exists: k.Value | None) -> k.Value:
        element: k.Value = side.data.load(row * side.stride + column, exists)
        return element

    if scheme.metric == "hamming":
        counts = [k.var(0, k.i32) for _ in rows]
        for column, exists in columns(scheme.width):
            own = elements(queries, query, column, exists)
            for count, row in zip(counts, rows, strict=True):
                count.set(count + k.popcount((own ^ elements(targets, row, column, exists)) & 255))
        return k.subgroup.totals([count.get() for count in counts]).to(k.f32)

    def differences(column: k.Value, exists: k.Value | None) -> list[k.Value]:
        own = elements(queries, query, column, exists)
        return [(own - elements(targets, row, column, exists)).to(k.f32) for row in rows]

    if scheme.metric == "cosine":
        # The rows are unit vectors, so 1 - a.b = |a - b|^2 / 2, and this form keeps its accuracy at small angles.
        chord = lengths(differences, scheme.width, any_scale=False)
        return chord * chord * 0.5
    return lengths(differences, scheme.width, any_scale=targets.data.dtype == k.f32)
