"""`extract`: an image in, keypoints and descriptors out."""

import os
from numbers import Integral

from tensight.array import Array, asarray
from tensight.backends import Device, get_device
from tensight.vision.image import ImageLike, as_mask, as_pixels
from tensight.vision.keypoints import Features
from tensight.vision.sift.pipeline import sift

__all__ = ["Features", "extract"]


def extract(
    image: ImageLike,
    extractor: str = "sift",
    *,
    weights: str | os.PathLike[str] | None = None,
    max_keypoints: int | None = None,
    mask: ImageLike | None = None,
    device: str | Device = "auto",
) -> Features:
    """Find an image's keypoints and describe them. The same image on the same device gives the same result.

    Args:
        image: A path, a Pillow image, or an array of shape (H, W) or (H, W, C) in RGB order: uint8, uint16,
            or floats in [0, 1].
        extractor: "sift", whose descriptors are 128 wide, in the RootSIFT form.
        weights: For extractors that have weights. SIFT has none.
        max_keypoints: Keep only this many, those that score highest.
        mask: (H, W). Keep only keypoints whose nearest pixel is nonzero in it.
        device: Where to work. "auto" is the GPU that the image is on, or else the best device.
    """
    if extractor != "sift":
        raise ValueError(f'extract: unknown extractor {extractor!r}; there is "sift"')
    if weights is not None:
        raise ValueError('extract: "sift" takes no weights')
    if max_keypoints is not None and not (isinstance(max_keypoints, Integral) and max_keypoints > 0):
        raise ValueError(f"extract: max_keypoints must be a positive integer or None, not {max_keypoints!r}")
    pixels: Array = asarray(as_pixels(image))
    keep = None if mask is None else as_mask(mask, pixels.shape)
    device = pixels.device if device == "auto" and pixels.device.kind != "cpu" else get_device(device)
    return sift(
        pixels.to(device),
        None if keep is None else asarray(keep, device=device),
        None if max_keypoints is None else int(max_keypoints),
    )
