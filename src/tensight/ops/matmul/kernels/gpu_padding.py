"""Copies an operand into rows of whole vectors, for the kernels that load those.

A map could do it, but that picks a kernel by the alignment of each size. A product has three sizes, so when they all
change from call to call, there would be hundreds of plans. This reads single elements, which suits any alignment.
"""

from tensight import kernel as k
from tensight.algorithms.copy import as_bits, contiguous
from tensight.algorithms.rounding import ceil_div, round_up
from tensight.array import Array, empty, launch, limits


@k.kernel(block=(256, 1))
def _pad_rows(
    out: k.Ref,
    source: k.Ref,
    strides: tuple[k.Value, ...],
    height: k.Value,
    length: k.Value,
    vectors: k.Divisor,
    bands: k.Divisor,
    *,
    width: int,
    band: int,
) -> None:
    """A thread writes a vector of `width` elements. Neighbours go down a `band` of rows, and then along it."""
    number, vector = vectors.divide(k.position()[0] // band)
    matrix, top = bands.divide(number)
    row, columns = top * band + k.position()[0] % band, [vector * width + n for n in range(width)]
    with k.if_(row < height):
        start = matrix * strides[0] + row * strides[1]
        # Indices are clamped, not masked, because WebGPU applies a mask by waiting for the load.
        loaded = [source[start + k.minimum(column, length - 1) * strides[2]] for column in columns]
        values = [k.where(column < length, x, 0) for column, x in zip(columns, loaded, strict=True)]
        at = ((matrix * height + row) * vectors.size + vector) * width
        out.store_wide(at, values, aligned=out.dtype.itemsize <= 4)


def padded(array: Array, width: int) -> Array:
    """A contiguous copy of a batch of matrices, with each row filled out with zeros to a multiple of `width`."""
    (count, height, length), source = array.shape, array if limits.can_bind(array) else contiguous(array)
    out = empty((count, height, round_up(length, width)), array.dtype, array.device)
    # In a transposed source, a band covers the 32 bytes that a GPU reads together.
    band = 32 // array.dtype.itemsize if abs(source.strides[1]) < abs(source.strides[2]) else 1
    vectors, bands = ceil_div(length, width), ceil_div(height, band)
    launch(
        _pad_rows, count * bands * vectors * band, as_bits(out), as_bits(source), source.strides, height, length,
        k.divisor(vectors), k.divisor(bands), width=width, band=band,
    )  # fmt: skip
    return out
