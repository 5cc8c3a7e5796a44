"""Types under 32 bits, which exist only in memory: rounding to them, and packing them in words."""

from collections.abc import Sequence

from tensight.kernel.control import target
from tensight.kernel.ir import DType, bool_, f16, f32, i32, is_bfloat16, register_type
from tensight.kernel.math.basic import is_nan, minimum, where
from tensight.kernel.values import Value, emit

_HALF_INFINITY, _HALF_NAN, _HALF_LEAST_NORMAL = 0x7C00, 0x7E00, 0x400
_HALF_DROPPED = 13  # the bits of a float32's mantissa that a float16 lacks
_HALF_REBIAS = 127 - 15 << 23  # the difference of the two exponent biases, as a float32's bits


def _has_half_conversions() -> bool:
    """Whether the target converts float16 itself. An x86 with 4 lanes may lack F16C; only x86 has `pair_dot`.

    Without the instruction, LLVM would call a runtime library that may not be in the process.
    """
    return not target().pair_dot or target().lanes > 4


def _to_half(value: Value) -> Value:
    if _has_half_conversions():
        return emit("to_half", i32, value.op)
    bits = value.bits(i32)
    size = (bits & 0x7FFFFFFF) - _HALF_REBIAS
    normal = size + (size >> _HALF_DROPPED & 1) + 0xFFF >> _HALF_DROPPED  # ties go to even
    # The last place of a float32 just over 0.5 is that of a subnormal float16, so the addition rounds.
    subnormal = (abs(value) + 0.5).bits(i32) & 0xFFFF
    number = where(abs(value) < 2.0**-14, subnormal, minimum(normal, _HALF_INFINITY))
    return where(is_nan(value), _HALF_NAN, number) | bits >> 16 & 0x8000


def _from_half(bits: Value) -> Value:
    if _has_half_conversions():
        return emit("from_half", f32, bits.op)
    size = bits & 0x7FFF
    normal = (size << _HALF_DROPPED) + where(size < _HALF_INFINITY, _HALF_REBIAS, 2 * _HALF_REBIAS)
    subnormal = (size.to(f32) * 2.0**-24).bits(i32)
    return (where(size < _HALF_LEAST_NORMAL, subnormal, normal) | (bits & 0x8000) << 16).bits(f32)


def to_bits(value: Value, dtype: DType) -> Value:
    """The bits of a value as a narrow type, in the low end of an int32."""
    value = value.to(register_type(dtype))
    if dtype == f16:
        return _to_half(value)
    if is_bfloat16(dtype) and target().kind == "cuda":
        return emit("to_bfloat", i32, value.op)
    if is_bfloat16(dtype):
        bits = value.bits(i32)
        return where(is_nan(value), 0x7FC0, (bits + (bits >> 16 & 1) + 0x7FFF) >> 16 & 0xFFFF)
    return value.to(i32) & (1 << 8 * dtype.itemsize) - 1


def from_bits(word: Value, dtype: DType, place: int = 0) -> Value:
    """Unpack element number `place` from an int32 of narrow elements, counting from the low end."""
    size = 8 * dtype.itemsize
    if dtype.kind == "i":
        return word << 32 - size * (place + 1) >> 32 - size
    bits = word >> size * place & (1 << size) - 1
    if dtype == f16:
        return _from_half(bits)
    return (bits << 16).bits(f32) if is_bfloat16(dtype) else bits != 0 if dtype == bool_ else bits


def rounded(value: Value, dtype: DType) -> Value:
    """What a value would load as, had it been stored as `dtype`."""
    if dtype.itemsize >= 4 or dtype == bool_:
        return value.to(dtype)
    return from_bits(to_bits(value, dtype), dtype)


def pack(values: Sequence[Value], dtype: DType) -> list[Value]:
    per_word = 4 // dtype.itemsize
    words: list[Value] = []
    for number, value in enumerate(values):
        bits = to_bits(value, dtype) << number % per_word * 8 * dtype.itemsize
        words.append(words.pop() | bits if number % per_word else bits)
    return words


def unpack(words: Sequence[Value], dtype: DType) -> list[Value]:
    return [from_bits(word, dtype, place) for word in words for place in range(4 // dtype.itemsize)]
