"""Non-maximum suppression. The device compares boxes a block at a time, and the host makes the greedy choice."""

from typing import Any

import numpy as np

import tensight as ts
from tensight import kernel as k
from tensight import symbolic
from tensight.array import Array
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.routines.base import arrays, routine

_BLOCK = 1024  # boxes


@routine
def _overlaps(boxes: Array, labels: Array, rows: Array, columns: Array, threshold: Array) -> Any:
    """Whether box `rows[i]` would suppress box `columns[j]`."""
    a, b = (
        ts.take(boxes, rows, 0, mode="clip").T[:, :, None],
        ts.take(boxes, columns, 0, mode="clip").T.copy(),
    )
    width, height = (ts.maximum(ts.minimum(a[n + 2], b[n + 2]) - ts.maximum(a[n], b[n]), 0) for n in (0, 1))
    common, areas = width * height, [(box[2] - box[0]) * (box[3] - box[1]) for box in (a, b)]
    is_alike = ts.take(labels, rows, mode="clip")[:, None] == ts.take(labels, columns, mode="clip")
    return (common / (areas[0] + areas[1] - common) > threshold) & is_alike


def _greedy(overlaps: Any, most: int) -> list[int]:
    """The boxes that no earlier kept one suppresses. Each row of the matrix becomes the bits of one integer."""
    rows, removed, kept = np.packbits(overlaps, axis=1, bitorder="little"), 0, list[int]()
    for number in range(len(rows)):
        if not removed >> number & 1 and len(kept) < most:
            kept.append(number)
            removed |= int.from_bytes(rows[number], "little")
    return kept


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
    given: list[Any] = [ts.stop_gradient(x) for x in (boxes, scores)]
    (corners, ranks, *classes), restore = arrays("nms", *given, *([] if labels is None else [labels]))
    if corners.shape[1:] != (4,) or any(x.shape != corners.shape[:1] for x in (ranks, *classes)):
        shapes = ", ".join(str(x.shape) for x in (corners, ranks, *classes))
        raise ValueError(f"nms: boxes must have shape (n, 4), and scores and labels (n,), not {shapes}")
    if not k.is_float(corners.dtype):
        raise TypeError(f"nms: boxes must hold floats, not {corners.dtype}")
    most = corners.shape[0] if limit is None else symbolic.index(limit)
    if most < 0 or np.isnan(iou_threshold):
        raise ValueError(
            f"nms: limit must be 0 or more and iou_threshold a number, not {limit} and {iou_threshold}"
        )
    device, corners = corners.device, corners.astype(k.register_type(corners.dtype), copy=False)
    groups = classes[0] if classes else ts.zeros(corners.shape[0], k.i32, device=device)
    threshold = ts.full((), iou_threshold, corners.dtype, device=device)

    def overlaps(rows: Any, columns: Any) -> Any:
        down, across = (ts.asarray(x, k.i32, device) for x in (rows, columns))
        return _overlaps(corners, groups, down, across, threshold)

    order = np.asarray(ts.argsort(ranks, descending=True))
    kept = order[:0]
    for first in range(0, len(order), _BLOCK):
        if len(kept) == most:
            break
        block = order[first : first + _BLOCK]
        if len(kept):
            block = block[~np.asarray(ts.any(overlaps(kept, block), 0))]
        kept = np.append(kept, block[_greedy(np.asarray(overlaps(block, block)), most - len(kept))])
    result: ArrayT = restore(ts.asarray(kept, device=device))
    return result
