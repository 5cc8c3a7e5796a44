"""Types under 32 bits, which exist only in memory: rounding to them, and packing them in words."""

from collections.abc import Sequence

from tensight.kernel.control import target
from tensight.kernel.ir import DType, bool_, f16, f32, i32, is_bfloat16, register_type
from tensight.kernel.maths import is_nan, where
from tensight.kernel.values import Value, emit


def to_bits(value: Value, dtype: DType) -> Value:
    """The bits of a value as a narrow type, in the low end of an int32."""
    value = value.to(register_type(dtype))
    if dtype == f16:
        return emit("to_half", i32, value.op)
    if is_bfloat16(dtype) and target().kind == "cuda":
        return emit("to_bfloat", i32, value.op)
    if is_bfloat16(dtype):
        bits = value.bits(i32)
        return where(is_nan(value), 0x7FC0, (bits + (bits >> 16 & 1) + 0x7FFF) >> 16 & 0xFFFF)
    return value.to(i32) & (1 << 8 * dtype.itemsize) - 1


def from_bits(word: Value, dtype: DType, place: int = 0) -> Value:
    """Element `place` of the narrow ones in an int32."""
    size = 8 * dtype.itemsize
    if dtype.kind == "i":
        return word << 32 - size * (place + 1) >> 32 - size
    bits = word >> size * place & (1 << size) - 1
    if dtype == f16:
        return emit("from_half", f32, bits.op)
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
