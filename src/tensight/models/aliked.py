"""ALIKED's network (Zhao et al. 2023), from weights under its authors' names."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensight import symbolic
from tensight.array import Array, asarray
from tensight.models.aliked_head import SELU_ALPHA, SELU_SCALE, Levels, sample_features, score_features
from tensight.nn import BatchNorm2d, Conv2d, Dense
from tensight.nn.weights import Weights
from tensight.ops.elementwise.api import clip, exp, minimum, sigmoid, where
from tensight.ops.pool.api import avg_pool2d
from tensight.ops.reduction.normalization import normalize
from tensight.ops.resample import resize
from tensight.ops.shape.views import ascontiguousarray
from tensight.routines.deformable import deformed

STRIDE = 32
"""Of the coarsest level. An image's height and width must be multiples of it."""
_POOL_BEFORE_BLOCK = {2: 2, 3: 4, 4: 4}
_DEFORMABLE_BLOCKS = (3, 4)
_LAYOUTS: dict[int, Any] = {1: "channels_first", 2: "channels_first", 3: "channels_last", 4: "channels_last"}
"""Of each block. A deformable one reads whole pixels."""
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
        mean, variance, gain, bias = (
            weights.tensor(f"block{block}.bn{number}.{part}", (self.outputs,)) for part in parts
        )
        self._norm = BatchNorm2d(mean, variance, gain, bias)

    def __call__(self, x: Array) -> Array:
        """`x` has its channels last if the convolution is deformable, and otherwise first."""
        if self._to_offsets is None:
            return self._norm(self._plain(x))
        offsets = _limited(self._to_offsets(x, layout="channels_last"), x.shape[:2])
        x, offsets = (each.transpose(2, 0, 1)[None] for each in (x, offsets))
        sums: Array = deformed(x, offsets, asarray(self._filters), [(1, 1, 1)] * 2)[0].transpose(1, 2, 0)
        return self._norm(sums, layout="channels_last")


def _in_a_row(layers: Sequence[Callable[[Array], Array]], x: Array) -> Array:
    """Convolutions, with a SELU between each two."""
    for layer in layers[:-1]:
        x = _selu(layer(x))
    return layers[-1](x)


class _ResidualBlock:
    def __init__(self, weights: Weights, number: int, inputs: int) -> None:
        self._number, self._first = number, _NormalisedConv(weights, number, 1, inputs)
        self._second = _NormalisedConv(weights, number, 2, self._first.outputs)
        self.outputs, name = self._second.outputs, f"block{number}.downsample"
        filters = weights.tensor(f"{name}.weight", (self.outputs, inputs, 1, 1))
        self._shortcut = Conv2d(filters, weights.tensor(f"{name}.bias", (self.outputs,)))

    def __call__(self, x: Array, layout: Any) -> Array:
        pooled = avg_pool2d(x, _POOL_BEFORE_BLOCK[self._number], layout=_LAYOUTS[self._number - 1])
        if _LAYOUTS[self._number - 1] != layout:
            pooled = ascontiguousarray(pooled.transpose(1, 2, 0))
        return ascontiguousarray(
            _selu(self._second(_selu(self._first(pooled))) + self._shortcut(pooled, layout=layout))
        )


class _Level:
    """From a block's output to its level (h, w, C), and the level's term of the score head's first layer."""

    def __init__(self, to_level: NDArray[np.float32], to_score: NDArray[np.float32]) -> None:
        self._to_level, self._to_score = Dense(to_level[:, :, 0, 0]), Dense(to_score[:, :, 0, 0])

    def __call__(self, x: Array, layout: Any) -> Any:
        pixels = ascontiguousarray(x.transpose(1, 2, 0)) if layout == "channels_first" else x
        level = _selu(self._to_level(pixels))
        return level, ascontiguousarray(self._to_score(level).transpose(2, 0, 1))


class Aliked:
    """Four blocks, each at a lower resolution than the last. Both heads read one level of features from each."""

    def __init__(self, weights: Weights) -> None:
        first = _NormalisedConv(weights, 1, 1, 3)
        second = _NormalisedConv(weights, 1, 2, first.outputs)
        self._stem, self.stem_width = [first, second], second.outputs
        to_finest = weights.tensor("conv1.weight", (None, second.outputs, 1, 1))
        self.descriptor_width = width = 4 * len(to_finest)
        to_score = np.split(weights.tensor("score_head.0.weight", (8, width, 1, 1)), 4, axis=1)
        self._to_finest, self._finest_to_score = (x[:, :, 0, 0].T.copy() for x in (to_finest, to_score[0]))
        self._blocks, channels = [], second.outputs
        for number in _POOL_BEFORE_BLOCK:
            channels = (block := _ResidualBlock(weights, number, channels)).outputs
            to_level = weights.tensor(f"conv{number}.weight", (len(to_finest), channels, 1, 1))
            self._blocks.append((block, _Level(to_level, to_score[number - 1])))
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

    def __call__(self, rgb: Array, size: tuple[int, ...]) -> tuple[Array, Levels]:
        """The contiguous scores of the middle `size` pixels of a (3, H, W) image, and its levels."""
        stem = x = ascontiguousarray(_selu(_in_a_row(self._stem, rgb)))
        parts = []
        for number, (block, to_level) in enumerate(self._blocks, start=2):
            x = block(x, layout=_LAYOUTS[number])
            parts.append(to_level(x, layout=_LAYOUTS[number]))
        coarse, terms = zip(*parts, strict=True)
        return self._scores(stem, terms, size), (stem, *coarse)

    def _scores(self, stem: Array, terms: tuple[Array, ...], size: tuple[int, ...]) -> Array:
        wide = [ascontiguousarray(resize(x, (x.shape[1], stem.shape[2]), align_corners=True)) for x in terms]
        logits = _in_a_row(
            self._score_layers,
            score_features(stem, wide, asarray(self._to_finest), asarray(self._finest_to_score)),
        )
        top, left = ((padded - length) // 2 for padded, length in zip(stem.shape[1:], size, strict=True))
        scores: Array = sigmoid(logits[0, top : top + size[0], left : left + size[1]])
        return ascontiguousarray(scores)

    def describe(self, levels: Levels, points: Array, size: tuple[int, ...]) -> Array:
        """The unit descriptors of (n, 2) points in an image of this height and width."""
        count, to_finest = points.shape[0], asarray(self._to_finest)
        patches = sample_features(levels, to_finest, points, None, size, _PATCH)
        moves = _limited(self._to_moves(_selu(self._from_patch(patches.reshape(count, -1)))), size)
        samples = sample_features(levels, to_finest, points, ascontiguousarray(moves), size, _PATCH)
        blended: Array = self._blend(_selu(self._per_sample(samples)).reshape(count, -1))
        return ascontiguousarray(normalize(blended))
