"""`extract`: an image in, keypoints and descriptors out."""

import math
import os
from collections.abc import Callable
from functools import lru_cache, partial
from numbers import Integral, Real
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from tensight import locks
from tensight.array import Array, asarray
from tensight.backends import Device, get_device
from tensight.vision.image import ImageLike, Pixels, as_mask, as_pixels
from tensight.vision.keypoints import Features
from tensight.vision.sift.pipeline import sift

if TYPE_CHECKING:  # at run time they are imported when needed, since they bring in all of `compile`
    from tensight.vision.learned.dense import DenseExtractor, MapFunction
    from tensight.vision.learned.pipeline import LearnedExtractor

__all__ = [
    "DEFAULTS",
    "Extractor",
    "ExtractorName",
    "Features",
    "PreparedExtractor",
    "check_limit",
    "default_ratio",
    "extract",
    "placed",
    "prepare_extractor",
]

ExtractorName: TypeAlias = Literal["sift", "aliked", "superpoint", "alike"]
Extractor: TypeAlias = "ExtractorName | MapFunction | DenseExtractor"


class _Defaults(NamedTuple):
    ratio: float
    """Lowe's, for matching its descriptors."""
    max_size: int | None


DEFAULTS = {
    "sift": _Defaults(0.8, None),
    "aliked": _Defaults(0.9, 1600),
    "superpoint": _Defaults(0.9, 3200),
    "alike": _Defaults(0.9, 3200),
}
_FUNCTION_DEFAULTS = _Defaults(0.9, None)
_REDUCTION = "tensight.vision.reduction"  # imported when needed, since SIFT seldom does


class PreparedExtractor(NamedTuple):
    """An extractor whose options are checked and whose weights are loaded."""

    name: str
    find: Callable[[Array, Array | None, int | None], Features]
    max_size: int | None
    digest: str | None = None
    bytes_per_pixel: int = 0
    width: int = 0
    """Of its descriptors, or 0 if that is not known before it runs."""

    def size_for(self, image: Array) -> tuple[int, ...]:
        """The height and width at which it works on this image."""
        if not (self.max_size or self.bytes_per_pixel):
            return image.shape[:2]
        return tuple(locks.imported(_REDUCTION).reduced_size(image, self.max_size, self.bytes_per_pixel))

    def __call__(self, image: Array, mask: Array | None, limit: int | None) -> Features:
        (height, width), size, limit = image.shape[:2], self.size_for(image), limit and int(limit)
        if size == (height, width):
            found = self.find(image, mask, limit)
        else:
            found = locks.imported(_REDUCTION).from_reduced(self.find, image, mask, limit, size)
        return found._with(extractor=self.name, weights=self.digest, image_size=(width, height))


def placed(image: Pixels, mask: Pixels | None, device: str | Device) -> tuple[Array, Array | None]:
    """An image and its mask on a device. "auto" is as in `extract`."""
    pixels: Array = asarray(image)
    device = pixels.device if device == "auto" and pixels.device.kind != "cpu" else get_device(device)
    return pixels.to(device), None if mask is None else asarray(mask, device=device)


@lru_cache(maxsize=4)
def _with_default_rules(function: "MapFunction") -> "DenseExtractor":
    """A bare function's extractor is kept, so that its cached plans are too."""
    from tensight.vision.learned.dense import DenseExtractor

    return DenseExtractor(function)


def default_ratio(name: str | None) -> float:
    """Lowe's ratio for the features of an extractor. Those of unknown origin get SIFT's."""
    return DEFAULTS.get(name or "sift", _FUNCTION_DEFAULTS).ratio


def check_limit(operation: str, limit: object, name: str = "max_keypoints") -> None:
    if limit is not None and not (isinstance(limit, Integral) and int(limit) > 0):
        raise ValueError(f"{operation}: {name} must be a positive integer or None, not {limit!r}")


def _learned(extractor: "str | Extractor", weights: str | os.PathLike[str] | None) -> "LearnedExtractor":
    with locks.setup:
        from tensight.vision.learned.dense import DenseExtractor

    if isinstance(extractor, str):
        with locks.setup:
            from tensight.vision.learned.published import load_extractor

        return load_extractor(extractor, weights)
    if not (callable(extractor) or isinstance(extractor, DenseExtractor)):
        raise TypeError(f"extract: extractor must be a name or a function, not {type(extractor).__name__}")
    if weights is not None:
        raise ValueError("extract: a function takes no weights; it holds its own")
    if isinstance(extractor, DenseExtractor):
        return extractor
    return DenseExtractor(extractor) if type(extractor).__hash__ is None else _with_default_rules(extractor)


def prepare_extractor(
    extractor: "str | Extractor",
    weights: str | os.PathLike[str] | None,
    contrast: float | None = None,
    max_size: int | None = None,
) -> PreparedExtractor:
    name = extractor if isinstance(extractor, str) else "function"
    if isinstance(extractor, str) and name not in DEFAULTS:
        raise ValueError(
            f'extract: unknown extractor {name!r}; there are "sift", "aliked", "superpoint" and "alike", '
            "or pass a function from an image to its score and descriptor maps"
        )
    check_limit("extract", max_size, "max_size")
    max_size = DEFAULTS.get(name, _FUNCTION_DEFAULTS).max_size if max_size is None else int(max_size)
    if name != "sift":
        if contrast is not None:
            raise ValueError('extract: only "sift" takes a contrast')
        network = _learned(extractor, weights)
        return PreparedExtractor(
            name, network.features, max_size, network.digest, network.bytes_per_pixel, network.width
        )
    if weights is not None:
        raise ValueError('extract: "sift" takes no weights')
    if contrast is not None and not (isinstance(contrast, Real) and 0 <= contrast < math.inf):
        raise ValueError(f"extract: contrast must be finite and 0 or more, or None, not {contrast!r}")
    return PreparedExtractor(
        name, sift if contrast is None else partial(sift, contrast=float(contrast)), max_size
    )


def extract(
    image: ImageLike,
    extractor: Extractor = "sift",
    *,
    weights: str | os.PathLike[str] | None = None,
    max_keypoints: int | None = None,
    mask: ImageLike | None = None,
    contrast: float | None = None,
    max_size: int | None = None,
    device: str | Device = "auto",
) -> Features:
    """Find an image's keypoints and describe them. The same image on the same device gives the same result.

    Args:
        image: A path, a Pillow image, or an array of shape (H, W) or (H, W, C) in RGB order: uint8, uint16,
            or floats in [0, 1].
        extractor: "sift", whose descriptors are 128 wide, in the RootSIFT form; "aliked"; "superpoint"; "alike";
            or a function from an image to a score map and a descriptor map, as `DenseExtractor` describes.
        weights: A network's safetensors or .pth file, folder, or hub name. "aliked" needs none, and then downloads
            "aliked-n16". It also takes the names "aliked-t16", "aliked-n16rot" and "aliked-n32".
        max_keypoints: Keep only this many, those that score highest. None keeps all, or 4,096 for "aliked" and 5,000
            for "alike".
        mask: (H, W). Keep only keypoints whose nearest pixel is nonzero in it. Contrast is measured there too.
        contrast: For "sift": a keypoint's least contrast, as a share of the standard deviation of the image's grey.
            Lower finds more. None is 0.03.
        max_size: An image with a longer side is reduced to this first. Keypoints are in its own pixels all the same.
            None is 1,600 for "aliked", 3,200 for "superpoint" and "alike", and otherwise no limit.
        device: Where to work. "auto" is the GPU that the image is on, or else the best device.

    Returns:
        `Features`, as float32 `Array`s on that device.

    >>> y, x = np.mgrid[:64, :64]
    >>> blob = np.exp(-((x - 40) ** 2 + (y - 24) ** 2) / 50)
    >>> features = ts.vision.extract(blob, max_keypoints=1, device="cpu")
    >>> np.asarray(features.keypoints).round().tolist(), features.descriptors.shape
    ([[40.0, 24.0]], (1, 128))
    """
    prepared = prepare_extractor(extractor, weights, contrast, max_size)
    check_limit("extract", max_keypoints)
    pixels = as_pixels(image)
    return prepared(
        *placed(pixels, None if mask is None else as_mask(mask, pixels.shape), device), max_keypoints
    )
