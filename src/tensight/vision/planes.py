"""An image as the extractors take it: channels first, in floats from 0 to 1."""

from typing import Any, NamedTuple

import numpy as np

from tensight import kernel as k
from tensight.algorithms.copy import contiguous
from tensight.algorithms.rounding import round_up
from tensight.array import Array, empty, launch
from tensight.graph import primitive

_LUMA = (0.299, 0.587, 0.114)  # of red, green and blue, as in ITU-R BT.601
WHITE = {np.dtype(np.uint8): 255, np.dtype(np.uint16): 65535}


class _InterleavedImage(NamedTuple):
    """A channels-last image whose rows are contiguous."""

    pixels: Any
    row_stride: Any
    width: Any
    height: Any


def read_pixel(pixels: k.Ref, at: k.Value, channels: int, planes: int) -> list[k.Value]:
    """In a kernel: the grey or the RGB of the pixel whose interleaved channels start at `at`."""
    given = [value.to(k.f32) / WHITE.get(pixels.dtype, 1) for value in pixels.load_wide(at, channels)]
    # Alpha is composited over mid-grey, as `read_image` does.
    colour = [0.5 + (value - 0.5) * given[3] for value in given[:3]] if channels == 4 else given
    if len(colour) == planes:
        return colour
    return colour * 3 if planes == 3 else [k.add_up(map(k.Value.__mul__, colour, _LUMA))]


@k.kernel(block=(32, 8))
def _image_to_planes(
    out: k.Ref, pitch: k.Value, plane: k.Value, image: _InterleavedImage, margins: tuple[k.Value, k.Value] | None,
    *, channels: int, planes: int,
) -> None:  # fmt: skip
    """With `margins`, the padding on the left and the top, the padding repeats the image's border."""
    x, y = k.position()
    column, row = (
        (x, y) if margins is None else (x - margins[0], k.clamp(y - margins[1], 0, image.height - 1))
    )
    inside = (column < image.width) & (y < image.height if margins is None else column >= 0)

    def convert(column: k.Value) -> None:
        colour = read_pixel(image.pixels, row * image.row_stride + column * channels, channels, planes)
        for number, value in enumerate(colour):
            out[number * plane + y * pitch + x] = value

    # The first branch lets the CPU run a whole vector without masks.
    with k.if_(k.all_lanes(inside)):
        convert(column)
    with k.else_():
        if margins is not None:
            convert(k.clamp(column, 0, image.width - 1))
        else:
            with k.if_(inside):
                convert(column)
            with k.else_():
                for number in range(planes):
                    out[number * plane + y * pitch + x] = 0.0


@primitive
def as_planes(image: Array, planes: int, multiple: int = 1, centred: bool = False) -> Array:
    """Grey (1, H, W) or RGB (3, H, W), padded to a `multiple` of pixels.

    The padding is zeros to the right and below, or if `centred`, repeats the border on all sides.
    """
    height, width, channels = (*image.shape, 1)[:3]
    rows, pitch = round_up(height, multiple), round_up(width, multiple)
    out = empty((planes, rows, pitch), k.f32, image.device)
    pixels = image if image[0].is_contiguous else contiguous(image)
    source = _InterleavedImage(pixels, pixels.strides[0], width, height)
    margins = ((pitch - width) // 2, (rows - height) // 2) if centred else None
    launch(
        _image_to_planes,
        (pitch, rows),
        out,
        pitch,
        rows * pitch,
        source,
        margins,
        channels=channels,
        planes=planes,
    )
    return out
