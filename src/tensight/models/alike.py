"""ALIKE's network (Zhao et al. 2022), from weights under its authors' names."""

from typing import NamedTuple

import numpy as np

from tensight.array import Array, asarray
from tensight.models.alike_head import corner_features, score_map
from tensight.nn import BatchNorm2d, Conv2d, MaxPool2d, ReLU, Sequential
from tensight.nn.weights import Weights
from tensight.ops.elementwise.api import maximum
from tensight.ops.matmul.api import matmul
from tensight.ops.shape.views import ascontiguousarray

STRIDE = 32
"""Of the coarsest level. An image's height and width must be multiples of it."""
_POOL_BEFORE_BLOCK = {2: 2, 3: 4, 4: 4}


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


class _ResidualBlock(NamedTuple):
    pool: Sequential
    branch: Sequential
    shortcut: Sequential
    to_level: Sequential
    """From the block's output to the features that it gives the head."""

    def __call__(self, x: Array) -> Array:
        pooled = self.pool(x)
        out: Array = maximum(self.branch(pooled) + self.shortcut(pooled), 0)
        return out


class Alike:
    """Four blocks, each at a lower resolution than the last. The head reads one level of features from each."""

    def __init__(self, weights: Weights) -> None:
        if "convhead1.weight" in weights:
            raise ValueError(
                'extract: "alike" takes the t, s and n models, not ALIKE-l with its two-layer head'
            )
        layers, channels = _convolutions(weights, "block1", 3)
        self._stem, self.stem_width = Sequential(*layers, ReLU()), channels
        to_finest = weights.tensor("conv1.weight", (None, channels, 1, 1))[:, :, 0, 0]
        self._blocks = []
        for number, pool in _POOL_BEFORE_BLOCK.items():
            block, inputs = f"block{number}", channels
            layers, channels = _convolutions(weights, block, inputs)
            shortcut = Conv2d(
                weights.tensor(f"{block}.downsample.weight", (channels, inputs, 1, 1)),
                weights.tensor(f"{block}.downsample.bias", (channels,)),
            )
            level = Conv2d(weights.tensor(f"conv{number}.weight", (len(to_finest), channels, 1, 1)))
            parts = ([MaxPool2d(pool)], layers, [shortcut], [level, ReLU()])
            self._blocks.append(_ResidualBlock(*(Sequential(*part) for part in parts)))
        # The head's last output is the score, and the others are the descriptor.
        head = weights.tensor("convhead2.weight", (None, 4 * len(to_finest), 1, 1))[:, :, 0, 0]
        self.descriptor_width = len(head) - 1
        self._to_finest, self._to_finest_transposed, self._to_score, self._to_descriptor = (
            np.ascontiguousarray(matrix)
            for matrix in (to_finest, to_finest.T, head[-1].reshape(4, -1), head[:-1].T)
        )

    def __call__(self, rgb: Array, size: tuple[int, ...]) -> tuple[Array, tuple[Array, ...]]:
        """The scores of the top left `size` pixels of a (3, H, W) image, and the maps for `corner_descriptors`."""
        stem = x = ascontiguousarray(self._stem(rgb))
        levels = []
        for block in self._blocks:
            x = block(x)
            levels.append(ascontiguousarray(block.to_level(x)))
        scores = score_map(stem, levels, asarray(self._to_finest), asarray(self._to_score), size)
        return scores, (stem, *levels)

    def corner_descriptors(self, maps: tuple[Array, ...], points: Array) -> Array:
        """The unnormalised descriptors of the four pixels around each of (n, 2) points, row by row: (4 n, C)."""
        features = corner_features(maps[0], maps[1:], asarray(self._to_finest_transposed), points)
        return ascontiguousarray(matmul(features, asarray(self._to_descriptor)))
