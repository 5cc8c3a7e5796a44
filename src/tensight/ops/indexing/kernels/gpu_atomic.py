"""Sums, maxima and minima by integer atomics, whose results do not depend on the order of the threads.

A sum of floats is taken in fixed point. One launch finds the greatest exponent among each element's updates. The next
scales the updates by it, cuts them into digits that are short enough for their sum not to overflow, and adds each digit
to a word of its own. The last joins the words, and rounds.
"""

from typing import Any, NamedTuple

import numpy as np

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.copy import fill
from tensight.algorithms.ordering import from_key, key_type, to_key
from tensight.algorithms.rounding import ceil_div
from tensight.array import Array, empty, launch
from tensight.ops.elementwise.rules import RULES
from tensight.ops.indexing.kernels import cuda_shared
from tensight.ops.indexing.kernels.problem import Matrix, Rows, as_matrix, rows_of
from tensight.ops.reduction.api import reduced

_GUARD_BITS = 12  # that are kept below the last place of an element's greatest update
_INFINITY, _MINUS_INFINITY, _NAN = range(4096, 4099)  # in place of an exponent, and above any
_LEAST = -(2**31)
# Atomics on one address run one at a time, so a small target gets several copies of its words.
_MOST_COPIES = 1024
_MOST_COPIED_WORDS = 1 << 18
_UPDATES_PER_COPY = 16  # for each row, at least


class _Digits(NamedTuple):
    words: Any
    """Of shape (copies, digits, cells). The most significant digit is the first."""
    copies: Any
    digits: Any
    cells: Any
    bits: Any
    """In a digit."""


def _filled(shape: tuple[int, ...], value: int, like: Array, dtype: k.DType = k.i32) -> Array:
    fill(array := empty(shape, dtype, like.device), value)
    return array


def _raise_to(peaks: k.Ref, cell: k.Value, value: k.Value) -> None:
    """Few updates raise a maximum, and a load is cheaper than an atomic."""
    with k.if_(peaks[cell] < value):
        peaks.atomic("max", cell, value)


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
        _raise_to(peaks, rows.cell(row, column), _fields(values.read(update, column).to(dtype))[1])


@k.kernel(block=(256, 1))
def _scatter_digits(
    sums: _Digits, peaks: k.Ref | None, rows: Rows, values: Matrix, *, dtype: k.DType
) -> None:
    update, column = rows.split(k.position()[0])
    word = key_type(sums.words.dtype)
    with rows.named_by(update) as row:
        value, cell = values.read(update, column).to(dtype), rows.cell(row, column)
        words = sums.words.shifted(update % sums.copies * sums.digits * sums.cells + cell)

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


def _combine(target: Matrix, rows: Rows, cell: k.Value, value: k.Value, rule: str) -> None:
    at = target.at(*rows.split(cell))
    target.data[at] = RULES[rule](target.data[at].to(value.dtype), value)


@k.kernel(block=(256, 1))
def _scatter_totals(target: Matrix, rows: Rows, sums: _Digits, peaks: k.Ref | None, *, rule: str) -> None:
    cell, dtype = k.position()[0], k.register_type(target.data.dtype)
    if peaks is not None:
        with k.if_(peaks[cell] > 0):
            _combine(target, rows, cell, _float_total(sums, cell, peaks[cell], dtype), rule)
        return
    total = k.var(sums.words[cell].to(dtype))
    if dtype.itemsize > sums.words.dtype.itemsize:
        for place in k.loop(1, sums.digits):
            total.set((total << sums.bits) + sums.words[place * sums.cells + cell])
    _combine(target, rows, cell, total.get(), rule)


def _digit_bits(word_bits: int, updates: int) -> int:
    """A word also holds the carries of all the updates, a sign, and a spare bit for rounding."""
    return word_bits - 2 - (updates - 1).bit_length()


def add(target: Array, indices: Array, values: Array, rule: str) -> None:
    """Add or subtract. Integers must have been through `as_bits`."""
    dtype, is_cuda = k.register_type(target.dtype), target.device.kind == "cuda"
    word = k.i64 if is_cuda and dtype != k.i32 else k.i32  # one of 64 bits holds all the digits of a float32
    rows, given, peaks = rows_of(target, indices), as_matrix(values), None
    bits, digits = symbolic.computed(_digit_bits, 8 * word.itemsize, indices.size), 1
    if k.is_float(dtype) or dtype.itemsize > word.itemsize:
        if bits < 1:
            raise ValueError(f"{rule}.at: {target.device} takes up to 2**29 indices, not {indices.size:,}")
        digits = ceil_div(np.finfo(dtype).nmant + 1 + _GUARD_BITS if k.is_float(dtype) else 64, bits)
    if k.is_float(dtype):
        peaks = _filled((target.size,), 0, target)
        launch(_scatter_exponents, values.size, peaks, rows, given, dtype=dtype)
    in_shared = is_cuda and word == k.i32 and target.size <= cuda_shared.SHARED_WORDS
    useful = 1 if in_shared else indices.size // (_UPDATES_PER_COPY * target.shape[0])
    copies = symbolic.max(1, symbolic.min(useful, _MOST_COPIED_WORDS // target.size, _MOST_COPIES))
    words = _filled((copies, digits * target.size), 0, target, word)
    sums = _Digits(words, copies, digits, target.size, bits)
    if in_shared:
        cuda_shared.add(words, rows, given, values.size)
    else:  # CUDA's 64-bit atomic is unsigned
        added = Array(words.buffer, k.u64, words.shape, words.strides) if word == k.i64 else words
        launch(_scatter_digits, values.size, sums._replace(words=added), peaks, rows, given, dtype=dtype)
    if copies > 1:
        sums = sums._replace(words=reduced("sum", sums.words, 0, dtype=word))
    launch(_scatter_totals, target.size, as_matrix(target), rows, sums, peaks, rule=rule)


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
            _raise_to(peaks[0], cell, high)
        else:
            with k.if_(peaks[0][cell] == high):
                _raise_to(peaks[1], cell, key.to(k.i32) ^ _LEAST)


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
        _combine(target, rows, cell, from_key(key, dtype, reverse=rule == "minimum").to(dtype), rule)


def keep_extreme(target: Array, indices: Array, values: Array, rule: str) -> None:
    """The maximum or the minimum. NaN wins either."""
    dtype = k.i32 if target.dtype == k.bool_ else k.register_type(target.dtype)
    rows, peaks = rows_of(target, indices), list[Array]()
    for _ in range(dtype.itemsize // 4):
        peaks.append(_filled((target.size,), _LEAST, target))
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
