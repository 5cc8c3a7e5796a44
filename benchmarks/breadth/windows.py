"""Cases for pooling, convolution, resampling and networks of layers."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import tensight as ts
from benchmarks.breadth.case import FLOATS, Case, Draw, Operand, Operation


def _images(
    d: Draw, dtype: str, axes: int = 2, channels: int | None = None, elements: float = 0, least: int = 6
) -> tuple[Operand, str]:
    """A batch, and its layout."""
    elements, layout = elements or d.elements, d.turn(("channels_first", "channels_last"))
    channels = channels or d.pick(1, 3, *[d.between(4, min(256, elements / 200))] * 3)
    batch = d.between(1, min(32, elements / channels / 2000))
    sides = d.shape(axes, elements / channels / batch, least)
    shape = (batch, channels, *sides) if layout == "channels_first" else (batch, *sides, channels)
    first = 2 if layout == "channels_first" else 1
    x = Operand(shape, dtype, d.turn(("compact",) * 4 + ("cropped",)))
    return x.varying(*range(first, first + axes)), layout


def _in_layout(layout: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch takes channels last as a view, for which it has kernels of their own."""
    if layout == "channels_first":
        return function
    return lambda x, *rest: function(x.movedim(-1, 1), *rest).movedim(1, -1)


def _sides(x: Operand, layout: str) -> tuple[int, ...]:
    return x.shape[2:] if layout == "channels_first" else x.shape[1:-1]


def _pool(kind: str, axes: int, d: Draw) -> Case:
    # PyTorch has no 3D average of half precision on the CPU.
    dtypes = ("float32", "float64") if (kind, axes, d.device) == ("avg", 3, "cpu") else FLOATS
    x, layout = _images(d, d.turn(dtypes), axes)
    size = min(d.turn((2, 3, 3, 5) if axes == 3 else (2, 3, 3, 4, 5, 7, 11)), *_sides(x, layout))
    args, name = (size, d.pick(1, 2, size), d.pick(0, size // 2)), f"{kind}_pool{axes}d"
    ours, theirs = getattr(ts, name), getattr(functional, name)
    options = {"count_include_pad": False} if kind == "avg" else {}
    peer = _in_layout(layout, lambda x: theirs(x, *args, **options))
    return Case(
        [x], lambda x: ours(x, *args, layout=layout), peer, f"k{size} s{args[1]} p{args[2]}, {layout}"
    )


def _global_pool(d: Draw) -> Case:
    x, layout = _images(d, d.turn(FLOATS))
    axes = (2, 3) if layout == "channels_first" else (1, 2)
    return Case(
        [x._replace(values=(0, 1))],
        partial(ts.global_avg_pool, layout=layout),
        lambda x: x.mean(axes),
        layout,
    )


def _conv(d: Draw) -> Case:
    kind, dtype = (
        d.turn(("dense", "dense", "pointwise", "depthwise", "stem", "filter", "grouped")),
        d.turn(FLOATS),
    )
    most = 12 if d.size == "tiny" else 160
    inputs, outputs, groups = d.between(8, most), d.between(8, most), 1
    size, stride, dilation = d.pick(3, 3, 3, 5), d.pick(1, 1, 2), d.pick(1, 1, 1, 2)
    if kind == "pointwise":
        size = dilation = 1
    elif kind == "depthwise":
        outputs = groups = inputs
    elif kind == "stem":
        inputs, size, dilation = 3, d.pick(3, 5, 7), 1
    elif kind == "filter":
        inputs, outputs, size = 1, 1, d.between(3, 13)
    elif kind == "grouped":
        groups = d.pick(2, 4, 8)
        inputs, outputs = (-(-count // groups) * groups for count in (inputs, outputs))
    x, layout = _images(d, dtype, channels=inputs, elements=d.elements * min(1, inputs / outputs))
    options = {"stride": stride, "padding": size // 2 * dilation, "dilation": dilation, "groups": groups}
    return Case(
        [
            x,
            Operand((outputs, inputs // groups, size, size), dtype).varying(),
            Operand((outputs,), dtype).varying(),
        ],
        partial(ts.conv2d, layout=layout, **options),
        _in_layout(layout, partial(functional.conv2d, **options)),
        f"{kind} s{stride} d{dilation} g{groups}, {layout}",
        slack=4,
    )


def _resize(d: Draw) -> Case:
    mode, factor = d.turn(("bilinear", "bicubic", "bilinear", "nearest")), 2 ** d.rng.uniform(-2, 1.5)
    smooth = mode != "nearest" and factor < 1 and d.pick(True, False)
    # PyTorch resizes bytes only on the CPU, and has no antialiasing of half precision there.
    dtypes = ("float32", "float64") if smooth else FLOATS
    dtype = d.turn((*dtypes, "uint8") if d.device == "cpu" else dtypes)
    x, layout = _images(d, dtype, elements=d.elements / max(1, factor**2))
    size = tuple(max(1, round(side * factor)) for side in _sides(x, layout))
    named = "nearest-exact" if mode == "nearest" else mode
    return Case(
        [x._replace(values=(100, 140))],
        lambda x: ts.resize(x, size, mode=mode, antialias=smooth, layout=layout),
        _in_layout(layout, partial(functional.interpolate, size=size, mode=named, antialias=smooth)),
        f"to {size} {mode}{' antialias' * smooth}, {layout}",
        slack=3000 if mode == "nearest" else 10,  # PyTorch's positions are float32
    )


def _grid_sample(d: Draw) -> Case:
    mode, outside = (
        d.turn(("bilinear", "bicubic", "bilinear", "nearest")),
        d.turn(("zeros", "border", "reflection")),
    )
    x, layout = _images(d, d.turn(("float32", "float32", "float64")))
    sides = _sides(x, layout)
    points = d.pick((1, max(1, sides[0] * sides[1] // 20)), sides)
    options = {"mode": mode, "padding_mode": outside, "align_corners": False}
    return Case(
        [
            x._replace(values=(100, 140)),
            Operand((x.shape[0], *points, 2), x.dtype, values=(-0.9, 0.9)).varying(1, 2),
        ],
        partial(ts.grid_sample, layout=layout, **options),
        _in_layout(layout, partial(functional.grid_sample, **options)),
        f"{mode} {outside}, {layout}",
        slack=300 if mode == "nearest" else 10,
    )


def _roi_align(d: Draw) -> Case:
    """PyTorch itself has none, so its peer samples the same points and averages them."""
    channels, count = d.between(4, 64), d.between(2, 50)
    x = Operand((1, channels, *d.shape(2, d.elements / 8 / channels, 6)), "float32", values=(100, 140))
    sides, spans = x.shape[:1:-1], d.rng.uniform(0.3, 0.45, (count, 2))
    boxes = np.float32(np.hstack([np.zeros((count, 1)), (0.5 - spans) * sides, (0.5 + spans) * sides]))
    maps = torch.tensor(np.float32(2 * spans[:, :, None] * np.eye(2, 3)), device=d.native)

    def peer(x: torch.Tensor) -> torch.Tensor:
        grid = functional.affine_grid(maps, [count, 1, 14, 14], align_corners=False)
        samples = functional.grid_sample(
            x.expand(count, -1, -1, -1), grid, padding_mode="border", align_corners=False
        )
        return functional.avg_pool2d(samples, 2)

    def ours(x: Any) -> Any:
        return ts.roi_align(x, ts.asarray(boxes, device=ts.asarray(x).device), 7, 1.0, 2, True)

    return Case([x.varying()], ours, peer, f"{count} boxes", slack=10)


def _network(d: Draw) -> Case:
    dtype, widths = d.turn(FLOATS[:4]), [3, *sorted(d.between(8, 96) for _ in range(3))]
    x, layout = _images(d, dtype, channels=3, elements=d.elements / 8, least=16)
    torch.manual_seed(int(d.rng.integers(2**31)))
    ours, theirs = [], []
    for inputs, outputs in pairwise(widths):
        conv, norm = torch.nn.Conv2d(inputs, outputs, 3, padding=1), torch.nn.BatchNorm2d(outputs)
        theirs += [conv, norm, torch.nn.ReLU(), torch.nn.MaxPool2d(2)]
        ours += [ts.nn.Conv2d(conv.weight.detach(), conv.bias.detach(), padding=1)]
        ours += [ts.nn.BatchNorm2d(norm.running_mean, norm.running_var), ts.nn.ReLU(), ts.nn.MaxPool2d(2)]
    dense = torch.nn.Linear(widths[-1], 10)
    ours += [ts.nn.GlobalAvgPool(), ts.nn.Flatten(), ts.nn.Dense(dense.weight.detach(), dense.bias.detach())]
    network = ts.nn.Sequential(*ours, layout=layout)
    peer = torch.nn.Sequential(*theirs, torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), dense)
    peer = peer.eval().to(d.native, getattr(torch, dtype))
    return Case([x], network, _in_layout(layout, peer), f"{widths}, {layout}", slack=4)


def operations() -> Iterator[Operation]:
    for kind in ("max", "avg"):
        for axes, rows in ((2, 20), (3, 10)):
            yield Operation(f"{kind}_pool{axes}d", "pooling", rows, partial(_pool, kind, axes))
    yield Operation("global_avg_pool", "pooling", 5, _global_pool)
    yield Operation("conv2d", "convolution", 35, _conv)
    yield Operation("nn.Sequential", "convolution", 10, _network)
    yield Operation("resize", "resampling", 15, _resize)
    yield Operation("grid_sample", "resampling", 15, _grid_sample)
    yield Operation("roi_align", "resampling", 2, _roi_align)
