"""Sums by integer atomics, whose results do not depend on the order of the threads.

A sum of floats is taken in fixed point. One launch finds the greatest exponent among each element's updates. The next
scales the updates by it, cuts them into digits that are short enough for their sum not to overflow, and adds each digit
to a word of its own. The last joins the words, and rounds.

CUDA has words of 64 bits. With float32, one of them holds exactly every update within some binades of a typical large
one. The first launch adds those at once, and leaves only the outliers for the second.
"""

from typing import Any, NamedTuple

import numpy as np

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.ordering import key_type
from tensight.algorithms.rounding import ceil_div
from tensight.array import Array, empty, launch
from tensight.ops.indexing.kernels import cuda_shared
from tensight.ops.indexing.kernels.problem import Matrix, Rows, as_matrix, combine, filled, raise_to, rows_of
from tensight.ops.reduction.api import reduced

_GUARD_BITS = 12  # that are kept below the last place of an element's greatest update
_INFINITY, _MINUS_INFINITY, _NAN = range(4096, 4099)  # in place of an exponent, and above any
# Atomics on one address run one at a time, so a small target gets several copies of its words.
_MOST_COPIES = 1024
_MOST_COPIED_WORDS = 1 << 18
_UPDATES_PER_COPY = 16  # for each row, at least
_FEW_UPDATES = 1 << 12  # elements; so few take less time than the launches that would speed them up
_SAMPLE = 256  # updates, from which the typical size is taken
_SIGNIFICAND_BITS = 24  # of a float32
_FLAG_WORDS = 16  # that one warp looks through


class _Digits(NamedTuple):
    words: Any
    """Of shape (copies, digits, cells), most significant first. The typical updates' words follow as one more digit."""
    copies: Any
    pitch: Any
    digits: Any
    cells: Any
    bits: Any
    """In a digit."""


def _fields(value: k.Value) -> tuple[k.Value, k.Value, k.Value]:
    """A float's sign, its biased exponent or the mark of what is not finite, and its significand as an integer."""
    bits, info = value.bits(key_type(value.dtype)), np.finfo(value.dtype)
    exponent = (bits >> info.nmant).to(k.i32) & (1 << info.nexp) - 1
    significand = bits & (1 << info.nmant) - 1 | (exponent > 0).to(bits.dtype) << info.nmant
    mark = k.where(k.is_nan(value), _NAN, k.where(bits < 0, _MINUS_INFINITY, _INFINITY)).to(k.i32)
    return bits < 0, k.where(k.is_finite(value), k.maximum(exponent, 1), mark), significand


def _power_of_two(biased: k.Value, dtype: k.DType) -> k.Value:
    return (biased.to(key_type(dtype)) << np.finfo(dtype).nmant).bits(dtype)


@k.kernel(block=(256, 1))
def _scatter_exponents(peaks: k.Ref, rows: Rows, values: Matrix, *, dtype: k.DType) -> None:
    update, column = rows.split(k.position()[0])
    with rows.named_by(update) as row:
        raise_to(peaks, rows.cell(row, column), _fields(values.read(update, column).to(dtype))[1])


@k.kernel(block=(_SAMPLE, 1))
def _sample_unit(unit: k.Ref, rows: Rows, values: Matrix, count: k.Value, bits: k.Value) -> None:
    """The biased exponent of the least typical updates, whose last place is then that of a word."""
    flat = k.minimum(k.position()[0] * (count // _SAMPLE | 1), count - 1)
    exponent = _fields(values.read(*rows.split(flat)).to(k.f32))[1]
    (greatest,) = k.workgroup.reduce(
        lambda a, b: [k.maximum(a[0], b[0])], [k.where(exponent < _INFINITY, exponent, 1)]
    )
    with k.if_(k.position()[0] == 0):
        unit[0] = greatest + 1 - (bits - _SIGNIFICAND_BITS)


@k.kernel(block=(256, 1), padded=True)
def _scatter_typical(
    outliers: k.Ref, sums: _Digits, unit: k.Ref, peaks: k.Ref, rows: Rows, values: Matrix, count: k.Value
) -> None:
    """Add the typical updates. Each of the others gets a bit in `outliers`, and raises its element's exponent."""
    flat, is_outlier = k.position()[0], k.var(False)
    with k.if_(flat < count):
        update, column = rows.split(flat)
        is_negative, exponent, significand = _fields(values.read(update, column).to(k.f32))
        shift = exponent - unit[0]
        with rows.named_by(update) as row:
            cell = rows.cell(row, column)
            is_outlier.set((shift < 0) & (significand != 0) | (shift > sums.bits - _SIGNIFICAND_BITS))
            with k.if_(is_outlier):
                raise_to(peaks, cell, exponent)
            with k.else_(), k.if_(significand != 0):
                word = k.where(is_negative, -significand, significand).to(k.i64) << shift
                sums.words.atomic(
                    "add", update % sums.copies * sums.pitch + sums.digits * sums.cells + cell, word
                )
    flags = k.subgroup.ballot(is_outlier.get())
    with k.if_((flat & k.WARP - 1 == 0) & (flat < count)):
        outliers[flat // k.WARP] = flags


@k.kernel(block=(256, 1))
def _scatter_outliers(
    outliers: k.Ref, count: k.Value, sums: _Digits, peaks: k.Ref, rows: Rows, values: Matrix
) -> None:
    """A warp takes several words of flags, since most are zero."""
    x = k.position()[0]
    first, lane = x // k.WARP * _FLAG_WORDS, x & k.WARP - 1
    own = outliers.load(first + lane, (lane < _FLAG_WORDS) & (first + lane < count))
    with k.if_(k.subgroup.ballot(own != 0) != 0):
        for number in k.loop(0, _FLAG_WORDS):
            with k.if_(k.subgroup.shuffle(own, number.to(k.i32)) >> lane.to(k.i32) & 1 != 0):
                _add_digits((first + number) * k.WARP + lane, sums, peaks, rows, values, k.f32)


@k.kernel(block=(256, 1))
def _scatter_digits(
    sums: _Digits, peaks: k.Ref | None, rows: Rows, values: Matrix, *, dtype: k.DType
) -> None:
    _add_digits(k.position()[0], sums, peaks, rows, values, dtype)


def _add_digits(
    flat: k.Value, sums: _Digits, peaks: k.Ref | None, rows: Rows, values: Matrix, dtype: k.DType
) -> None:
    update, column = rows.split(flat)
    word = key_type(sums.words.dtype)
    with rows.named_by(update) as row:
        value, cell = values.read(update, column).to(dtype), rows.cell(row, column)
        words = sums.words.shifted(update % sums.copies * sums.pitch + cell)

        def add_digits(integer: k.Value, top: k.Value, is_negative: k.Value) -> None:
            """Add the bits of an integer from below bit `top` downward, with zeros past its end."""
            integer = integer.to(k.i64) if word == k.i64 else integer
            mask = (k.constant(1, integer.dtype) << sums.bits) - 1
            for place in k.loop(0, sums.digits):
                low = top - (place + 1) * sums.bits
                down, up = k.clamp(low, 0, 8 * integer.dtype.itemsize - 1), k.clamp(-low, 0, sums.bits)
                digit = ((integer >> down & mask >> up) << up).to(word)
                with k.if_(digit != 0):
                    words.atomic("add", place * sums.cells, k.where(is_negative, -digit, digit))

        if peaks is not None:
            (is_negative, exponent, significand), peak = _fields(value), peaks[cell]
            with k.if_(peak < _INFINITY):
                add_digits(significand, peak - exponent + (np.finfo(dtype).nmant + 1), is_negative)
            with k.if_((exponent == _INFINITY) & (peak == _MINUS_INFINITY)):
                peaks.atomic("max", cell, _NAN)
        elif dtype.itemsize > word.itemsize:
            add_digits(value, sums.digits * sums.bits, k.constant(False, k.bool_))
        else:
            words.atomic("add", 0, value)


def _float_total(sums: _Digits, cell: k.Value, peak: k.Value, dtype: k.DType) -> k.Value:
    """Carries go up first, which leaves each digit within half a unit of the next. Then no rounded terms can cancel."""
    word, total = sums.words.dtype, k.var(0, dtype)
    carry, half = k.var(0, word), k.constant(1, word) << sums.bits - 1
    unit = _power_of_two(np.finfo(dtype).maxexp - 1 - sums.bits, dtype)
    for step in k.loop(0, sums.digits):
        place = sums.digits - 1 - step
        digit = sums.words[place * sums.cells + cell] + carry
        carry.set(k.where(place > 0, digit + half >> sums.bits, 0))
        total.set((total + (digit - carry * half * 2).to(dtype)) * unit)
    finite = k.optimization_barrier(total * 2.0) * _power_of_two(peak, dtype)
    infinite = k.where(peak == _INFINITY, k.constant(np.inf, dtype), k.constant(-np.inf, dtype))
    return k.where(peak < _INFINITY, finite, k.where(peak == _NAN, k.constant(np.nan, dtype), infinite))


@k.kernel(block=(256, 1))
def _scatter_totals(
    target: Matrix, rows: Rows, sums: _Digits, peaks: k.Ref | None, unit: k.Ref | None, *, rule: str
) -> None:
    cell, dtype = k.position()[0], k.register_type(target.data.dtype)
    if peaks is not None and unit is not None:  # in float64, since the two parts may cancel
        rebias, peak = np.finfo(k.f64).maxexp - np.finfo(k.f32).maxexp, peaks[cell]
        word = sums.words[sums.digits * sums.cells + cell]
        both = k.var(word.to(k.f64) * _power_of_two(unit[0] + (rebias + 1 - _SIGNIFICAND_BITS), k.f64))
        with k.if_(peak > 0):
            both.set(both + _float_total(sums, cell, k.where(peak < _INFINITY, peak + rebias, peak), k.f64))
        with k.if_((peak > 0) | (word != 0)):
            combine(target, rows, cell, both.to(dtype), rule)
        return
    if peaks is not None:
        with k.if_(peaks[cell] > 0):
            combine(target, rows, cell, _float_total(sums, cell, peaks[cell], dtype), rule)
        return
    total = k.var(sums.words[cell].to(dtype))
    if dtype.itemsize > sums.words.dtype.itemsize:
        for place in k.loop(1, sums.digits):
            total.set((total << sums.bits) + sums.words[place * sums.cells + cell])
    combine(target, rows, cell, total.get(), rule)


def _digit_bits(word_bits: int, updates: int) -> int:
    """A word also holds the carries of all the updates, a sign, and a spare bit for rounding."""
    return word_bits - 2 - (updates - 1).bit_length()


def _add_typical_first(sums: _Digits, peaks: Array, rows: Rows, values: Array) -> Array:
    """Returns the exponent that `_sample_unit` chose."""
    count, given, words = values.size, as_matrix(values), ceil_div(values.size, k.WARP)
    unit, outliers = (empty((size,), k.i32, values.device) for size in (1, words))
    launch(_sample_unit, _SAMPLE, unit, rows, given, count, sums.bits)
    launch(_scatter_typical, words * k.WARP, outliers, sums, unit, peaks, rows, given, count)
    launch(
        _scatter_outliers, ceil_div(words, _FLAG_WORDS) * k.WARP, outliers, words, sums, peaks, rows, given
    )
    return unit


def add(target: Array, indices: Array, values: Array, rule: str, missed: Array | None = None) -> None:
    """Add or subtract. Integers must have been through `as_bits`."""
    dtype, is_cuda = k.register_type(target.dtype), target.device.kind == "cuda"
    word = k.i64 if is_cuda and dtype != k.i32 else k.i32  # one of 64 bits holds all the digits of a float32
    rows, given = rows_of(target, indices, missed), as_matrix(values)
    bits, digits = symbolic.computed(_digit_bits, 8 * word.itemsize, indices.size), 1
    if k.is_float(dtype) or dtype.itemsize > word.itemsize:
        if bits < 1:
            raise ValueError(f"{rule}.at: {target.device} takes up to 2**29 indices, not {indices.size:,}")
        digits = ceil_div(np.finfo(dtype).nmant + 1 + _GUARD_BITS if k.is_float(dtype) else 64, bits)
    in_shared = is_cuda and word == k.i32 and target.size <= cuda_shared.SHARED_WORDS
    is_few = values.size <= _FEW_UPDATES
    useful = 1 if in_shared or is_few else indices.size // (_UPDATES_PER_COPY * target.shape[0])
    copies = symbolic.max(1, symbolic.min(useful, _MOST_COPIED_WORDS // target.size, _MOST_COPIES))
    has_typical = is_cuda and dtype == k.f32 and not is_few
    words = filled((copies, (digits + has_typical) * target.size), 0, target, word)
    sums = _Digits(words, copies, words.shape[1], digits, target.size, bits)
    # CUDA's 64-bit atomic is unsigned.
    added = (
        sums._replace(words=Array(words.buffer, k.u64, words.shape, words.strides)) if word == k.i64 else sums
    )
    peaks, unit = filled((target.size,), 0, target) if k.is_float(dtype) else None, None
    if in_shared:
        cuda_shared.add(words, rows, given, values.size)
    elif has_typical and peaks is not None:
        unit = _add_typical_first(added, peaks, rows, values)
    else:
        if peaks is not None:
            launch(_scatter_exponents, values.size, peaks, rows, given, dtype=dtype)
        launch(_scatter_digits, values.size, added, peaks, rows, given, dtype=dtype)
    if copies > 1:
        sums = sums._replace(words=reduced("sum", sums.words, 0, dtype=word))
    launch(_scatter_totals, target.size, as_matrix(target), rows, sums, peaks, unit, rule=rule)
