"""Maxima and minima by integer atomics, on keys that order as the values do."""

from tensight import kernel as k
from tensight.algorithms.epilogue import accumulator_type
from tensight.algorithms.ordering import from_key, to_key
from tensight.array import Array, launch
from tensight.ops.indexing.kernels.problem import Matrix, Rows, as_matrix, combine, filled, raise_to, rows_of

_LEAST = -(2**31)


@k.kernel(block=(256, 1))
def _scatter_keys(
    peaks: tuple[k.Ref, ...], rows: Rows, values: Matrix, *, dtype: k.DType, reverse: bool
) -> None:
    """Raise the last of `peaks`, which hold a key's 32-bit words. The low word is for updates whose high word won."""
    update, column = rows.split(k.position()[0])
    with rows.named_by(update) as row:
        key, cell = to_key(values.read(update, column).to(dtype), reverse=reverse), rows.cell(row, column)
        high = (key >> 32).to(k.i32) if key.dtype == k.i64 else key
        if len(peaks) == 1:
            raise_to(peaks[0], cell, high)
        else:
            with k.if_(peaks[0][cell] == high):
                raise_to(peaks[1], cell, key.to(k.i32) ^ _LEAST)


@k.kernel(block=(256, 1))
def _scatter_extremes(
    target: Matrix, rows: Rows, peaks: tuple[k.Ref, ...], *, dtype: k.DType, rule: str
) -> None:
    cell = k.position()[0]
    key, is_raised = peaks[0][cell], peaks[0][cell] != _LEAST
    if len(peaks) == 2:
        key = key.to(k.i64) << 32 | (peaks[1][cell] ^ _LEAST).to(k.i64) & 0xFFFFFFFF
        is_raised = is_raised | (peaks[1][cell] != _LEAST)
    with k.if_(is_raised):
        combine(target, rows, cell, from_key(key, dtype, reverse=rule == "minimum").to(dtype), rule)


def keep_extreme(target: Array, indices: Array, values: Array, rule: str) -> None:
    """The maximum or the minimum. NaN wins either."""
    dtype = accumulator_type(target.dtype)
    rows, peaks = rows_of(target, indices), list[Array]()
    for _ in range(dtype.itemsize // 4):
        peaks.append(filled((target.size,), _LEAST, target))
        launch(
            _scatter_keys,
            values.size,
            tuple(peaks),
            rows,
            as_matrix(values),
            dtype=dtype,
            reverse=rule == "minimum",
        )
    launch(_scatter_extremes, target.size, as_matrix(target), rows, tuple(peaks), dtype=dtype, rule=rule)
