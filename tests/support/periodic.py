"""Each family of operation on an input that repeats along its first axis, so that the result repeats too.

The CPU's result for three periods then gives every element of the result for any number of them. A period has a
factor of 7, so an index that wraps at a power of two lands on other values.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import tensight as ts
from tensight.algorithms.windows import check_window
from tensight.ops.pool.gradient import pool_gradient

PERIOD = 14
LAST = {"layout": "channels_last"}


def draw(shape, dtype):
    rng = np.random.default_rng(0)
    return (rng.normal(size=shape) if dtype[0] == "f" else rng.integers(-100, 100, shape)).astype(dtype)


def beside(x, *shape):
    """A second operand."""
    scale = 1 / math.sqrt(math.prod(shape) / min(shape[0], shape[-1])) if x.dtype.kind == "f" else 1
    return ts.asarray(draw(shape, x.dtype.str[1:]) * scale, x.dtype, device=x.device)


class Case(NamedTuple):
    name: str
    dtype: str
    item: tuple[int, ...]
    """The input's shape after its first axis."""
    function: Callable
    """Gives an array, or a tuple of them, whose first axis goes with the input's."""
    growth: float = 1
    """How many times as large as the input the array is that should pass the limit."""
    tolerance: float = 0

    def period(self):
        return draw((PERIOD, *self.item), self.dtype)

    def periods_past(self, elements):
        """Enough that a hundredth of the array lies beyond."""
        return max(3, math.ceil(1.01 * elements / (self.growth * PERIOD * math.prod(self.item))) + 1)

    def run(self, x):
        found = self.function(x)
        return list(found) if isinstance(found, tuple) else [found]

    def check(self, found, periods, xp=np):
        """`found` is what `run` gave, as arrays of the library `xp`."""
        three, four = (self.run(ts.asarray(np.concatenate([self.period()] * n))) for n in (3, 4))
        for out, small, longer in zip(found, map(np.asarray, three), four, strict=True):
            step = len(longer) - len(small)
            assert out.shape == (len(small) + (periods - 3) * step, *small.shape[1:])
            scale = float(np.abs(small).max()) if small.dtype.kind == "f" else 0
            allowed, end = (
                scale * max(self.tolerance, _ROUNDING.get(small.dtype.name, 0)),
                (periods - 1) * step,
            )
            _compare(xp, out[:step], small[:step], allowed, 0)
            _compare(xp, out[end:], small[2 * step :], allowed, end)
            many = step * max(1, (1 << 27) // small[:step].size)
            for start in range(step, end, many):
                part = out[start : min(start + many, end)].reshape(-1, step, *small.shape[1:])
                _compare(xp, part, small[step : 2 * step], allowed, start)


_ROUNDING = {"float16": 3e-3, "float32": 1e-5}


def all_true(flags):
    """CuPy ships this reduction built, and would take seconds to compile `all`."""
    return bool(flags.view("u1").min())


def _compare(xp, found, expected, allowed, start):
    expected = xp.asarray(expected)
    right = abs(found - expected) <= allowed if allowed else found == expected
    assert all_true(right), (
        f"{int((~right).sum())} wrong, the first {int(right.argmin())} elements after row {start}"
    )


def _take_rows(x):
    return ts.take(x, ts.arange(len(x) - 1, -1, -1, "i4", device=x.device), 0, mode="clip")


def _take_columns(x):
    return ts.take(x, ts.asarray(np.arange(x.shape[1], dtype="i4")[::-1], device=x.device), 1)


def _backward(kind):
    def gradient(x):
        window = check_window("pool", 2, 3, 2, 1, 1, False)
        return pool_gradient("pool", x[..., ::2, ::2], x, window, kind, "channels_first")

    return gradient


def _convolve(*weight, **options):
    return lambda x: ts.conv2d(x, beside(x, *weight), **options)


def _tall(function):
    """Of one image, given and returned as (height, width, channels)."""
    return lambda x: function(x[None])[0]


def _planar(function):
    """Of one plane."""
    return lambda x: function(x[None, None])[0, 0]


def _sample(x):
    return ts.grid_sample(
        x, ts.broadcast_to(ts.asarray(draw((9, 9, 2), "f4"), device=x.device), (len(x), 9, 9, 2))
    )


def _attend(x, **options):
    return ts.attention(x, x, x, **options)


def _factorise(x):
    u, values, vt = ts.linalg.svd(x)
    return values, abs(u[:, :, 0]), abs(vt[:, 0])


def _long_attention(x):
    keys = beside(x, 1, 40, x.shape[-1])
    return ts.attention(x[None], keys, keys)[0]


# fmt: off
CASES = [
    Case("add", "i1", (), lambda x: x + x),
    Case("add-broadcast", "i1", (61,), lambda x: x + x[:, :1]),
    Case("add-outer", "i1", (1,), lambda x: x + beside(x, 1, 1001), 1001),
    Case("where-strided", "f2", (3, 35), lambda x: ts.where(x > 0, x[:, ::-1], x[..., ::-1])),
    Case("copy-reversed", "i1", (), lambda x: x[::-1].copy()),
    Case("astype", "i1", (33,), lambda x: x.astype("f2")),
    Case("transpose", "i1", (1031,), lambda x: ts.ascontiguousarray(x.T).T),
    Case("transpose-narrow", "i1", (3,), lambda x: ts.ascontiguousarray(x.T).T),
    Case("transpose-batch", "f2", (37, 65), lambda x: ts.ascontiguousarray(x.mT)),
    Case("max-short-rows", "i1", (3,), lambda x: x.max(1)),
    Case("sum-rows", "f2", (1001,), lambda x: x.sum(1)),
    Case("mean-columns", "f2", (33, 65), lambda x: x.mean(1)),
    Case("mean-of-planes", "f2", (2,), lambda x: ts.ascontiguousarray(x.T).mean(0)),
    Case("argmax-of-planes", "i1", (9,), lambda x: ts.ascontiguousarray(x.T).argmax(0).astype("i1")),
    Case("argmax-rows", "i1", (129,), lambda x: x.argmax(1).astype("i2")),
    Case("cumsum-rows", "i1", (1001,), lambda x: ts.cumsum(x, 1, "i1")),
    Case("cumsum-columns", "i1", (33, 65), lambda x: ts.cumsum(x, 1, "i1")),
    Case("take-rows", "i1", (129,), _take_rows),
    Case("take-columns", "i1", (129,), _take_columns),
    Case("pad", "i1", (129,), lambda x: ts.pad(x, 2)),
    Case("pad-reflect", "i1", (129,), lambda x: ts.pad(x, 2, "reflect")),
    Case("concatenate", "i1", (65,), lambda x: ts.concatenate([x, x[:, ::-1]], 1), 2),
    Case("top_k", "i1", (301,), lambda x: (lambda top: (top[0], top[1].astype("i2")))(ts.top_k(x, 3))),
    Case("softmax", "f2", (301,), ts.softmax),
    Case("softmax-columns", "f2", (9, 65), lambda x: ts.softmax(x, 1)),
    Case("softmax-long", "f2", (20_001,), ts.softmax),
    Case("layer_norm", "f2", (384,), lambda x: ts.layer_norm(x, x[0], x[1])),
    Case("normalize", "f2", (5,), ts.normalize),
    Case("matmul-half", "f2", (64,), lambda x: x @ beside(x, 64, 72)),
    Case("matmul-half-epilogue", "f2", (64,), lambda x: ts.matmul(x, beside(x, 64, 72), activation="relu")),
    Case("matmul-split", "f4", (64,), lambda x: x @ beside(x, 64, 520), 520 / 64),
    Case("matmul-integers", "i1", (40,), lambda x: x @ beside(x, 40, 41)),
    Case("matmul-tiny", "f2", (3, 3), lambda x: x @ x),
    Case("matmul-batch", "f2", (24, 24), lambda x: x @ x),
    Case("matmul-vector", "f2", (257,), lambda x: x @ beside(x, 257)),
    Case("einsum", "f2", (5, 8, 16), lambda x: ts.einsum("bhid,bhjd->bijh", x, x)),
    Case("attention-half", "f2", (3, 49, 32), _attend),
    Case("attention-causal", "f2", (1, 200, 64), lambda x: _attend(x, causal=True)),
    Case("attention-split", "f4", (2, 49, 32), lambda x: ts.attention(x, x, x[..., :8])),
    Case("attention-one-head", "f2", (64,), _long_attention),
    Case("max_pool", "i1", (3, 33, 35), lambda x: ts.max_pool2d(x, 3, 1, 1)),
    Case("max_pool-last", "f2", (17, 19, 8), lambda x: ts.max_pool2d(x, 2, **LAST)),
    Case("max_pool-wide", "f2", (1, 65, 67), lambda x: ts.max_pool2d(x, 9, 1, 4)),
    Case("max_pool-one-plane", "i1", (4099,), _planar(lambda x: ts.max_pool2d(x, 3, 1, 1))),
    Case("max_pool-indices", "i1", (3, 33, 35), lambda x: ts.max_pool2d(x, 2, return_indices=True)),
    Case("max_pool-backward", "f2", (3, 33, 35), _backward("max")),
    Case("max_pool3d", "i1", (1, 9, 17, 19), lambda x: ts.max_pool3d(x, 3, 2, 1)),
    Case("avg_pool-one-image", "f2", (1025, 3), _tall(lambda x: ts.avg_pool2d(x, 3, 2, 1, **LAST))),
    Case("avg_pool-backward", "f2", (3, 33, 35), _backward("mean")),
    Case("global_avg_pool", "f2", (5, 7, 7), ts.global_avg_pool),
    Case("conv-few-channels", "f2", (3, 33, 35), _convolve(4, 3, 3, 3, padding=1)),
    Case("conv-depthwise", "f2", (17, 19, 8), _convolve(8, 1, 3, 3, padding=1, groups=8, **LAST)),
    Case("conv-half", "f2", (32, 17, 19), _convolve(32, 32, 3, 3, padding=1)),
    Case("conv-split", "f4", (16, 17, 19), _convolve(128, 16, 3, 3, padding=1), 8),
    Case("conv-pointwise", "f2", (9, 9, 32), _convolve(32, 32, 1, 1, **LAST)),
    Case("conv-one-image", "f2", (515, 32), _tall(_convolve(32, 32, 3, 3, padding=1, **LAST))),
    Case("conv-one-plane", "f2", (4099,), _planar(_convolve(1, 1, 3, 3, padding=1))),
    Case("resize-up", "f2", (3, 17, 19), lambda x: ts.resize(x, (34, 57)), 6),
    Case("resize-down", "f2", (65, 67, 3), lambda x: ts.resize(x, (20, 21), antialias=True, **LAST)),
    Case("resize-one-plane", "f2", (4100,), _planar(lambda x: ts.resize(x, (x.shape[2] // 2, 2050)))),
    Case("grid_sample", "f2", (3, 17, 19), _sample),
    Case("det", "f4", (3, 3), ts.linalg.det),
    Case("solve", "f4", (12, 12), lambda x: ts.linalg.solve(x, beside(x, 12)), tolerance=1e-3),
    Case("inv", "f4", (4, 4), ts.linalg.inv, tolerance=1e-4),
    Case("svd-values", "f4", (3, 3), lambda x: ts.linalg.svd(x, compute_uv=False)),
    Case("svd", "f4", (16, 2), _factorise, 8, 1e-4),
    Case("nearest", "i1", (128,), lambda x: ts.nearest(x, beside(x, 40, 128), 2)),
    Case("nearest-cosine", "f2", (1024,), lambda x: ts.nearest(x, beside(x, 40, 1024), metric="cosine")),
]
# fmt: on
