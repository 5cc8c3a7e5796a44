"""The operators of detectors."""

from typing import Any

import numpy as np

import tensight as ts
from tensight import kernel as k
from tensight.onnx.table import Tensor, operator
from tensight.onnx.translations.indexing import within_bounds
from tensight.onnx.translations.shapes import only
from tensight.onnx.translations.windows import channels_first, channels_last
from tensight.onnx.values import device_dtype, on_device


@operator("NonMaxSuppression", static="limit iou_threshold score_threshold", half="widens", waits=True)
def suppress(
    boxes: Tensor, scores: Tensor, limit: Any = None, iou_threshold: Any = None, score_threshold: Any = None, *,
    center_point_box: int,
) -> Tensor:  # fmt: skip
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ValueError("boxes must have shape (batch, n, 4), and scores (batch, classes, n)")
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    corners = ts.concatenate([ts.minimum(first, second), ts.maximum(first, second)], -1)
    passes = ts.ones_like(scores, bool) if score_threshold is None else scores > only(score_threshold)
    candidates = np.asarray(ts.argwhere(passes))  # rows of (image, class, box), in that order
    starts, found = np.flatnonzero(np.diff(candidates[:, :2], axis=0).any(1)) + 1, [candidates[:0]]
    for group in np.split(candidates, starts) if len(candidates) else ():
        (image, label, _), own = group[0].tolist(), ts.asarray(group[:, 2], k.i32, boxes.device)
        kept = ts.nms(
            ts.take(corners[image], own, 0, mode="clip"), ts.take(scores[image, label], own, mode="clip"),
            0 if iou_threshold is None else only(iou_threshold), limit=0 if limit is None else max(only(limit), 0),
        )  # fmt: skip
        found.append(group[np.asarray(kept)])
    return ts.asarray(np.concatenate(found), device_dtype(k.i64), boxes.device)


@operator("RoiAlign", host="raw")
def roi_align(
    x: Tensor, boxes: Tensor, images: Tensor, *, mode: str, output_height: int, output_width: int, sampling_ratio: int,
    spatial_scale: float, coordinate_transformation_mode: str = "output_half_pixel",
) -> Tensor:  # fmt: skip
    boxes, images, batch = on_device(boxes), on_device(images), x.shape[0]
    if images.ndim != 1 or boxes.shape != (images.shape[0], 4):
        raise ValueError("the boxes must have shape (n, 4), and their batch indices (n,)")
    images = within_bounds(ts.where(images < 0, batch, images), batch)  # these do not count from the end
    dtype = k.register_type(boxes.dtype)
    regions = ts.concatenate([images.astype(dtype)[:, None], boxes.astype(dtype)], 1)
    result = ts.roi_align(
        channels_last(on_device(x)), regions, (output_height, output_width), spatial_scale, sampling_ratio,
        coordinate_transformation_mode == "half_pixel", mode="max" if mode == "max" else "mean", layout="channels_last",
    )  # fmt: skip
    return channels_first(result)
