"""An image as a network takes it: channels first, in floats from 0 to 1."""

import numpy as np

from tensight import kernel as k
from tensight.array import Array, empty, launch, replayed
from tensight.ops.copy import contiguous

_LUMA = (0.299, 0.587, 0.114)
_WHITE = {np.dtype(np.uint8): 255, np.dtype(np.uint16): 65535}


@k.kernel(block=(32, 8))
def _convert(
    out: k.Ref,
    pitch: k.Value,
    plane: k.Value,
    image: k.Ref,
    width: k.Value,
    height: k.Value,
    *,
    channels: int,
    planes: int,
) -> None:
    x, y = k.position()
    results = [k.var(0.0) for _ in range(planes)]
    with k.if_((x < width) & (y < height)):
        white = _WHITE.get(image.dtype, 1)
        given = [value.to(k.f32) / white for value in image.load_wide((y * width + x) * channels, channels)]
        colour = [0.5 + (value - 0.5) * given[3] for value in given[:3]] if channels == 4 else given
        if len(colour) != planes:
            colour = colour * 3 if planes == 3 else [k.add_up(map(k.Value.__mul__, colour, _LUMA))]
        for result, value in zip(results, colour, strict=True):
            result.set(value)
    for number, result in enumerate(results):
        out[number * plane + y * pitch + x] = result


@replayed
def as_planes(image: Array, planes: int, multiple: int = 1) -> Array:
    """Grey (1, H, W) or RGB (3, H, W), with zeros to the right and below up to a `multiple` of pixels."""
    height, width = image.shape[:2]
    rows, pitch = (-(-size // multiple) * multiple for size in (height, width))
    out = empty((planes, rows, pitch), k.f32, image.device)
    launch(
        _convert, (pitch, rows), out, pitch, rows * pitch, contiguous(image), width, height,
        channels=image.shape[2] if image.ndim == 3 else 1, planes=planes,
    )  # fmt: skip
    return out
