"""LightGlue as a matcher of `Features`."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensight.array import Array, from_host
from tensight.backends import Device
from tensight.models.lightglue.checkpoint import read_checkpoint
from tensight.models.lightglue.matcher import MOST_KEYPOINTS, LightGlue, PairMatches, normalised
from tensight.nn.hub import HubFile, fetch
from tensight.nn.weights import Weights, WeightsSource
from tensight.ops.elementwise.api import sqrt
from tensight.ops.indexing import take
from tensight.ops.shape.joining import concatenate
from tensight.transforms.compile import compile
from tensight.vision.keypoints import Features
from tensight.vision.learned.loading import loaded
from tensight.vision.turning import turned_back

LIGHTGLUE_FILES = {
    "aliked": HubFile(
        "kornia/lightglue", "aliked_lightglue.pth", "d975e965b105311a6143194852297dff4f02aea5cc2e10cecfed966ca0e22503"
    ),
    "superpoint": HubFile("kornia/lightglue", "superpoint_lightglue.pth", None),
}  # fmt: skip
"""By the extractor that each was trained for."""


@compile(dynamic=True)
def _distances(descriptors: Array, rows: Array) -> Any:
    first, second = take(descriptors, rows, axis=0, mode="clip")
    return sqrt(((first - second) ** 2).sum(axis=1))


def upright_positions(points: NDArray[Any], size: tuple[int, int], turns: int) -> NDArray[np.float32]:
    """LightGlue's input: the points in the photo as the extractor saw it, after so many quarter turns."""
    return normalised(turned_back(points, size, -turns % 4), size[::-1] if turns % 2 else size)


class LightGlueMatcher:
    """One set of weights, which go to each device when it first needs them."""

    def __init__(self, weights: Weights) -> None:
        self._weights, self._checkpoint = weights, read_checkpoint(weights)
        self._networks: dict[Device, LightGlue] = {}
        first = self._checkpoint.embedding or self._checkpoint.layers[0].to_descriptor
        self._width: int = first.weight.shape[1]

    @cached_property
    def digest(self) -> str:
        return self._weights.digest()

    def check(self, operation: str, width: int, keypoints: int) -> None:
        """Refuse descriptors of this width, or a photo with so many keypoints, if the network cannot take them."""
        if width != self._width:
            raise ValueError(
                f"{operation}: LightGlue's weights are for descriptors of {self._width} numbers, but the "
                f"extractor's have {width}"
            )
        if keypoints > MOST_KEYPOINTS:
            raise ValueError(
                f"{operation}: LightGlue takes at most {MOST_KEYPOINTS:,} keypoints of a photo, not {keypoints:,}; "
                "set max_keypoints"
            )

    def on(self, device: Device) -> LightGlue:
        if device not in self._networks:
            self._networks[device] = LightGlue(self._checkpoint, device)
        return self._networks[device]

    def match(
        self, pair: tuple[Features, Features], keypoints: list[NDArray[np.float32]]
    ) -> tuple[PairMatches, NDArray[np.float32]]:
        """The matches, and the distances between their descriptors. `keypoints` are the features', on the host."""
        positions = []
        for features, points in zip(pair, keypoints, strict=True):
            self.check("match_features", features.descriptors.shape[1], len(points))
            if features.image_size is None:
                raise ValueError(
                    "match_features: LightGlue needs each image's size; for features that `extract` did not make, "
                    "pass features._replace(image_size=(width, height))"
                )
            positions.append(upright_positions(points, features.image_size, features.quarter_turns))
        descriptors: Array = concatenate([features.descriptors for features in pair])
        device, (count, other_count) = descriptors.device, map(len, keypoints)
        spans = np.array([[[0, count], [count, other_count]]])
        (found,) = self.on(device).match(descriptors, from_host(np.concatenate(positions), device), spans)
        if not len(found.indices):
            return found, np.empty(0, np.float32)
        rows = np.array((found.indices + spans[0, :, 0]).T, np.int32, order="C")
        return found, np.asarray(_distances(descriptors, from_host(rows, device)))


def load_lightglue(operation: str, extractor: str | None, weights: WeightsSource | None) -> LightGlueMatcher:
    """`extractor` is None for features of unknown origin, and "function" for a user's own."""
    if extractor not in LIGHTGLUE_FILES and (weights is None or extractor not in (None, "function")):
        given = "features of unknown origin" if extractor is None else f'those of "{extractor}"'
        raise ValueError(
            f'{operation}: LightGlue has weights for the features of "aliked" and "superpoint", not for {given}'
        )
    source = fetch(LIGHTGLUE_FILES[str(extractor)], "matcher_weights") if weights is None else weights
    return loaded(LightGlueMatcher, source, f"{operation}: matcher_weights")
