"""The primitives behind quantiles: which ranks they lie between, and the values at those ranks."""

from typing import NamedTuple

from tensight import kernel as k
from tensight.algorithms import threshold_select
from tensight.algorithms.copy import contiguous, contiguous_as
from tensight.algorithms.map.schedule import map_into
from tensight.algorithms.views import broadcast, reshaped
from tensight.array import Array, call_library, empty
from tensight.array.dtypes import fitted
from tensight.array.scalars import integer_operand
from tensight.graph import primitive
from tensight.ops.elementwise.rules import RULES
from tensight.ops.indexing.reading import gathered_along
from tensight.ops.sorting.kernels import cpu_numpy
from tensight.ops.sorting.lower import numpy_copy, sort_along, suits_numpy

_MIN_THRESHOLD_LENGTH = 256  # on a GPU, from which counting finds a rank sooner than sorting
_MAX_THRESHOLD_RANKS = 4


class _RankOfQuantile(NamedTuple):
    dtype: k.DType
    greatest_q: int
    method: str

    def __call__(self, count: k.Value, q: k.Value) -> list[k.Value]:
        last, q = k.maximum(count - 1, 0), q.to(self.dtype)
        fraction = k.clamp(k.where(k.is_nan(q), 0.0, q), 0.0, self.greatest_q) / self.greatest_q
        # Rounded here as in NumPy, and not fused with the subtraction below.
        position = k.unfused("mul", fraction, last.to(self.dtype))
        below = k.floor(position)
        above = -k.floor(-position)
        rank = {"higher": above, "nearest": RULES["rint"](position)}.get(self.method, below)
        weight = (above - below) * 0.5 if self.method == "midpoint" else position - below
        return [k.minimum(rank.to(k.i32), last), weight]


@primitive
def quantile_ranks(
    rows: Array, counts: Array | None, q: Array | None, greatest_q: int, method: str
) -> tuple[Array, Array]:
    """For each row and each of `q`, or else for the median: a rank, and the weight of the value after that rank's.

    `counts` is a column of how many values of each row count. Without it all do, and one row of results serves all.
    """
    dtype, shape = fitted(k.f64, rows.device), (1, 1 if q is None else q.size)
    sources = (
        integer_operand(rows.shape[1], k.i32) if counts is None else counts,
        dtype.type(0.5) if q is None else reshaped(q, shape),
    )
    shape = shape if counts is None else (rows.shape[0], shape[1])
    ranks, weights = empty(shape, k.i32, rows.device), empty(shape, dtype, rows.device)
    map_into([ranks, weights], _RankOfQuantile(dtype, greatest_q, method), sources)
    return ranks, weights


@primitive
def order_statistics(rows: Array, ranks: Array) -> tuple[Array, Array]:
    """The values that each row would have, if it were sorted, at its int32 `ranks` and just after them.

    `ranks` broadcasts to one row for each of `rows`. After the last rank, the value is the last again.
    """
    (count, length), device = rows.shape, rows.device
    ranks = broadcast("quantile", ranks, (count, ranks.shape[1]))
    if not ranks.size:
        return empty(ranks.shape, rows.dtype, device), empty(ranks.shape, rows.dtype, device)
    is_mid_length = _MIN_THRESHOLD_LENGTH <= length <= threshold_select.max_segment_length(rows)
    if device.target.is_gpu and is_mid_length and ranks.shape[1] <= _MAX_THRESHOLD_RANKS:
        return threshold_select.select_ranks(contiguous(rows), ranks)
    if suits_numpy(rows, 1):
        call_library(cpu_numpy.partition_at_pairs, ordered := numpy_copy(rows), ranks)
    else:
        ordered = sort_along(rows, 1)
    next_ones = ordered[:, 1:] if length > 1 else ordered
    lower, upper = (
        contiguous_as(gathered_along(each, ranks, 1), rows.dtype) for each in (ordered, next_ones)
    )
    return lower, upper
