"""Non-maximum suppression, a block of boxes at a time, from the best down.

One launch compares the block's boxes with one another and with those kept so far. Then one subgroup makes the greedy
choice among them. A word has a bit for each of as many boxes as a subgroup has lanes.
"""

from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

import tensight as ts
from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.rounding import ceil_div
from tensight.array import Array, empty, launch
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.graph import Primitive, differentiable, operation
from tensight.routines.base import arrays

_WORDS = 32  # in a block


class _Selection(NamedTuple):
    """`block` holds indices of boxes. `found` has the count of the kept boxes, and then their indices."""

    boxes: Any
    labels: Any
    block: Any
    found: Any


def _box(selection: _Selection, index: k.Value) -> list[Any]:
    """Its four coordinates, and its label if there is one."""
    labels = selection.labels
    return [*selection.boxes.load_wide(4 * index, 4), None if labels is None else labels[index]]


def _overlap(a: list[Any], b: list[Any], threshold: k.Value) -> k.Value:
    width, height = (k.maximum(k.minimum(a[n + 2], b[n + 2]) - k.maximum(a[n], b[n]), 0) for n in (0, 1))
    # Rounded products, so that the ratio is the same whichever box comes first.
    common, area_a, area_b = map(
        k.optimization_barrier, (width * height, *((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b)))
    )
    ratio = common / (area_a + area_b - common)
    is_large = (ratio > threshold) & ~k.is_nan(ratio)
    return is_large if a[4] is None else is_large & (a[4] == b[4])


@k.kernel()
def _compare_boxes(
    bits: k.Ref, selection: _Selection, size: k.Value, thresholds: k.Ref, *, lanes: int
) -> None:
    """Row `word` of `bits` gets, for each box of the block, which better boxes of that word overlap it.

    Row `_WORDS + word` gets whether any of a share of the kept boxes does.
    """
    (number, word), threshold = k.position(), thresholds[0]
    own, better, is_hit = _box(selection, selection.block[number]), k.var(0, k.i32), k.var(False)
    for other in k.loop(word * lanes, k.minimum((word + 1) * lanes, size)):
        suppresses = _overlap(own, _box(selection, selection.block[other]), threshold) & (other < number)
        better.set(better | suppresses.to(k.i32) << (other - word * lanes).to(k.i32))
    for other in k.loop(word, selection.found[0].to(k.i32), _WORDS):
        is_hit.set(is_hit | _overlap(own, _box(selection, selection.found[1 + other]), threshold))
    bits[word * _WORDS * lanes + number] = better
    bits[(_WORDS + word) * _WORDS * lanes + number] = is_hit.to(k.i32)


@k.kernel(subgroup=True)
def _choose_boxes(selection: _Selection, bits: k.Ref, size: k.Value) -> None:
    """Each lane has a box of the current word. Its loads are unrolled, so that they are all in flight together."""
    lane, lanes, count = k.position()[0], k.target().lanes, k.var(selection.found[0].to(k.i32))
    chosen, pitch = k.local(_WORDS, k.i32), _WORDS * lanes
    chosen.store_wide(0, [0] * _WORDS)
    for word in k.loop(0, ceil_div(size, lanes)):
        exists = (number := word * lanes + lane) < size
        rows = [bits.load(row * pitch + number, exists) for row in range(2 * _WORDS)]
        hits = [*(row & chosen[n] for n, row in enumerate(rows[:_WORDS])), *rows[_WORDS:]]
        is_free = exists & (reduce(k.Value.__or__, hits) == 0)
        # A box depends only on better ones, so each round settles at least one more, and mostly a few settle all.
        better = bits.load(word * pitch + number, exists)
        kept, before = k.var(k.subgroup.ballot(is_free)), k.var(0, k.i32)
        with k.while_(lambda: kept != before):  # noqa: B023 (it is called at once)
            before.set(kept)
            kept.set(k.subgroup.ballot(is_free & (better & kept == 0)))
        chosen[word] = kept
        index, is_kept = selection.block.load(number, exists), kept >> lane.to(k.i32) & 1 != 0
        count.set(count + k.subgroup.pack(selection.found, 1 + count, index, is_kept))
    with k.subgroup.once():
        selection.found[0] = count


@partial(Primitive, writes=True)
def _keep_from_block(found: Array, block: Array, boxes: Array, labels: Any, threshold: Array) -> None:
    selection, lanes = _Selection(boxes, labels, block, found), boxes.device.target.lanes
    bits = empty((2 * _WORDS, _WORDS * lanes), k.i32, boxes.device)
    launch(_compare_boxes, (block.size, _WORDS), bits, selection, block.size, threshold, lanes=lanes)
    launch(_choose_boxes, 1, selection, bits, block.size)


@operation
def _keep_from_first_block(boxes: Array, scores: Array, labels: Any, threshold: float) -> Any:
    """Returns what `_keep_from_block` takes, with all the boxes' order for a block. Most calls need no more."""
    order, device, dtype = ts.argsort(scores, descending=True), boxes.device, k.register_type(boxes.dtype)
    found = ts.zeros(order.size + 1, order.dtype, device=device)
    given = (
        ts.ascontiguousarray(boxes, dtype),
        None if labels is None else ts.ascontiguousarray(labels),
        ts.full((), threshold, dtype, device=device),
    )
    if order.size:
        _keep_from_block(found, order[: _WORDS * device.target.lanes], *given)
    return found, order, *given


@differentiable
def nms(
    boxes: ArrayT | HostData,
    scores: ArrayLike,
    iou_threshold: float,
    *,
    labels: ArrayLike | None = None,
    limit: int | None = None,
) -> ArrayT:
    """Non-maximum suppression, as torchvision's: keep each box that no better kept box overlaps too much.

    It waits for the device, so it cannot be compiled.

    Args:
        boxes: Floats of shape (n, 4), each (x1, y1, x2, y2) with x1 <= x2 and y1 <= y2.
        scores: Shape (n,). Of equal scores, the earlier box is the better.
        iou_threshold: A box is dropped if its intersection over union with a kept one is more than this.
        labels: Integers of shape (n,), such as classes. Only boxes with the same label suppress each other.
        limit: Stop once so many are kept.

    Returns:
        The indices of the kept boxes, the best first: int64, or int32 on a device without it.

    >>> ts.nms([[0.0, 0, 10, 10], [1, 1, 10, 10], [20, 20, 30, 30]], [0.5, 0.9, 0.1], 0.5)
    array([1, 2])
    """
    (corners, ranks, *classes), restore = arrays("nms", boxes, scores, *([] if labels is None else [labels]))
    if corners.shape[1:] != (4,) or any(x.shape != corners.shape[:1] for x in (ranks, *classes)):
        shapes = ", ".join(str(x.shape) for x in (corners, ranks, *classes))
        raise ValueError(f"nms: boxes must have shape (n, 4), and scores and labels (n,), not {shapes}")
    if not k.is_float(corners.dtype):
        raise TypeError(f"nms: boxes must hold floats, not {corners.dtype}")
    most = corners.shape[0] if limit is None else symbolic.index(limit)
    if most < 0 or iou_threshold is None or np.isnan(threshold := float(iou_threshold)):
        raise ValueError(
            f"nms: limit must be 0 or more and iou_threshold a number, not {limit} and {iou_threshold}"
        )
    found, order, *rest = _keep_from_first_block(corners, ranks, classes[0] if classes else None, threshold)
    step = _WORDS * order.device.target.lanes
    for first in range(step, order.size, step):
        if first >= most and int(found[0]) >= most:
            break
        _keep_from_block(found, order[first : first + step], *rest)
    result: ArrayT = restore(found[1 : 1 + min(int(found[0]), most)].copy())
    return result
