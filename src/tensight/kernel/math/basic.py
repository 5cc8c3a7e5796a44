"""Simple maths functions, and quick float32 trigonometry on angles in turns, where one turn is 360 degrees."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Literal, TypeVar

from tensight.kernel.ir import DType, bool_, f32, f64, i32, i64, u32
from tensight.kernel.values import Operand, Value, combine, convert, emit, tracing, type_of

Term = TypeVar("Term")


def constant(number: float, dtype: DType) -> Value:
    return Value(convert(number, dtype))


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    dtype = type_of(if_true, if_false)
    return emit("select", dtype, convert(condition, bool_), convert(if_true, dtype), convert(if_false, dtype))


def minimum(*values: Operand) -> Value:
    """The least of two or more values, none of them NaN."""
    return reduce(lambda a, b: combine("min", a, b), values[2:], combine("min", *values[:2]))


def maximum(*values: Operand) -> Value:
    """The greatest of two or more values, none of them NaN."""
    return reduce(lambda a, b: combine("max", a, b), values[2:], combine("max", *values[:2]))


def clamp(value: Operand, low: Operand, high: Operand) -> Value:
    return minimum(maximum(value, low), high)


def add_up(values: Iterable[Value]) -> Value:
    """The sum of one thread's values, from left to right."""
    return reduce(Value.__add__, values)


def tree_reduce(merge: Callable[[Term, Term], Term], terms: Sequence[Term]) -> Term:
    """Merge terms pairwise, which keeps sums accurate and the merges independent of each other."""
    if len(terms) == 1:
        return terms[0]
    return merge(tree_reduce(merge, terms[::2]), tree_reduce(merge, terms[1::2]))


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """a * b + c. Most hardware rounds it once."""
    return combine("fma", a, b, c)


def optimization_barrier(value: Value) -> Value:
    """The same float, behind an optimisation barrier, because WebGPU's compilers reassociate float arithmetic.

    The barrier is an or with a zero that the compiler cannot see; two xors in a row would cancel. Other targets need
    none.
    """
    if tracing.get().target.kind != "webgpu":
        return value
    return (value.bits(i64 if value.dtype == f64 else i32) | emit("unknown_zero", i32)).bits(value.dtype)


def unfused(kind: Literal["add", "sub", "mul"], a: Value, b: Value) -> Value:
    """Arithmetic on two floats of one type that is rounded by itself, never as a part of a fused multiply-add."""
    if tracing.get().target.kind == "webgpu":
        return optimization_barrier(combine(kind, a, b))
    return emit(f"unfused_{kind}", a.dtype, a.op, b.op, attr="d" if a.dtype == f64 else "f")


def sqrt(value: Value) -> Value:
    return combine("sqrt", value)


def rsqrt(value: Value) -> Value:
    """1 / sqrt, within a few units in the last place."""
    kind = tracing.get().target.kind
    return (
        combine("rsqrt", value)
        if kind == "cuda" or (kind == "webgpu" and value.dtype == f32)
        else 1.0 / sqrt(value)
    )


def floor(value: Value) -> Value:
    return combine("floor", value)


def rint(value: Value) -> Value:
    """The nearest whole number; ties go to the even one."""
    return combine("rint", value)


def popcount(value: Value) -> Value:
    """The number of set bits in a 32-bit integer."""
    return combine("popcount", value)


def _magnitude_bits(value: Value) -> tuple[Value, int]:
    """A float's bits without the sign, and those of infinity. WebGPU's comparisons are undefined on NaN."""
    if value.dtype == f64:
        return value.bits(i64) & 2**63 - 1, 0x7FF << 52
    return value.bits(i32) & 2**31 - 1, 0xFF << 23


def is_finite(value: Value) -> Value:
    bits, infinity = _magnitude_bits(value)
    return bits < infinity


def is_nan(value: Value) -> Value:
    if tracing.get().target.kind != "webgpu":
        return value != value
    bits, infinity = _magnitude_bits(value)
    return bits > infinity


def maximum_or_nan(a: Value, b: Value) -> Value:
    """The greater, or NaN if either is."""
    kind = tracing.get().target.kind
    if a.dtype.kind != "f":
        return maximum(a, b)
    if kind == "cuda" and type_of(a, b) == f32:
        return combine("max_or_nan", a, b)
    return where(is_nan(a), math.nan, where((a > b) & ~is_nan(b) if kind == "webgpu" else a > b, a, b))


def pair_dot(a: Value, b: Value) -> Value:
    """The dot product of two pairs of int16, each pair packed in an int32."""
    if tracing.get().target.pair_dot:
        return combine("pair_dot", a, b)
    return ((a << 16) >> 16) * ((b << 16) >> 16) + (a >> 16) * (b >> 16)


def bfloat_pair(first: Value, second: Value) -> Value:
    """Pack two numbers into an int32 for `bfloat_dot`. Both must be exact in bfloat16."""
    return (first.to(f32).bits(u32) >> 16 | second.to(f32).bits(u32)).bits(i32)


def bfloat_dot(total: Value, a: Value, b: Value) -> Value:
    """`total` plus the dot product of two pairs of bfloat16, each pair packed in an int32.

    Only where `target().bfloat_dot`. Subnormal numbers count as zero.
    """
    return emit("bfloat_dot", f32, total.op, a.op, b.op)


def quad_dot(total: Operand, unsigned: Operand, signed: Operand) -> Value:
    """`total` plus the dot product of four uint8 and four int8, each packed in an int32. Needs `Target.quad_dot`."""
    return combine("quad_dot", total, unsigned, signed)


def short_quad_dot(totals: Operand, a: Operand, b: Operand) -> Value:
    """As `quad_dot` for bytes under 128, but each half of `totals` is a uint16 that gets two products. Needs AVX2."""
    return combine("short_quad_dot", totals, a, b)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """A polynomial in x, by Horner's rule. Coefficients are given from the constant term up."""
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        result = result * x + coefficient
    return result


def cos_sin(turns: Value) -> tuple[Value, Value]:
    """The cosine and sine of an angle given in whole turns, within 1e-6."""
    half = (turns - rint(turns)) * math.pi
    square = half * half
    cos = polynomial(square, [(-1) ** n / math.factorial(2 * n) for n in range(7)])
    sin = half * polynomial(square, [(-1) ** n / math.factorial(2 * n + 1) for n in range(6)])
    return cos * cos - sin * sin, 2.0 * sin * cos


# A least-squares fit of atan(t) / (2 pi t) in t squared, on Chebyshev nodes in [0, 1].
_ATAN = (0.159135622, -0.052585277, 0.02871179, -0.013590359, 0.003329975)


def atan2(y: Value, x: Value) -> Value:
    """The direction of (x, y) in turns, from 0 to 1, within 3e-6. That of (0, 0) is 0."""
    slope = minimum(abs(x), abs(y)) / maximum(abs(x), abs(y), 1e-37)
    turns = slope * polynomial(slope * slope, _ATAN)
    turns = where(abs(y) > abs(x), 0.25 - turns, turns)
    turns = where(x < 0.0, 0.5 - turns, turns)
    return where(y < 0.0, 1.0 - turns, turns)
