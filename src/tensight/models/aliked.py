"""ALIKED's network (Zhao et al. 2023), from weights under its authors' names."""

from typing import NamedTuple

import numpy as np

from tensight import symbolic
from tensight.array import Array, asarray
from tensight.models.aliked_head import SELU_ALPHA, SELU_SCALE, Levels, sample_features, score_features
from tensight.nn import BatchNorm2d, Conv2d, Dense
from tensight.nn.weights import Weights
from tensight.ops.elementwise.api import clip, exp, minimum, sigmoid, where
from tensight.ops.pool.api import avg_pool2d
from tensight.ops.reduction.normalization import normalize
from tensight.ops.resample import resize
from tensight.ops.shape.padding import pad
from tensight.ops.shape.views import ascontiguousarray
from tensight.routines.deformable import deform_conv2d

STRIDE = 32
"""Of the coarsest level. An image is padded to a multiple of it."""
_POOL_BEFORE_BLOCK = {2: 2, 3: 4, 4: 4}
_DEFORMABLE_BLOCKS = (3, 4)
_PATCH = 3  # the side of the patch from which a keypoint's sampling offsets are predicted


def _selu(x: Array) -> Array:
    out: Array = SELU_SCALE * where(x > 0, x, SELU_ALPHA * (exp(minimum(x, 0)) - 1))
    return out


def _limited(offsets: Array, size: tuple[int, ...]) -> Array:
    """Offsets, clipped to a quarter of the longer side of the map that they move in."""
    reach = symbolic.max(*size) / 4
    out: Array = clip(offsets, -reach, reach)
    return out


class _NormalisedConv:
    """A 3x3 convolution, which may be deformable, and its batch norm."""

    def __init__(self, weights: Weights, block: int, number: int, inputs: int) -> None:
        name, self._to_offsets = f"block{block}.conv{number}", None
        if block in _DEFORMABLE_BLOCKS:
            offsets = weights.tensor(f"{name}.offset_conv.weight", (18, inputs, 3, 3))
            self._to_offsets = Conv2d(offsets, weights.tensor(f"{name}.offset_conv.bias", (18,)), padding=1)
            name += ".regular_conv"
        self._filters = weights.tensor(f"{name}.weight", (None, inputs, 3, 3))
        self._plain, self.outputs = Conv2d(self._filters, padding=1), len(self._filters)
        parts = ("running_mean", "running_var", "weight", "bias")
        self._norm = BatchNorm2d(
            *(weights.tensor(f"block{block}.bn{number}.{part}", (self.outputs,)) for part in parts)
        )

    def __call__(self, x: Array) -> Array:
        if self._to_offsets is None:
            return self._norm(self._plain(x))
        offsets = _limited(self._to_offsets(x), x.shape[1:])
        return self._norm(deform_conv2d(x[None], offsets[None], asarray(self._filters), padding=1)[0])


class _ResidualBlock(NamedTuple):
    pool: int
    first: _NormalisedConv
    second: _NormalisedConv
    shortcut: Conv2d
    to_level: Conv2d
    """From the block's output to the features that it gives the heads."""
    to_score: Conv2d
    """This level's share of the score head's first layer."""

    def __call__(self, x: Array) -> Array:
        pooled = avg_pool2d(x, self.pool)
        return _selu(self.second(_selu(self.first(pooled))) + self.shortcut(pooled))


def _margins(size: tuple[int, ...]) -> list[tuple[int, int]]:
    """The padding before and after the rows, and the columns, that centres an image in whole strides."""
    return [(-length % STRIDE // 2, (-length % STRIDE + 1) // 2) for length in size]


class Aliked:
    """Four blocks, each at a lower resolution than the last. Both heads read one level of features from each."""

    def __init__(self, weights: Weights) -> None:
        first = _NormalisedConv(weights, 1, 1, 3)
        self._stem = first, _NormalisedConv(weights, 1, 2, first.outputs)
        channels = self._stem[1].outputs
        self.stem_width = channels
        self._to_finest = weights.tensor("conv1.weight", (None, channels, 1, 1))[:, :, 0, 0].T.copy()
        share = self._to_finest.shape[1]
        self.descriptor_width = width = 4 * share
        to_score = np.split(weights.tensor("score_head.0.weight", (8, width, 1, 1)), 4, axis=1)
        self._finest_to_score = to_score[0][:, :, 0, 0].T.copy()
        self._blocks = []
        for number, pool in _POOL_BEFORE_BLOCK.items():
            first = _NormalisedConv(weights, number, 1, channels)
            second = _NormalisedConv(weights, number, 2, first.outputs)
            shortcut = Conv2d(
                weights.tensor(f"block{number}.downsample.weight", (second.outputs, channels, 1, 1)),
                weights.tensor(f"block{number}.downsample.bias", (second.outputs,)),
            )
            channels = second.outputs
            to_level = Conv2d(weights.tensor(f"conv{number}.weight", (share, channels, 1, 1)))
            self._blocks.append(
                _ResidualBlock(pool, first, second, shortcut, to_level, Conv2d(to_score[number - 1]))
            )
        self._score_layers = [
            Conv2d(weights.tensor(f"score_head.{number}.weight", (outputs, inputs, 3, 3)), padding=1)
            for number, inputs, outputs in ((2, 8, 4), (4, 4, 4), (6, 4, 1))
        ]
        self._read_descriptor_head(weights, width)

    def _read_descriptor_head(self, weights: Weights, width: int) -> None:
        blend = weights.tensor("desc_head.agg_weights", (None, width, width))
        moves, name = 2 * len(blend), "desc_head.offset_conv"
        from_patch = weights.tensor(f"{name}.0.weight", (moves, width, _PATCH, _PATCH)).transpose(0, 2, 3, 1)
        self._from_patch = Dense(from_patch.reshape(moves, -1), weights.tensor(f"{name}.0.bias", (moves,)))
        # The authors give every sample's x and then every y. Here each sample's two are neighbours.
        order = np.arange(moves).reshape(2, -1).T.ravel()
        self._to_moves = Dense(
            weights.tensor(f"{name}.2.weight", (moves, moves, 1, 1))[order, :, 0, 0],
            weights.tensor(f"{name}.2.bias", (moves,))[order],
        )
        self._per_sample = Dense(weights.tensor("desc_head.sf_conv.weight", (width, width, 1, 1))[:, :, 0, 0])
        self._blend = Dense(blend.reshape(-1, width).T)

    def __call__(self, rgb: Array) -> tuple[Array, Levels]:
        """The contiguous (H, W) scores of a (3, H, W) image, and the levels for `describe`."""
        (height, width), margins = rgb.shape[1:], _margins(rgb.shape[1:])
        x = pad(rgb, [(0, 0), *margins], "edge")
        for layer in self._stem:
            x = _selu(layer(x))
        stem, coarse, terms = ascontiguousarray(x), [], []
        for block in self._blocks:
            x = block(x)
            level = _selu(block.to_level(x))
            coarse.append(ascontiguousarray(level.transpose(1, 2, 0)))
            term = resize(block.to_score(level), (level.shape[1], stem.shape[2]), align_corners=True)
            terms.append(ascontiguousarray(term))
        x = score_features(stem, terms, asarray(self._to_finest), asarray(self._finest_to_score))
        for layer in self._score_layers[:-1]:
            x = _selu(layer(x))
        (top, _), (left, _) = margins
        logits = self._score_layers[-1](x)[0, top : top + height, left : left + width]
        return ascontiguousarray(sigmoid(logits)), (stem, *coarse)

    def describe(self, levels: Levels, points: Array, size: tuple[int, ...]) -> Array:
        """The unit descriptors of (n, 2) points in an image of this height and width."""
        count, to_finest = points.shape[0], asarray(self._to_finest)
        patches = sample_features(levels, to_finest, points, None, size, _PATCH)
        moves = _limited(self._to_moves(_selu(self._from_patch(patches.reshape(count, -1)))), size)
        samples = sample_features(levels, to_finest, points, ascontiguousarray(moves), size, _PATCH)
        return ascontiguousarray(normalize(self._blend(_selu(self._per_sample(samples)).reshape(count, -1))))
