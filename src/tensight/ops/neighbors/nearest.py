"""`nearest`: each descriptor's k nearest neighbours in another set."""

import math
from typing import Generic, NamedTuple, get_args

import numpy as np

from tensight import kernel as k
from tensight import symbolic
from tensight.array import Array, empty, launch, operands
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.graph import operation, primitive
from tensight.ops.neighbors.lower import NeighbourSearch
from tensight.ops.neighbors.problem import Metric

MAX_WIDTH = 1 << 17
_METRICS = get_args(Metric)
_DTYPES = frozenset(map(np.dtype, ["float32", "float16", "uint8", "int8"]))


class Nearest(NamedTuple, Generic[ArrayT]):
    """The result of `nearest`."""

    distances: ArrayT
    """float32, (len(a), k), ascending and not squared. Infinity where there is no neighbour."""
    indices: ArrayT
    """int32 rows of `b`, (len(a), k). -1 where there is no neighbour."""


@operation
def nearest(a: ArrayT | HostData, b: ArrayLike, k: int = 1, *, metric: Metric = "l2") -> Nearest[ArrayT]:
    """For each row of `a`, the `k` nearest rows of `b`.

    The answer is the exact one, ties going to the lowest index. No distance matrix is stored, and the call does not
    wait for the device. A row that holds NaN or infinity neither has a neighbour nor is one. The same holds for a row
    of zeros under "cosine".

    Args:
        a: Queries, (n, width), of float32, float16, uint8 or int8.
        b: Targets, (m, width).
        k: How many neighbours to find. 1 and 2 are the fastest.
        metric: "l2"; "cosine", for one minus the cosine; or "hamming", for bits packed in bytes.

    Returns:
        `Nearest`: float32 `distances`, ascending and not squared, and int32 `indices`, both (n, k). A missing neighbour
            has a distance of infinity and an index of -1.

    >>> distances, indices = ts.nearest(np.float32([[0, 0], [5, 5]]), np.float32([[3, 4], [5, 6]]))
    >>> distances.tolist(), indices.tolist()
    ([[5.0], [1.0]], [[0], [1]])
    """
    (queries, targets), restore = operands("nearest", a, b)
    check_descriptors("nearest", queries, targets, metric)
    if symbolic.index(k) < 1:
        raise ValueError(f"nearest: k must be at least 1, not {k}")
    return Nearest(*map(restore, _nearest(queries, targets, int(k), metric)))


def check_descriptors(operation: str, a: Array, b: Array, metric: str) -> None:
    if metric not in _METRICS:
        raise ValueError(
            f"{operation}: metric must be one of {', '.join(map(repr, _METRICS))}, not {metric!r}"
        )
    if len(a.shape) != 2 or len(b.shape) != 2 or a.shape[1] != b.shape[1]:
        raise ValueError(
            f"{operation}: a and b must be (count, width) with one width, not {a.shape} and {b.shape}"
        )
    if not 1 <= a.shape[1] <= MAX_WIDTH:
        raise ValueError(f"{operation}: the width must be from 1 to {MAX_WIDTH}, not {a.shape[1]}")
    if a.shape[0] >= 2**31 or b.shape[0] >= 2**31:
        raise ValueError(f"{operation}: indices are int32, so {a.shape} and {b.shape} have too many rows")
    for name, array in (("a", a), ("b", b)):
        if metric == "hamming" and (array.dtype.itemsize != 1 or array.dtype not in _DTYPES):
            raise TypeError(
                f'{operation}: metric "hamming" takes bits packed in uint8 or int8, as numpy.packbits gives, '
                f"but {name} is {array.dtype}"
            )
        if array.dtype not in _DTYPES:
            raise TypeError(
                f"{operation}: {name} is {array.dtype}, but descriptors must be float32, float16, uint8 or int8; "
                'convert with ts.asarray(x, dtype="float32")'
            )


@k.kernel()
def _mark_missing(distances: k.Ref, indices: k.Ref) -> None:
    slot, _ = k.position()
    distances[slot] = math.inf
    indices[slot] = -1


@primitive
def _nearest(a: Array, b: Array, wanted: int, metric: Metric) -> tuple[Array, Array]:
    if a.shape[0] and b.shape[0]:
        search = NeighbourSearch(a, b, metric)
        return search.run(search.a, search.b, wanted)
    distances, indices = (empty((a.shape[0], wanted), dtype, a.device) for dtype in (k.f32, k.i32))
    launch(_mark_missing, distances.size, distances, indices)
    return distances, indices
