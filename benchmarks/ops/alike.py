"""Rows for ALIKE-n from an image to descriptors, against the same model in PyTorch and ONNX Runtime.

Every contestant starts from a uint8 image on its device. The peers compute the whole descriptor map, as the
authors' code does, but normalise it only at the pixels that are sampled.
"""

import io
import os
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from safetensors.numpy import load_file

import tensight as ts
from benchmarks.machine import core_count, native_device
from benchmarks.ops import photos
from benchmarks.row import CannotRunError, Contest, Contestant, Device, Row, Target, require
from benchmarks.timing import device_wait


def rows(device: Device) -> Iterator[Row]:
    target = None if device.kind == "webgpu" else Target(2, 5)
    yield Row("ALIKE-n, 640x480", partial(_contest, 640, 480, device), target=target)
    if device.kind != "cpu":
        yield Row("ALIKE-n, 1600x1080", partial(_contest, 1600, 1080, device))


def _weights_path() -> Path:
    path = Path(os.environ.get("TENSIGHT_TEST_DATA", "")) / "models" / "alike-n.safetensors"
    if not path.is_file():
        raise CannotRunError("TENSIGHT_TEST_DATA does not name a folder with models/alike-n.safetensors")
    return path


def _network(weights: dict[str, Any], image: Any) -> tuple[Any, Any]:
    """Scores (1, 1, H, W) and descriptors (C, H, W) of a uint8 (H, W, 3)."""
    import torch
    from torch.nn import functional

    def convolved(x: Any, block: int, number: int) -> Any:
        x = functional.conv2d(x, weights[f"block{block}.conv{number}.weight"], padding=1)
        parts = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(weights[f"block{block}.bn{number}.{part}"] for part in parts))

    height, width = map(int, image.shape[:2])
    x = functional.pad(image.permute(2, 0, 1)[None].float() / 255, (0, -width % 32, 0, -height % 32))
    x = convolved(convolved(x, 1, 1).relu(), 1, 2).relu()
    levels = [functional.conv2d(x, weights["conv1.weight"]).relu()]
    size = tuple(map(int, x.shape[2:]))
    for block, pool in ((2, 2), (3, 4), (4, 4)):
        x = functional.max_pool2d(x, pool)
        skip = functional.conv2d(x, *(weights[f"block{block}.downsample.{p}"] for p in ("weight", "bias")))
        x = (convolved(convolved(x, block, 1).relu(), block, 2) + skip).relu()
        level = functional.conv2d(x, weights[f"conv{block}.weight"]).relu()
        levels.append(functional.interpolate(level, size, mode="bilinear", align_corners=True))
    head = functional.conv2d(torch.cat(levels, 1), weights["convhead2.weight"])[..., :height, :width]
    return head[:, -1:].sigmoid(), head[0, :-1]


def _dense(weights: dict[str, Any], image: Any) -> tuple[Any, Any, Any]:
    """All the work whose shapes are fixed: scores, the scores of the peaks alone, and descriptors."""
    from torch.nn import functional

    widest = partial(functional.max_pool2d, kernel_size=5, stride=1, padding=2)
    scores, descriptors = _network(weights, image)
    kept = scores == widest(scores)
    for _ in range(2):
        near = widest(kept.float()) > 0
        left = scores.masked_fill(near, 0)
        kept = kept | ((left == widest(left)) & ~near)
    return scores[0, 0], (scores * kept.float())[0, 0], descriptors


def _sparse(scores: Any, peaks: Any, descriptors: Any) -> tuple[Any, Any, Any]:
    import torch
    from torch.nn import functional

    y, x = ((peaks[3:-2, 3:-2] > 0.2).nonzero() + 3).T
    if len(x) > 5000:
        best = scores[y, x].topk(5000).indices
        y, x = y[best], x[best]
    cells = torch.arange(25, device=x.device)
    dy, dx = cells // 5 - 2, cells % 5 - 2
    shares = (scores[y[:, None] + dy, x[:, None] + dx] / 0.1).softmax(1)
    points = torch.stack([x, y], 1) + shares @ torch.stack([dx, dy], 1).float()
    around = points.long()[:, None] + torch.stack([cells[:4] % 2, cells[:4] // 2], 1)
    shares, (x, y) = (1 - (around - points[:, None]).abs()).prod(2), around.unbind(2)
    blended = (functional.normalize(descriptors[:, y, x], dim=0) * shares).sum(2)
    return points, (scores[y, x] * shares).sum(1), functional.normalize(blended.T)


def _torch_dense(native: str) -> Callable[[Any], Any]:
    import torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    tensors = load_file(_weights_path())
    return partial(_dense, {name: torch.from_numpy(value).to(native) for name, value in tensors.items()})


def _compiled_dense(native: str) -> Callable[[Any], Any]:
    import torch

    torch.compiler.reset()
    return torch.compile(_torch_dense(native), dynamic=False)


def _onnx_dense(pixels: np.ndarray, native: str) -> Callable[[Any], Any]:
    import onnxruntime
    import torch

    dense = _torch_dense(native)

    class Model(torch.nn.Module):
        def forward(self, image: Any) -> Any:
            return dense(image)

    model, options = io.BytesIO(), onnxruntime.SessionOptions()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Model(), (torch.from_numpy(pixels),), model, input_names=["image"], dynamo=False)
    options.intra_op_num_threads = core_count()
    session = onnxruntime.InferenceSession(model.getvalue(), options, ["CPUExecutionProvider"])
    return lambda image: map(torch.from_numpy, session.run(None, {"image": image.numpy()}))


def _contest(width: int, height: int, device: Device) -> Contest:
    photo = cv2.imread(str(photos.sample_path("motorcycle_left.png")))[..., ::-1]
    pixels = np.pad(photo, ((0, height), (0, width), (0, 0)), mode="symmetric")[:height, :width].copy()
    image, native = ts.asarray(pixels, device=str(device)), native_device(device)
    ours = partial(ts.vision.extract, image, "alike", weights=_weights_path(), device=str(device))

    @cache
    def reference() -> list[np.ndarray]:
        try:
            import torch
        except ModuleNotFoundError:
            raise CannotRunError("torch is not installed") from None
        place = native or "cpu"
        return [x.cpu().numpy() for x in _sparse(*_torch_dense(place)(torch.from_numpy(pixels).to(place)))]

    def check(found: Any) -> str:
        points, _, descriptors = (np.asarray(x.to("cpu")) for x in found[:3])
        expected_points, _, expected = reference()
        gaps = np.linalg.norm(expected_points[:, None] - points, axis=2)
        near = gaps.min(axis=1) < 0.05
        require(near.mean() >= 0.99, f"only {near.mean():.1%} of PyTorch's keypoints were found")
        cosines = (descriptors[gaps.argmin(axis=1)] * expected).sum(axis=1)[near]
        require(cosines.min() > 0.9999, f"a descriptor's cosine with PyTorch's is {cosines.min():.5f}")
        return f"{len(points):,} keypoints"

    def peer(build: Callable[[str], Callable[[Any], Any]]) -> Contestant:
        import torch

        dense, tensor = build(native), torch.from_numpy(pixels).to(native)
        wait = (lambda: None) if native == "cpu" else device_wait(native)

        @torch.inference_mode()
        def call() -> Any:
            found = _sparse(*dense(tensor))
            wait()
            return found

        return Contestant(call, check)

    builders = {"PyTorch": _torch_dense}
    if native == "cpu":
        builders["ONNX Runtime"] = partial(_onnx_dense, pixels)
    else:
        builders["torch.compile"] = _compiled_dense
    peers = {name: partial(peer, build) for name, build in builders.items() if native}
    return Contest(Contestant(ours, check), peers)
