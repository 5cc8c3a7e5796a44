"""What must be known before writing into an array."""

from tensight.array.core import Array


def may_overlap(a: Array, b: Array) -> bool:
    if a.buffer.handle is None or b.buffer.handle is None:
        # In a recording, an array that it allocates overlaps no other, but any two of its inputs may share memory.
        return a.buffer is b.buffer or not any(x.buffer.handle is None and x.buffer.owner for x in (a, b))
    if not a.device.addressed:
        return a.buffer is b.buffer
    (a_low, a_high), (b_low, b_high), gap = (
        a.byte_range[2:],
        b.byte_range[2:],
        b.buffer.handle - a.buffer.handle,
    )
    return bool(a_low < b_high + gap and b_low + gap < a_high)


def check_writable(operation: str, array: Array) -> None:
    repeats = any(size > 1 and not step for size, step in zip(array.shape, array.strides, strict=True))
    if array.read_only or (repeats and array.size):  # NumPy gives an empty array strides of 0
        raise ValueError(f"{operation}: the array is read-only, or a broadcast view")
    array.buffer.note_write()
