"""The published networks as extractors, with their authors' rules for keypoints and descriptors.

Each is loaded once for as long as its files stay the same.
"""

import os
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from tensight.array import Array
from tensight.models.alike import STRIDE, Alike
from tensight.models.aliked import Aliked
from tensight.models.superpoint import CELL, SuperPoint
from tensight.nn.weights import Weights, load_weights
from tensight.vision.keypoints import Features, no_features
from tensight.vision.learned.pipeline import LearnedExtractor
from tensight.vision.learned.sample import ImageToMap, sample_corners, sample_map
from tensight.vision.learned.select import KeypointRules
from tensight.vision.planes import as_planes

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


class SuperPointExtractor(LearnedExtractor):
    def __init__(self, weights: Weights) -> None:
        super().__init__(_SUPERPOINT_RULES)
        self._network = SuperPoint(weights)

    def features(self, image: Array, mask: Array | None, limit: int | None) -> Features:
        if min(image.shape[:2]) < CELL:
            return no_features(self._network.descriptor_width, image.device)
        return super().features(image, mask, limit)

    def maps(self, image: Array) -> tuple[Array, tuple[Array, ...]]:
        scores, descriptors = self._network(as_planes(image, 1))
        return scores, (descriptors,)

    def describe(self, maps: tuple[Array, ...], points: Array, size: tuple[int, ...]) -> Array:
        # The authors' mapping, which the weights were tuned with. It is close to the cells' centres.
        y_scale, x_scale = ((pixels / CELL - 1) / (pixels - 4.5) for pixels in size)
        return sample_map(maps[0], points, ImageToMap(x_scale, -3.5 * x_scale, y_scale, -3.5 * y_scale))


class AlikeExtractor(LearnedExtractor):
    def __init__(self, weights: Weights) -> None:
        super().__init__(_ALIKE_RULES)
        self._network = Alike(weights)

    def maps(self, image: Array) -> tuple[Array, tuple[Array, ...]]:
        return self._network(as_planes(image, 3, STRIDE), image.shape[:2])

    def describe(self, maps: tuple[Array, ...], points: Array, size: tuple[int, ...]) -> Array:
        return sample_corners(self._network.corner_descriptors(maps, points), points)


class AlikedExtractor(LearnedExtractor):
    def __init__(self, weights: Weights) -> None:
        super().__init__(_ALIKED_RULES)
        self._network = Aliked(weights)

    def maps(self, image: Array) -> tuple[Array, tuple[Array, ...]]:
        return self._network(as_planes(image, 3))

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


def _file_stamps(source: str) -> tuple[tuple[int, ...], ...]:
    """A value that changes when a file, or one in a folder, is written or replaced. It is empty for a hub name."""
    path = Path(source).expanduser()
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    stats = (file.stat() for file in files if file.is_file())
    return tuple((stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats)


@lru_cache(maxsize=4)
def _load(name: str, source: str, stamps: object) -> LearnedExtractor:
    """`stamps` is only part of the cache's key."""
    return _EXTRACTORS[name](load_weights(source))


def load_extractor(name: str, weights: str | os.PathLike[str] | None) -> LearnedExtractor:
    if weights is None:
        raise ValueError(f'extract: "{name}" needs weights: {_WHERE_TO_GET_WEIGHTS[name]}')
    if not isinstance(weights, str | os.PathLike):
        raise TypeError(f"extract: weights must be a path or a hub name, not {type(weights).__name__}")
    source = os.fspath(weights)
    return _load(name, source, _file_stamps(source))
