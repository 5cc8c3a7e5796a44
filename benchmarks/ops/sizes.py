"""Rows in which every call has a size that the process has not seen before, as real photos and keypoints do.

Kernels are compiled on other sizes first, and the time that this took is a remark. Operands are compact views of one
allocation each, made before the clock starts.
"""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import cv2
import numpy as np

import tensight as ts
from benchmarks.machine import native_device
from benchmarks.ops import photos
from benchmarks.ops.brute_force import MatchReference
from benchmarks.ops.descriptors import Descriptors
from benchmarks.report import figure
from benchmarks.row import CannotRunError, Contest, Contestant, Device, Row, Target, require
from benchmarks.timing import device_wait, seconds_of_each

WARM_SIZES, TIMED_SIZES = 70, 200
PEER_SECONDS = 1
"""A peer that needs longer for all the sizes is timed on the first of them."""
INTERFACES = {
    "cpu": ("PyTorch", "NumPy", "ts.Array"),
    "cuda": ("PyTorch", "ts.Array"),
    "webgpu": ("ts.Array",),
}
_RATIO = 0.8

Size = tuple[int, ...]


@dataclass(frozen=True)
class Case:
    """`ours` takes the operands, and `theirs` takes the peer's module before them."""

    name: str
    ranges: tuple[range, ...]
    """One for each number of a size."""
    shapes: Callable[..., Sequence[Size | float]]
    """From a size to the operands' shapes. A float stands for itself."""
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    cuda: Target | None
    cpu: Target | None
    peer: str = "PyTorch"
    values: Callable[[], Sequence[np.ndarray]] | None = None
    """The largest operands, if they are not Gaussian."""
    check: Callable[..., None] | None = None
    """Takes our result and the operands, on the host. By default the result must be PyTorch's in float64."""

    def sizes(self, turn: int = 0) -> list[Size]:
        """The warm sizes and then the timed ones. No two turns share a size."""
        count, lengths = WARM_SIZES + TIMED_SIZES, list(map(len, self.ranges))
        drawn = np.random.default_rng(0).choice(math.prod(lengths), 3 * count, replace=False)
        places = np.transpose(np.unravel_index(drawn[turn::3], lengths))
        return [tuple(each[i] for each, i in zip(self.ranges, place, strict=True)) for place in places]

    def memory(self) -> list[np.ndarray]:
        """For each array operand, the vector that it is the start of."""
        if self.values:
            return [x.ravel() for x in self.values()]
        rng, shapes = np.random.default_rng(0), self.shapes(*(each[-1] for each in self.ranges))
        return [rng.standard_normal(math.prod(x), np.float32) for x in shapes if isinstance(x, tuple)]

    def operands(self, memory: Sequence[Any], size: Size) -> list[Any]:
        return [
            memory[i][: math.prod(shape)].reshape(shape) if isinstance(shape, tuple) else shape
            for i, shape in enumerate(self.shapes(*size))
        ]

    def verify(self, result: Any, operands: Sequence[Any]) -> None:
        if self.check:
            self.check(result, *operands)
            return
        torch = import_module("torch")
        wide = (torch.tensor(x, dtype=torch.float64) if isinstance(x, np.ndarray) else x for x in operands)
        _require_close(_on_host(result), self.theirs(torch, *wide).numpy())


def _on_host(x: Any) -> np.ndarray:
    return x.cpu().numpy() if type(x).__module__ == "torch" else np.asarray(x)


def _require_close(found: np.ndarray, expected: np.ndarray) -> None:
    require(found.shape == expected.shape, f"shape {found.shape}, not {expected.shape}")
    error = math.sqrt(np.square(found - expected).sum() / np.square(expected).sum())
    require(error <= 1e-5, f"relative error {error:.1e}")


def _planted(counts: range) -> list[np.ndarray]:
    """The partners are among the targets that every size has."""
    queries, partners = Descriptors(counts[-1], counts[0], planted=True).draw()
    others = np.random.default_rng(1).standard_normal((len(counts) - 1, 128), np.float32)
    return [queries, np.concatenate([partners, others])]


def _torch_match(torch: Any, a: Any, b: Any) -> Any:
    return import_module("benchmarks.ops.torch_search").eager_match(a, b, _RATIO)


def _check_matches(found: Any, a: np.ndarray, b: np.ndarray) -> None:
    MatchReference(a, b, "l2", _RATIO).check(_on_host(found.indices), _on_host(found.distances))


def _check_svd(found: Any, a: np.ndarray) -> None:
    u, values, vt = map(_on_host, found)
    _require_close(values, np.linalg.svd(a.astype(float), compute_uv=False))
    _require_close(u * values[:, None] @ vt, a)


def _check_keypoints(found: Any, image: np.ndarray) -> None:
    keypoints = _on_host(found.keypoints)
    strongest = cv2.KeyPoint_convert(cv2.SIFT_create(200).detect(image))
    share = np.mean([np.hypot(*(keypoints - point).T).min() <= 1.5 for point in strongest])
    require(share >= 0.6, f"only {share:.0%} of OpenCV's strongest keypoints were found")


class _Crops(Case):
    """Its operand is a copy of a photo's corner, since the start of the photo's memory would be sheared."""

    def memory(self) -> list[np.ndarray]:
        return [photos.mosaic(self.ranges[1][-1], self.ranges[0][-1])]

    def operands(self, memory: Sequence[Any], size: Size) -> list[Any]:
        corner = memory[0][: size[0], : size[1]]
        return [corner.reshape(-1).reshape(size)]  # In every library, this copies unless it is compact.


def cases(device: str) -> dict[str, Case]:
    on_cpu = device == "cpu"
    n, side = (range(300, 1201), range(40, 121)) if on_cpu else (range(1500, 4001), range(100, 301))
    channels, (depth, width) = (32, (3, 3)) if on_cpu else (64, (256, 768))
    elementwise = Target(0.6, 1), Target(0.3, 1)
    return {
        "add": Case(
            "add (n, 3)", (n,), lambda n: [(n, 3), (n, 3)],
            ts.add, lambda torch, a, b: torch.add(a, b), *elementwise,
        ),
        "multiply": Case(
            "multiply (n, 3) by a new number", (n,), lambda n: [(n, 3), 1 + n / 4096],
            ts.multiply, lambda torch, a, b: torch.mul(a, b), *elementwise,
        ),
        "sum": Case(
            "sum of each row of (n, 128)", (n,), lambda n: [(n, 128)],
            lambda x: ts.sum(x, 1), lambda torch, x: torch.sum(x, 1), Target(0.7, 1.2), Target(0.5, 1.5),
        ),
        "matmul": Case(
            f"matmul (n, {depth}) by ({depth}, {width})", (n,), lambda n: [(n, depth), (depth, width)],
            ts.matmul, lambda torch, a, b: torch.matmul(a, b), Target(0.9, 1.5), Target(0.5, 1.5),
        ),
        "match": Case(
            "match n x m x 128, half planted, mutual and ratio", (n, n), lambda n, m: [(n, 128), (m, 128)],
            lambda a, b: ts.match(a, b, ratio=_RATIO, mutual=True), _torch_match, Target(1.7, 4), Target(4, 8),
            values=partial(_planted, n), check=_check_matches,
        ),
        "attention": Case(
            "attention (1, 4, n, 64) on m keys", (n, n), lambda *counts: [(1, 4, counts[i], 64) for i in (0, 1, 1)],
            ts.attention, lambda torch, *qkv: torch.nn.functional.scaled_dot_product_attention(*qkv),
            Target(2.5, 4), Target(1.2, 2),
        ),
        "convolution": Case(
            f"3x3 convolution of (1, {channels}, h, w)", (side, side),
            lambda h, w: [(1, channels, h, w), (channels, channels, 3, 3)],
            lambda x, weight: ts.conv2d(x, weight, padding=1),
            lambda torch, x, weight: torch.conv2d(x, weight, padding=1), Target(10, 20), Target(3, 6),
        ),
        "svd": Case(
            "svd n x 3x3", (n,), lambda n: [(n, 3, 3)],
            ts.linalg.svd, lambda torch, x: torch.linalg.svd(x), Target(6, 12), None, check=_check_svd,
        ),
        "sift": _Crops(
            "SIFT of about 850x600", (range(560, 641), range(800, 901)), lambda h, w: [(h, w)],
            lambda image: ts.vision.extract(image, contrast=0.06, device=device),
            lambda cv2, image: cv2.SIFT_create().detectAndCompute(image, None), Target(90, 200), Target(4, 8),
            peer="OpenCV", check=_check_keypoints,
        ),
    }  # fmt: skip


def rows(device: Device) -> Iterator[Row]:
    for case in cases(str(device)).values():
        target = {"cuda": case.cuda, "cpu": case.cpu}.get(device.kind)
        for turn, interface in enumerate(INTERFACES[device.kind]):
            build = partial(_contest, case, case.sizes(turn), interface, device)
            yield Row(f"{case.name}, through {interface}", build, target=target, times_itself=True)


def _converted(memory: Sequence[np.ndarray], library: str, device: Device) -> list[Any]:
    if library == "ts.Array":
        return [ts.asarray(x, device=str(device)) for x in memory]
    if library != "PyTorch":
        return list(memory)
    torch = import_module("torch")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = False  # It would try every algorithm at every size.
    return [torch.from_numpy(x).to(native_device(device)) for x in memory]


def _contest(case: Case, sizes: Sequence[Size], interface: str, device: Device) -> Contest:
    try:
        torch = import_module("torch")
    except ModuleNotFoundError:
        raise CannotRunError("torch is not installed") from None
    memory, remarks = case.memory(), []

    def calls(function: Callable[..., Any], library: str, sizes: Sequence[Size]) -> list[Callable[[], Any]]:
        converted = _converted(memory, library, device)
        return [partial(function, *case.operands(converted, size)) for size in sizes]

    def ours() -> float:
        every, wait = calls(case.ours, interface, sizes), device.synchronize
        warm = seconds_of_each(every[:WARM_SIZES], wait)
        timed = seconds_of_each(every[WARM_SIZES:], wait, threaded=device.kind == "cpu")
        repeats = seconds_of_each(every[-10:] * 7, wait)
        for i in (WARM_SIZES, -1):
            case.verify(every[i](), case.operands(memory, sizes[i]))
        median = statistics.median(timed)
        parts = {
            "mean": statistics.fmean(timed),
            "repeats": statistics.median(repeats),
            f"compiling or loading over {WARM_SIZES} other sizes": max(0, sum(warm) - median * WARM_SIZES),
        }
        remarks.extend(f"{name} {figure(value, 'seconds')}" for name, value in parts.items())
        return median

    def theirs() -> float:
        native = native_device(device) if case.peer == "PyTorch" else "cpu"
        wait = (lambda: None) if native == "cpu" else device_wait(native)
        function = partial(case.theirs, torch if case.peer == "PyTorch" else cv2)
        every = calls(function, case.peer, sizes)
        with torch.inference_mode():
            seconds_of_each(every[:WARM_SIZES], wait, PEER_SECONDS / 4)
            return statistics.median(seconds_of_each(every[WARM_SIZES:], wait, PEER_SECONDS, native == "cpu"))

    peers = {case.peer: lambda: Contestant(theirs)} if native_device(device) else {}
    return Contest(Contestant(ours, lambda _: ", ".join(remarks)), peers)
