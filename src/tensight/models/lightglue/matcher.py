"""Runs LightGlue over pairs of photos. After each layer the host reads the tokens' states and chooses the next rows."""

import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensight.array import Array, from_host
from tensight.backends import Device
from tensight.models.lightglue import int16, layers
from tensight.models.lightglue.checkpoint import Block, Checkpoint, Layer, Linear
from tensight.models.lightglue.layers import PRUNED, UNSETTLED, Tokens

Arithmetic: TypeAlias = Literal["float32", "float16", "int16"]

MOST_KEYPOINTS = 16_384
"""Of one photo. The assignment holds two tables of all the similarities, which then take 2 GiB."""
_LEAST_SCORE = 0.1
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

    def block(x: Block) -> Block:
        return Block(
            linear(x.from_token),
            linear(x.from_message),
            from_host(x.norm, device, copy=True),
            linear(x.to_token),
        )

    return Checkpoint(
        checkpoint.embedding and linear(checkpoint.embedding),
        from_host(checkpoint.frequencies, device, copy=True),
        tuple(
            Layer(block(x.within), block(x.across), linear(x.to_state), linear(x.to_descriptor))
            for x in checkpoint.layers
        ),
    )


def _capacity(count: int) -> int:
    return max(_LEAST_CAPACITY, -(-count // _CAPACITY_STEP) * _CAPACITY_STEP)


class _Batch(NamedTuple):
    """The pairs that are under way. `sources` and `keypoints` list their tokens, photo after photo."""

    pairs: NDArray[np.intp]
    counts: NDArray[np.intp]
    """(pairs, 2): the tokens that each photo has left."""
    sources: NDArray[np.intp]
    """Each token's row in the last step's results."""
    keypoints: NDArray[np.int32]
    """Each token's number in its photo."""

    def only(self, chosen: NDArray[np.bool_]) -> "_Batch":
        if chosen.all():
            return self
        tokens = np.repeat(chosen, self.counts.sum(axis=1))
        return _Batch(self.pairs[chosen], self.counts[chosen], self.sources[tokens], self.keypoints[tokens])


class _Rows(NamedTuple):
    """A batch as `layers` takes it."""

    rows: Array
    split: int | None
    places: NDArray[np.intp]
    """Where each of the batch's tokens is among the rows."""


class LightGlue:
    """The network on one device.

    Args:
        arithmetic: Of the products. By default, the device's fastest.
        is_batched: Whether pairs share launches. By default only on tensor cores, since one pair fills any other
            device, and the padding's mask would slow it.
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
            firsts, counts = spans[pairs, :, 0], spans[pairs, :, 1]
            keypoints = np.concatenate([np.arange(count, dtype=np.int32) for count in counts.ravel()])
            batch = _Batch(pairs, counts, keypoints + np.repeat(firsts.ravel(), counts.ravel()), keypoints)
            # Results are read last, so that the device does not wait meanwhile.
            for depth, done, best in list(
                self._run(Tokens(descriptors, positions), batch, spans[:, :, 1].sum(axis=1))
            ):
                for pair, matches in zip(done.pairs, _mutual(done, *map(np.asarray, best)), strict=True):
                    found[pair] = PairMatches(*matches, depth)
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

    def _laid_out(self, batch: _Batch) -> _Rows:
        if not self.is_batched:
            rows = from_host(batch.sources.astype(np.int32)[None], self.device, copy=True)
            return _Rows(rows, int(batch.counts[0, 0]), np.arange(len(batch.sources)))
        counts, capacity = batch.counts.ravel(), _capacity(int(batch.counts.max()))
        gaps = np.arange(len(counts)) * capacity - (counts.cumsum() - counts)
        places = np.arange(len(batch.sources)) + np.repeat(gaps, counts)
        padded = np.full(len(counts) * capacity, -1, np.int32)
        padded[places] = batch.sources
        return _Rows(from_host(padded.reshape(-1, 2 * capacity), self.device, copy=True), None, places)

    def _run(self, given: Tokens, batch: _Batch, totals: NDArray[Any]) -> Iterator[Any]:
        """As pairs leave: how many layers they took, their batch, and the results of `layers.assign`."""
        (embedding, frequencies, stack), dtype = (
            self._weights,
            "float16" if self.arithmetic == "float16" else "float32",
        )
        rows, _, places = self._laid_out(batch)
        tokens, batch = layers.embed(given, rows, embedding, dtype), batch._replace(sources=places)
        for number, layer in enumerate(stack):
            rows, split, places = self._laid_out(batch)
            confidence = 0.8 + 0.1 * math.exp(-4 * number / len(stack))
            tokens, logits, on_device = layers.run_layer(
                tokens, rows, split, layer, frequencies, math.log(confidence / (1 - confidence))
            )
            batch, counts = batch._replace(sources=places), batch.counts.ravel()
            states, starts = np.asarray(on_device)[places], counts.cumsum() - counts
            unsettled = np.add.reduceat(states == UNSETTLED, starts[::2], dtype=np.int32)
            is_done = (1 - unsettled / totals[batch.pairs] > _SETTLED_SHARE) | (number == len(stack) - 1)
            if is_done.any():
                rows, split, _ = self._laid_out(done := batch.only(is_done))
                yield number + 1, done, layers.assign(tokens.values, logits, rows, split, layer.to_descriptor)
            kept = states != PRUNED
            left = np.add.reduceat(kept, starts, dtype=np.intp).reshape(-1, 2)
            batch = _Batch(batch.pairs, left, places[kept], batch.keypoints[kept]).only(
                ~is_done & left.all(axis=1)
            )
            if not len(batch.pairs):
                return


def _mutual(
    batch: _Batch, forward: NDArray[np.int32], scores: NDArray[np.float32], backward: NDArray[np.int32]
) -> Iterator[tuple[NDArray[np.int32], NDArray[np.float32]]]:
    """For each pair, the keypoints that are each other's best and score enough, and their scores."""
    start = 0
    for (count, other_count), partners, own_scores, returns in zip(
        batch.counts, forward, scores, backward, strict=True
    ):
        first = np.flatnonzero(own_scores[:count] > _LEAST_SCORE)
        first = first[returns[partners[first]] == first]
        yield (
            batch.keypoints[np.stack([start + first, start + count + partners[first]], 1)],
            own_scores[first],
        )
        start += count + other_count
