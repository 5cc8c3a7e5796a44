"""Integer keys that order as numbers do, with NaN above all. Comparing them is safe on every device."""

from tensight import kernel as k


def key_type(dtype: k.DType) -> k.DType:
    return k.i64 if dtype.itemsize == 8 else k.i32


def greatest(dtype: k.DType) -> int:
    """The greatest value of a signed integer type. `~greatest(dtype)` is the least."""
    return (1 << 8 * dtype.itemsize - 1) - 1


def _twos_complement(bits: k.Value) -> k.Value:
    """Sign and magnitude to two's complement. Both zeros become 0."""
    return k.where(bits < 0, -(bits & greatest(bits.dtype)), bits)


def to_key(value: k.Value, *, reverse: bool = False) -> k.Value:
    """A number's key. `reverse` gives the least number the greatest key, and NaN still stays above all."""
    integer = key_type(value.dtype)
    if value.dtype.kind == "u":
        key = value.bits(integer) ^ ~greatest(integer)
    else:
        key = _twos_complement(value.bits(integer)) if value.dtype.kind == "f" else value.to(integer)
    key = ~key if reverse else key
    return k.where(k.is_nan(value), greatest(integer), key) if value.dtype.kind == "f" else key


def from_key(key: k.Value, dtype: k.DType, *, reverse: bool = False) -> k.Value:
    """The inverse of `to_key`, except that a zero loses its sign and a NaN its payload."""
    plain = ~key if reverse else key
    if dtype in (k.u32, k.u64):
        return (plain ^ ~greatest(key.dtype)).bits(dtype)
    if not k.is_float(dtype):
        return plain
    bits = k.where(plain < 0, -plain | ~greatest(key.dtype), plain)
    return k.where(key == greatest(key.dtype), key, bits).bits(k.register_type(dtype))
