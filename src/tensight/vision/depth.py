"""The range of images of more than 8 bits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_SAMPLES = 128  # along each side of the image
_TAIL = 0.002  # the share of the samples, at each end, that may be hot or dead pixels
_MARGIN = 0.25  # of the other samples' range, by which real highlights and shadows may lie outside it
_NARROW, _LEAST_DATA = 1 / 8, 1 / 4


def in_range(samples: NDArray[Any], name: str, bits: int = 16, is_negative: bool = False) -> NDArray[Any]:
    """A file's samples as uint8, uint16, or float32 in [0, 1]. If it `is_negative`, its zero is white.

    Integers that `bits` can hold are scaled over that range. Others, and floats outside [0, 1], have no agreed range,
    and are fitted into it. An alpha channel has no part in that.
    """
    has_alpha = samples.shape[2:] in ((2,), (4,))
    colour = samples[..., :-1] if has_alpha else samples
    low, high = float(colour.min(initial=0)), float(colour.max(initial=1))
    if not np.isfinite(high - low):
        raise ValueError(f"{name}: holds NaN or infinity; replace them, for example with numpy.nan_to_num")
    largest = (1 << min(bits, 16)) - 1 if samples.dtype.kind != "f" else 0
    if low == 0 and high <= largest:
        dtype = np.uint8 if bits == 8 else np.uint16
        white = int(np.iinfo(dtype).max)
        pixels = (samples if white == largest else samples * np.uint32(white) // largest).astype(
            dtype, copy=False
        )
    else:
        white, exact = 1, np.result_type(samples.dtype, np.float32)
        pixels = ((samples.astype(exact, copy=False) - low) / (high - low)).astype(np.float32, copy=False)
        if has_alpha:
            pixels[..., -1] = samples[..., -1] / (
                1 if samples.dtype.kind == "f" else np.iinfo(samples.dtype).max
            )
    if is_negative:
        grey = pixels[..., 0] if has_alpha else pixels
        np.subtract(white, grey, out=grey)
    return pixels


def stretched(pixels: NDArray[Any]) -> NDArray[Any]:
    """For extraction: uint16 or float32 pixels that use little of their range, as uint16 that use all of it.

    Scientific and thermal cameras write such files. Other pixels are returned as they are.
    """
    if pixels.dtype == np.uint8:
        return pixels
    samples = np.sort(
        pixels[tuple(slice(None, None, max(1, side // _SAMPLES)) for side in pixels.shape[:2])], None
    )
    # The least or the greatest value may mark missing data, as a border does, however often it occurs.
    inner = samples[(samples > samples[0]) & (samples < samples[-1])]
    usual = inner if len(inner) > _LEAST_DATA * len(samples) and inner[0] < inner[-1] else samples
    tail = int(_TAIL * len(usual))
    low, high = float(usual[tail]), float(usual[-1 - tail])
    if not 0 < high - low < _NARROW * (65535 if pixels.dtype == np.uint16 else 1):
        return pixels
    margin = _MARGIN * (high - low)
    plausible = samples[(samples >= low - margin) & (samples <= high + margin)]
    low, high = float(plausible[0]), float(plausible[-1])
    result, rows = np.empty(pixels.shape, np.uint16), max(1, 2**18 // pixels.shape[1])
    for top in range(0, len(result), rows):  # in bands, so that a large photo is never held as floats
        band = (pixels[top : top + rows] - np.float32(low)) * np.float32(65535 / (high - low))
        result[top : top + rows] = np.rint(band.clip(0, 65535))
    return result
