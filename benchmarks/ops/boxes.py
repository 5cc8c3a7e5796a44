"""Rows for `nms`, beside torchvision's and OpenCV's."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import cv2
import numpy as np

import tensight as ts
from benchmarks.machine import native_device
from benchmarks.row import Contest, Contestant, Device, Row, require
from benchmarks.timing import device_wait

_THRESHOLD = 0.5


def _contest(count: int, per_object: int, device: Device) -> Contest:
    """A detector gives several boxes around each object."""
    rng, native = np.random.default_rng(0), native_device(device)
    objects = rng.uniform((0, 0, 10, 10), (1000, 1000, 150, 150), (count // per_object, 4)).repeat(
        per_object, 0
    )
    sized = np.float32(objects + rng.normal(0, 0.1, objects.shape) * objects[:, [2, 3, 2, 3]])
    boxes = np.hstack([sized[:, :2], sized[:, :2] + sized[:, 2:]])
    scores = np.float32(rng.permutation(count) + 1) / count
    opencv = partial(cv2.dnn.NMSBoxes, sized, scores, 0, _THRESHOLD)
    expected = set(opencv().tolist())

    def check(found: Any) -> str:
        kept = found.tolist()
        # An overlap that is next to the threshold may round to its other side.
        require(len(set(kept) ^ expected) <= count // 1000, "other boxes than OpenCV's")
        return f"keeps {len(kept):,}"

    def torchvision() -> Contestant:
        import torch
        from torchvision.ops import nms

        given, wait = [torch.from_numpy(x).to(native) for x in (boxes, scores)], device_wait(native)
        return Contestant(lambda: (nms(*given, _THRESHOLD), wait())[0], check)

    ours = partial(ts.nms, *(ts.asarray(x, device=str(device)) for x in (boxes, scores)), _THRESHOLD)
    peers = {"OpenCV": partial(Contestant, opencv, check)} | ({"torchvision": torchvision} if native else {})
    return Contest(Contestant(ours, check), peers)


def rows(device: Device) -> Iterator[Row]:
    for count, per_object in (300, 10), (3000, 10), (3000, 1), (20_000, 10):
        yield Row(
            f"nms of {count:,} boxes, {per_object} for each object",
            partial(_contest, count, per_object, device),
        )
