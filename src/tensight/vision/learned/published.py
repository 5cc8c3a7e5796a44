"""The published networks as extractors, with their authors' rules for keypoints and descriptors."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensight.array import Array
from tensight.models import alike, aliked
from tensight.models.alike import Alike
from tensight.models.aliked import Aliked
from tensight.models.superpoint import CELL, SuperPoint
from tensight.nn.hub import HubFile, fetch
from tensight.nn.weights import Weights, WeightsSource
from tensight.ops.elementwise.api import clip, maximum, where
from tensight.vision.keypoints import Features, no_features
from tensight.vision.learned.loading import loaded
from tensight.vision.learned.pipeline import LearnedExtractor
from tensight.vision.learned.sample import ImageToMap, sample_corners, sample_map
from tensight.vision.learned.select import KeypointRules
from tensight.vision.planes import as_planes
from tensight.vision.sift.contrast import measure_contrast

_SUPERPOINT_RULES = KeypointRules(radius=4, threshold=0.005, border_before=4, border_after=4)
_ALIKE_RULES = KeypointRules(
    radius=2, threshold=0.2, border_before=3, border_after=2, temperature=0.1, default_limit=5000
)
_ALIKED_RULES = KeypointRules(
    radius=2,
    threshold=0.2,
    border_before=2,
    border_after=2,
    temperature=0.1,
    default_limit=4096,
    is_strict=True,
)
# Standard deviations of the grey, with white at 1. Ordinary photos have more than the first. Nothing is stretched
# further than the second would be, so that rounding does not become texture.
_LEAST_DEVIATION, _FINEST_DEVIATION = 0.1, 0.002
_STRETCHED_DEVIATIONS = 4  # on each side of the mean


def _stretched(planes: Array, measured: Array) -> Any:
    """ALIKED finds little in a dim or flat image, so that is given `_LEAST_DEVIATION`, and moved toward mid-grey.

    Outliers keep their own contrast, so they neither saturate nor swamp their surroundings.
    """
    mean, deviation = measured[1], measured[2]
    gain, reach = _LEAST_DEVIATION / maximum(deviation, _FINEST_DEVIATION), _STRETCHED_DEVIATIONS * deviation
    change = (gain - 1) * (clip(planes - mean, -reach, reach) + (0.5 - mean) / gain)
    return where(gain > 1, planes + change, planes)


class _PublishedExtractor(LearnedExtractor):
    def __init__(self, rules: KeypointRules, weights: Weights, network: SuperPoint | Alike | Aliked) -> None:
        super().__init__(rules)
        self.digest, self.width = weights.digest(), network.descriptor_width
        self.bytes_per_pixel = 4 * network.stem_width


class SuperPointExtractor(_PublishedExtractor):
    def __init__(self, weights: Weights) -> None:
        self._network = SuperPoint(weights)
        super().__init__(_SUPERPOINT_RULES, weights, self._network)

    def features(self, image: Array, mask: Array | None, limit: int | None) -> Features:
        if min(image.shape[:2]) < CELL:
            return no_features(self.width, image.device)
        return super().features(image, mask, limit)

    def maps(self, image: Array, mask: Array | None) -> tuple[Array, tuple[Array, ...]]:
        scores, descriptors = self._network(as_planes(image, 1))
        return scores, (descriptors,)

    def describe(self, maps: tuple[Array, ...], points: Array, size: tuple[int, ...]) -> Array:
        # The authors' mapping, which the weights were tuned with. It is close to the cells' centres.
        y_scale, x_scale = ((pixels / CELL - 1) / (pixels - 4.5) for pixels in size)
        return sample_map(maps[0], points, ImageToMap(x_scale, -3.5 * x_scale, y_scale, -3.5 * y_scale))


class AlikeExtractor(_PublishedExtractor):
    def __init__(self, weights: Weights) -> None:
        self._network = Alike(weights)
        super().__init__(_ALIKE_RULES, weights, self._network)

    def maps(self, image: Array, mask: Array | None) -> tuple[Array, tuple[Array, ...]]:
        return self._network(as_planes(image, 3, alike.STRIDE), image.shape[:2])

    def describe(self, maps: tuple[Array, ...], points: Array, size: tuple[int, ...]) -> Array:
        return sample_corners(self._network.corner_descriptors(maps, points), points)


class AlikedExtractor(_PublishedExtractor):
    def __init__(self, weights: Weights) -> None:
        self._network = Aliked(weights)
        super().__init__(_ALIKED_RULES, weights, self._network)

    def maps(self, image: Array, mask: Array | None) -> tuple[Array, tuple[Array, ...]]:
        planes = as_planes(image, 3, aliked.STRIDE, centred=True)
        return self._network(_stretched(planes, measure_contrast(image, mask)), image.shape[:2])

    def describe(self, maps: tuple[Array, ...], points: Array, size: tuple[int, ...]) -> Array:
        return self._network.describe(maps, points, size)


_EXTRACTORS: dict[str, Callable[[Weights], LearnedExtractor]] = {
    "aliked": AlikedExtractor,
    "superpoint": SuperPointExtractor,
    "alike": AlikeExtractor,
}
_WHERE_TO_GET_WEIGHTS = {
    "superpoint": 'a file, a folder or a hub name such as "magic-leap-community/superpoint" (non-commercial use)',
    "alike": "a file such as alike-n.pth from the authors' repository, Shiaoming/ALIKE",
}


_ALIKED_DIGESTS = {
    "aliked-t16": None,
    "aliked-n16": "5be8704840ed662d9d8c561bf7279c222092674e7eb05fd0feab94899e9d82f2",
    "aliked-n16rot": "ddf3abbf38e86f6a74540d214e1a9712c54b2d8551abc864542199f2347d7332",
    "aliked-n32": None,
}
ALIKED_FILES = {
    name: HubFile("kornia/aliked", f"{name}.pth", digest) for name, digest in _ALIKED_DIGESTS.items()
}


def load_extractor(name: str, weights: WeightsSource | None) -> LearnedExtractor:
    if name == "aliked" and (weights is None or (isinstance(weights, str) and weights in ALIKED_FILES)):
        weights = fetch(ALIKED_FILES[weights or "aliked-n16"], "weights")
    elif name == "aliked" and re.fullmatch(r"[\w-]+", str(weights)) and not Path(str(weights)).exists():
        raise FileNotFoundError(
            f"there are no weights at {weights}, and the published ones are {', '.join(ALIKED_FILES)}"
        )
    if weights is None:
        raise ValueError(f'extract: "{name}" needs weights: {_WHERE_TO_GET_WEIGHTS[name]}')
    return loaded(_EXTRACTORS[name], weights, "extract: weights")
