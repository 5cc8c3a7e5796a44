"""ALIKE (Zhao et al. 2022): its weights, and the backbone that gives its four levels."""

from typing import NamedTuple

import numpy as np

from tensight.algorithms.copy import contiguous
from tensight.array import Array, asarray
from tensight.nn import BatchNorm2d, Conv2d, MaxPool2d, ReLU, Sequential
from tensight.nn.weights import Weights
from tensight.ops.elementwise.api import maximum
from tensight.ops.matmul.api import matmul
from tensight.vision.learned.alike_head import corner_features, score_map
from tensight.vision.learned.pipeline import LearnedExtractor
from tensight.vision.learned.sample import sample_corners
from tensight.vision.learned.select import Selection
from tensight.vision.planes import as_planes

_SELECTION = Selection(radius=2, threshold=0.2, border_before=3, border_after=2, temperature=0.1, most=5000)
_POOLS = {2: 2, 3: 4, 4: 4}  # before each block
_COARSEST = 32


def _convolutions(weights: Weights, block: str, inputs: int) -> tuple[list[Conv2d | BatchNorm2d | ReLU], int]:
    """A block's layers up to its second batch norm, and how many channels they give."""
    layers: list[Conv2d | BatchNorm2d | ReLU] = []
    for number in (1, 2):
        filters = weights.tensor(f"{block}.conv{number}.weight", (None, inputs, 3, 3))
        inputs = len(filters)
        mean, variance, gain, bias = (
            weights.tensor(f"{block}.bn{number}.{part}", (inputs,))
            for part in ("running_mean", "running_var", "weight", "bias")
        )
        layers += [Conv2d(filters, padding=1), BatchNorm2d(mean, variance, gain, bias), ReLU()]
    return layers[:-1], inputs


class _Block(NamedTuple):
    pool: Sequential
    branch: Sequential
    shortcut: Sequential
    to_level: Sequential

    def __call__(self, x: Array) -> Array:
        pooled = self.pool(x)
        out: Array = maximum(self.branch(pooled) + self.shortcut(pooled), 0)
        return out


class Alike(LearnedExtractor):
    def __init__(self, weights: Weights) -> None:
        super().__init__(_SELECTION)
        if "convhead1.weight" in weights:
            raise ValueError(
                'extract: "alike" takes the t, s and n models, not ALIKE-l with its two-layer head'
            )
        layers, channels = _convolutions(weights, "block1", 3)
        self._stem = Sequential(*layers, ReLU())
        finest = weights.tensor("conv1.weight", (None, channels, 1, 1))[:, :, 0, 0]
        self._blocks = []
        for number, pool in _POOLS.items():
            block, inputs = f"block{number}", channels
            layers, channels = _convolutions(weights, block, inputs)
            shortcut = Conv2d(
                weights.tensor(f"{block}.downsample.weight", (channels, inputs, 1, 1)),
                weights.tensor(f"{block}.downsample.bias", (channels,)),
            )
            level = Conv2d(weights.tensor(f"conv{number}.weight", (len(finest), channels, 1, 1)))
            parts = ([MaxPool2d(pool)], layers, [shortcut], [level, ReLU()])
            self._blocks.append(_Block(*(Sequential(*part) for part in parts)))
        head = weights.tensor("convhead2.weight", (None, 4 * len(finest), 1, 1))[:, :, 0, 0]
        self._finest, self._finest_by_input, self._to_score, self._to_descriptor = (
            np.ascontiguousarray(matrix)
            for matrix in (finest, finest.T, head[-1].reshape(4, -1), head[:-1].T)
        )

    def maps(self, image: Array) -> tuple[Array, tuple[Array, ...]]:
        stem = x = contiguous(self._stem(as_planes(image, 3, _COARSEST)))
        levels = []
        for block in self._blocks:
            x = block(x)
            levels.append(contiguous(block.to_level(x)))
        scores = score_map(stem, levels, asarray(self._finest), asarray(self._to_score), image.shape[:2])
        return scores, (stem, *levels)

    def describe(self, maps: tuple[Array, ...], points: Array, size: tuple[int, ...]) -> Array:
        features = corner_features(maps[0], maps[1:], asarray(self._finest_by_input), points)
        return sample_corners(contiguous(matmul(features, asarray(self._to_descriptor))), points)
