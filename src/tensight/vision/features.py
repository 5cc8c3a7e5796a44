"""`extract`: an image in, keypoints and descriptors out."""

import os
from collections.abc import Callable
from functools import lru_cache
from numbers import Integral
from typing import TYPE_CHECKING, Literal, TypeAlias

from tensight import locks
from tensight.array import Array, asarray
from tensight.backends import Device, get_device
from tensight.vision.image import ImageLike, as_mask, as_pixels
from tensight.vision.keypoints import Features
from tensight.vision.sift.pipeline import sift

if TYPE_CHECKING:  # at run time it is imported when needed, since it brings in all of `compile`
    from tensight.vision.learned.dense import DenseExtractor, MapFunction

__all__ = [
    "Extractor",
    "ExtractorName",
    "Features",
    "check_limit",
    "default_ratio",
    "extract",
    "prepare_extractor",
]

ExtractorName: TypeAlias = Literal["sift", "superpoint", "alike"]
Extractor: TypeAlias = "ExtractorName | MapFunction | DenseExtractor"

_RATIOS = {"sift": 0.8, "superpoint": 0.9, "alike": 0.9, "aliked": 0.9}
_FUNCTION_RATIO = 0.9


@lru_cache(maxsize=4)
def _with_default_rules(function: "MapFunction") -> "DenseExtractor":
    """A bare function's extractor is kept, so that its cached plans are too."""
    from tensight.vision.learned.dense import DenseExtractor

    return DenseExtractor(function)


def _check_name(name: str) -> None:
    if name not in _RATIOS:
        raise ValueError(f'extract: unknown extractor {name!r}; there are "sift", "superpoint" and "alike"')


def default_ratio(extractor: "str | Extractor") -> float:
    """Lowe's ratio for matching an extractor's descriptors."""
    if not isinstance(extractor, str):
        return _FUNCTION_RATIO
    _check_name(extractor)
    return _RATIOS[extractor]


def check_limit(operation: str, max_keypoints: object) -> None:
    if max_keypoints is not None and not (isinstance(max_keypoints, Integral) and int(max_keypoints) > 0):
        raise ValueError(
            f"{operation}: max_keypoints must be a positive integer or None, not {max_keypoints!r}"
        )


def prepare_extractor(
    extractor: "str | Extractor", weights: str | os.PathLike[str] | None
) -> Callable[[Array, Array | None, int | None], Features]:
    """Check an extractor and load its weights. Returns a function of an image, a mask and a keypoint limit."""
    if isinstance(extractor, str):
        _check_name(extractor)
        if extractor != "sift":
            with locks.setup:
                from tensight.vision.learned.published import load_extractor

            return load_extractor(extractor, weights).features
        if weights is not None:
            raise ValueError('extract: "sift" takes no weights')
        return sift
    with locks.setup:
        from tensight.vision.learned.dense import DenseExtractor

    if not (callable(extractor) or isinstance(extractor, DenseExtractor)):
        raise TypeError(f"extract: extractor must be a name or a function, not {type(extractor).__name__}")
    if weights is not None:
        raise ValueError("extract: a function takes no weights; it holds its own")
    if isinstance(extractor, DenseExtractor):
        return extractor.features
    hashable = type(extractor).__hash__ is not None
    return (_with_default_rules(extractor) if hashable else DenseExtractor(extractor)).features


def extract(
    image: ImageLike,
    extractor: Extractor = "sift",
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
        extractor: "sift", whose descriptors are 128 wide, in the RootSIFT form; "superpoint"; "alike"; or
            a function from an image to a score map and a descriptor map, as `DenseExtractor` describes.
        weights: For "superpoint" and "alike": a safetensors or .pth file, a folder, or a hub name.
        max_keypoints: Keep only this many, those that score highest. None keeps all, or 5,000 for "alike".
        mask: (H, W). Keep only keypoints whose nearest pixel is nonzero in it.
        device: Where to work. "auto" is the GPU that the image is on, or else the best device.

    Returns:
        `Features`, as float32 `Array`s on that device.

    >>> y, x = np.mgrid[:64, :64]
    >>> blob = np.exp(-((x - 40) ** 2 + (y - 24) ** 2) / 50)
    >>> features = ts.vision.extract(blob, max_keypoints=1, device="cpu")
    >>> np.asarray(features.keypoints).round().tolist(), features.descriptors.shape
    ([[40.0, 24.0]], (1, 128))
    """
    find = prepare_extractor(extractor, weights)
    check_limit("extract", max_keypoints)
    pixels: Array = asarray(as_pixels(image))
    keep = None if mask is None else as_mask(mask, pixels.shape)
    device = pixels.device if device == "auto" and pixels.device.kind != "cpu" else get_device(device)
    return find(
        pixels.to(device),
        None if keep is None else asarray(keep, device=device),
        None if max_keypoints is None else int(max_keypoints),
    )
