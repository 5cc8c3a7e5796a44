"""Runs LightGlue over pairs of photos. After each layer the host reads a few counts, and sees which pairs are done."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensight.array import Array, from_host
from tensight.backends import Device
from tensight.models.lightglue import int16, layers
from tensight.models.lightglue.checkpoint import Block, Checkpoint, Layer, Linear
from tensight.models.lightglue.layers import Tokens
from tensight.models.lightglue.rows import Batch

Arithmetic: TypeAlias = Literal["float32", "float16", "int16"]

MOST_KEYPOINTS = 16_384
"""Of one photo. The assignment holds two tables of all the similarities, which then take 2 GiB."""
_SETTLED_SHARE = 0.95  # of a pair's keypoints, above which it needs no more layers
_BATCH_TOKENS = 1 << 17
_BATCH_SIMILARITIES = 1 << 27
# Attention takes other tiles for fewer keys than this, and so would sum them in another order.
_LEAST_CAPACITY = 512
_CAPACITY_STEP = 64


class PairMatches(NamedTuple):
    indices: NDArray[np.int32]
    """(m, 2), in the order of the first photo's keypoints."""
    scores: NDArray[np.float32]
    layers: int
    """How many the pair went through."""


def normalised(keypoints: NDArray[np.float32], size: tuple[float, float]) -> NDArray[np.float32]:
    """Positions as the network takes them, from pixels in an image of this width and height."""
    half = np.array(size, np.float32) / 2
    return np.asarray((keypoints - half) / half.max(), np.float32)


def fastest_arithmetic(device: Device) -> Arithmetic:
    return "float16" if device.tensor_cores else "int16" if device.target.pair_dot else "float32"


def _on_device(checkpoint: Checkpoint, device: Device, arithmetic: Arithmetic) -> Checkpoint:
    dtype = np.float16 if arithmetic == "float16" else np.float32

    def linear(layer: Linear) -> Linear:
        weight, bias = (from_host(np.array(part, dtype, order="C"), device, copy=True) for part in layer)
        is_packed = arithmetic == "int16" and weight.shape[1] % int16.INPUT_MULTIPLE == 0
        return Linear(int16.as_panels(weight) if is_packed else weight, bias)

    def exact(values: NDArray[np.float32]) -> Array:
        return from_host(values, device, copy=True)

    def block(x: Block) -> Block:
        return Block(linear(x.from_token), linear(x.from_message), exact(x.norm), linear(x.to_token))

    def layer(x: Layer) -> Layer:
        return Layer(
            block(x.within),
            block(x.across),
            linear(x.to_state),
            linear(x.to_descriptor),
            exact(x.least_settled),
        )

    embedding, frequencies, stack = checkpoint
    return Checkpoint(embedding and linear(embedding), exact(frequencies), tuple(map(layer, stack)))


def _capacity(count: int) -> int:
    return max(_LEAST_CAPACITY, -(-count // _CAPACITY_STEP) * _CAPACITY_STEP)


class LightGlue:
    """The network on one device.

    Args:
        arithmetic: Of the products. By default, the device's fastest.
        is_batched: Whether pairs share launches. By default only on tensor cores, since one pair fills any other
            device, and padding would slow it.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: Device,
        arithmetic: Arithmetic | None = None,
        is_batched: bool | None = None,
    ) -> None:
        self.device, self.arithmetic = device, arithmetic or fastest_arithmetic(device)
        self.is_batched = self.arithmetic == "float16" if is_batched is None else is_batched
        self._weights = _on_device(checkpoint, device, self.arithmetic)

    def match(self, descriptors: Array, positions: Array, spans: NDArray[Any]) -> list[PairMatches]:
        """The matches of each pair of photos. A pair's do not depend on the others.

        Args:
            descriptors, positions: A row for each keypoint of all the photos. The positions are `normalised`.
            spans: (pairs, 2, 2): for each of a pair's photos, its first row and its number of rows.
        """
        found = [PairMatches(np.empty((0, 2), np.int32), np.empty(0, np.float32), 0)] * len(spans)
        for pairs in self._batches(spans[:, :, 1]):
            # Results are read last, so that the device does not wait meanwhile.
            for depth, done, table in list(self._run(Tokens(descriptors, positions), pairs, spans[pairs])):
                for pair, rows in zip(done, np.asarray(table), strict=True):
                    rows = rows.compress(rows[:, 0] >= 0, axis=0)
                    indices = rows[:, :2] - spans[pair, :, 0].astype(np.int32)
                    found[pair] = PairMatches(indices, rows[:, 2].copy().view(np.float32), depth)
        return found

    def _batches(self, counts: NDArray[Any]) -> Iterator[NDArray[np.intp]]:
        """The pairs whose photos both have keypoints. Those of like size go together, which saves padding."""
        sizes = counts.max(axis=1)
        waiting = np.argsort(-sizes, kind="stable")
        waiting = waiting[counts[waiting].all(axis=1)]
        while len(waiting):
            capacity = _capacity(int(sizes[waiting[0]]))
            fitting = min(_BATCH_TOKENS // (2 * capacity), _BATCH_SIMILARITIES // capacity**2)
            pairs, waiting = np.split(waiting, [max(1, fitting) if self.is_batched else 1])
            yield pairs

    def _laid_out(self, firsts: NDArray[Any], counts: NDArray[Any]) -> Batch:
        """The batch whose photos have these (pairs, 2) first rows and numbers of rows."""
        spans = np.empty((*counts.shape, 2), np.int32)
        spans[..., 0], spans[..., 1] = firsts, counts
        sizes = [_capacity(int(counts.max()))] * 2 if self.is_batched else counts[0].tolist()
        return Batch(from_host(spans, self.device, copy=True), (sizes[0], sizes[1]), self.is_batched)

    def _run(
        self, tokens: Tokens, pairs: NDArray[np.intp], spans: NDArray[Any]
    ) -> Iterator[tuple[int, NDArray[np.intp], Array]]:
        """As some of the `pairs` leave: how many layers they took, their numbers, and the result of `layers.assign`."""
        (embedding, frequencies, stack), firsts, counts = self._weights, spans[..., 0], spans[..., 1]
        totals = counts.sum(axis=1)
        for depth, layer in enumerate(stack, start=1):
            batch = self._laid_out(firsts, counts)
            tokens, tallies = layers.run_layer(
                tokens, batch, layer, frequencies, embedding if depth == 1 else None
            )
            firsts = np.arange(len(pairs))[:, None] * sum(batch.sizes) + (0, batch.sizes[0])
            kept, unsettled = np.asarray(tallies).transpose(2, 0, 1)
            is_done = (1 - unsettled.sum(axis=1) / totals > _SETTLED_SHARE) | (depth == len(stack))
            if is_done.any():
                done = self._laid_out(firsts[is_done], counts[is_done])
                yield depth, pairs[is_done], layers.assign(tokens, done, layer.to_descriptor)
            goes_on = ~is_done & kept.all(axis=1)
            if not goes_on.any():
                return
            pairs, firsts, counts, totals = pairs[goes_on], firsts[goes_on], kept[goes_on], totals[goes_on]
