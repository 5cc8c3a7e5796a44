"""Differentiable calls, each with float64 arguments at which it is smooth. They take any library's arrays."""

from functools import partial

import numpy as np

import tensight as ts
from tensight import linalg

_rng = np.random.default_rng(0)


def normal(*shape):
    return _rng.standard_normal(shape)


def unit(*shape):
    return _rng.uniform(0.1, 0.9, shape)


def definite(*shape):
    return (root := normal(*shape)) @ root.mT + np.eye(shape[-1])


X, ROW, POINTS, IMAGES = normal(3, 4), normal(4), normal(5, 3), normal(2, 4, 5, 6)
MASK = _rng.random((3, 5)) < 0.7
MASK[1] = False

UNARY = """
    negative positive absolute fabs square reciprocal sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan arcsin
    arccos arctan sinh cosh tanh arcsinh arctanh sinc deg2rad rad2deg sigmoid silu gelu floor ceil trunc rint sign
    conjugate erf hardsigmoid hardswish
""".split()  # noqa: SIM905
BINARY = """
    add subtract multiply divide remainder fmod floor_divide power maximum minimum fmax fmin copysign hypot arctan2
    logaddexp heaviside
""".split()  # noqa: SIM905


def _each(names):
    """All in one array, so that the functions share a few kernels."""
    return lambda *args: ts.stack([getattr(ts, name)(*args) for name in names])


def _assigned(x, row, value):
    y = x * x
    y[1:, ::2] = row[:2] * y[0, 1]
    y[[0, 2, 0], [1, 1, 1]] = value
    y[y > 2] = 0.5
    ts.add.at(y, [1, 1], row)
    y *= x
    return y


def _qkv(*batch, keys=5):
    return normal(*batch, 3, 4), normal(*batch, keys, 4), normal(*batch, keys, 2)


def _signless(vectors):
    return ts.multiply(vectors, vectors)


def _svd(a, full=False):
    u, s, vh = linalg.svd(a, full)
    return _signless(u), s, _signless(vh)


def _eigh(a, side):
    values, vectors = linalg.eigh(a, side)
    return values, _signless(vectors)


def _elementwise():
    yield "unary", _each(UNARY), unit(5)
    yield (
        "activations",
        lambda x: [f(x) for f in (ts.relu, ts.leaky_relu, ts.elu, ts.softplus, ts.mish, ts.log_softmax)],
        normal(5),
    )
    yield (
        "norms",
        lambda x, w: (ts.group_norm(x, 2, w, w), ts.instance_norm(x, w), ts.rms_norm(x, w, axis=1)),
        normal(2, 4, 3),
        normal(4),
    )
    yield "conv3d", partial(ts.conv3d, padding=1), normal(1, 1, 2, 3, 2), normal(2, 1, 2, 2, 1)
    yield "interpolate", partial(ts.interpolate, scale_factor=1.7, mode="bilinear"), normal(1, 1, 3, 2)
    yield "binary", _each(BINARY), 3 * unit(2, 3), unit(3)
    yield (
        "near 1 and 0",
        lambda x: (ts.arccosh(x + 1), ts.sinc(x / 200), ts.power(x, 3), ts.power(2.0, x)),
        unit(3),
    )
    yield "where and clip", lambda x, y: (ts.where(X > 0, x, y), ts.clip(x, -0.5, y + 2)), X, ROW
    yield "fuse", ts.fuse(lambda x, y: (ts.tanh(x * y) + x, x / 3)), X, ROW


def _shapes():
    yield (
        "views",
        lambda x: (ts.reshape(ts.transpose(x), -1), ts.flip(x, 1), ts.diagonal(x), *ts.unstack(x)),
        X,
    )
    yield "broadcast_to", lambda x: ts.broadcast_to(x, (2, 3, 4)), ROW
    yield "sliding_window_view", lambda x: ts.sliding_window_view(x, (2, 2)), X
    yield "joins", lambda x, y: (ts.concatenate([x, y], None), ts.vstack([x, y]), ts.stack([y, y], 1)), X, ROW
    for mode in ("constant", "reflect"):
        yield f"pad {mode}", partial(ts.pad, pad_width=((1, 0), (2, 5)), mode=mode), X
    yield "take", lambda x: (ts.take(x, [[0, -1], [0, 2]], 1), ts.take(x, [-3, 99, 1], mode="clip")), X
    yield "take_along_axis", lambda x: ts.take_along_axis(x, np.array([[0, 0, -1]]), 1), X
    yield "compress", lambda x: ts.extract(ts.greater(x, 0), x), X
    yield "assignment", ts.compile(_assigned), X, ROW, normal(3)
    yield "bincount", lambda x: ts.bincount(np.array([2, 0, 2, 2]), x), ROW


def _reductions():
    for name in (
        "sum",
        "mean",
        "max",
        "min",
        "prod",
        "std",
        "var",
        "cumsum",
        "cumprod",
        "softmax",
        "normalize",
    ):
        yield name, partial(getattr(ts, name), axis=0), X
    yield "prod with zeros", ts.prod, np.array([[0, 2, 0.0], [3, 1, 2]])[:, :2]
    yield "nanstd", lambda x: ts.nanstd(ts.where(X > 1, np.nan, x), 1, ddof=1), X
    yield "norm", lambda x: (linalg.norm(x, axis=1), linalg.norm(x, 1), linalg.vector_norm(x, ord=3)), X
    yield "layer_norm", partial(ts.layer_norm, axis=0), X, normal(3), normal(3)
    yield "sort", lambda x: (ts.sort(x, 0, descending=True), ts.top_k(x, 2).values, ts.partition(x, 1)), X
    yield "quantile", lambda x, q: (ts.median(x, 1), ts.quantile(x, q, 0)), X, unit(2)
    yield "interp", lambda at, y: ts.interp(at, np.arange(4.0), y), 3 * unit(5), ROW


def _products():
    yield "matmul", ts.matmul, normal(2, 1, 3, 4), normal(3, 4, 2)
    yield "matmul of vectors", lambda x, v: (ts.matmul(x, v), ts.matmul(v, v)), X, ROW
    for name in ("relu", "gelu"):
        call = lambda a, b, bias, more, name=name: ts.matmul(a, b, bias=bias, activation=name, residual=more)  # noqa: E731
        yield f"matmul with {name}", call, X, normal(4, 2), normal(2), normal(3, 1)
    yield "einsum", partial(ts.einsum, "iij,bj,k->bi"), normal(2, 2, 3), normal(4, 1), normal(2)
    yield "attention", ts.attention, *_qkv(2)
    yield "attention, masked", partial(ts.attention, mask=MASK, causal=True), *_qkv()
    learned = lambda q, k, v, mask, scale: ts.attention(q, k, v, mask=mask, scale=scale)  # noqa: E731
    yield "attention, grouped", learned, normal(4, 3, 4), *_qkv(2)[1:], normal(1, 5), unit()
    yield "multi_head_attention", partial(ts.multi_head_attention, num_heads=2), *_qkv(2)


def _images():
    conv = partial(
        ts.conv2d, stride=(2, 3), padding=((1, 0), 2), dilation=(1, 2), groups=2, activation="tanh"
    )
    yield "conv2d", conv, IMAGES, normal(2, 2, 3, 2), normal(2)
    last = partial(ts.conv2d, padding="same", activation="relu", layout="channels_last")
    yield "conv2d, channels last", last, normal(4, 5, 2), normal(3, 2, 3, 3), normal(3)
    yield "filter", ts.conv2d, normal(5, 6), normal(2, 3)
    transposed = partial(ts.conv_transpose2d, stride=2, padding=1, output_padding=(0, 1))
    yield "conv_transpose2d", transposed, normal(1, 2, 3, 2), normal(2, 1, 3, 2), normal(1)
    yield "max_pool2d", partial(ts.max_pool2d, kernel_size=3, stride=2, padding=1), IMAGES
    yield "avg_pool3d", partial(ts.avg_pool3d, kernel_size=2, ceil_mode=True, layout="channels_last"), IMAGES
    yield "global_avg_pool", ts.global_avg_pool, IMAGES
    for options in ({"mode": "nearest"}, {"align_corners": True}, {"mode": "bicubic", "antialias": True}):
        yield f"resize {options}", partial(ts.resize, size=(3, 8), **options), IMAGES[0]
    boxes = np.array([[0, -1, 0.5, 7, 9.5], [1, 2.2, 3.1, 2.9, 5]])
    for options in ({"aligned": True}, {"sampling_ratio": 2}):
        pool = partial(ts.roi_align, output_size=(2, 3), spatial_scale=0.5, **options)
        yield f"roi_align {options}", lambda x, pool=pool: pool(x, boxes), normal(2, 2, 4, 3)
    for mode, outside in (("bilinear", "zeros"), ("bilinear", "reflection"), ("bicubic", "border")):
        call = partial(ts.grid_sample, mode=mode, padding_mode=outside, align_corners=outside == "reflection")
        yield f"grid_sample {mode} {outside}", call, IMAGES[:, :2], normal(2, 2, 3, 2)


def _linalg():
    square = normal(2, 4, 4)
    yield "inv", linalg.inv, square
    yield "solve", lambda a, b, v: (linalg.solve(a, b), linalg.solve(a, v)), square, normal(4, 2), ROW
    yield "det", lambda a: (linalg.det(a), linalg.slogdet(a)[1]), square
    yield (
        "det, singular",
        lambda a, b: (linalg.det(a), linalg.det(b)),
        np.arange(9.0).reshape(3, 3),
        np.ones((2, 2)),
    )
    yield "svd, tall", _svd, POINTS
    yield "svd with a null vector", partial(_svd, full=True), X
    yield "svdvals", linalg.svdvals, X
    yield "polar", linalg.polar, X
    orthogonal = lambda a, b: (linalg.polar(a).U, linalg.pinv(a), linalg.lstsq(a, b).x)  # noqa: E731
    yield "equal singular values", orthogonal, np.eye(3), normal(3)
    yield "eigh", lambda a: (*_eigh(a, "L"), linalg.eigvalsh(a, "U")), normal(3, 3)
    yield "cholesky", lambda a: (linalg.cholesky(a), linalg.cholesky(a, upper=True)), definite(3, 3)
    yield "qr", lambda a, b: (*linalg.qr(a), *linalg.qr(b), linalg.qr(a, "r")), POINTS, X
    yield (
        "lstsq",
        lambda a, b: (linalg.lstsq(a, b).x, linalg.pinv(a), linalg.pinv(a, 1e-3)),
        POINTS,
        normal(5),
    )


CASES = {
    name: (function, [np.array(x) for x in arrays])
    for area in (_elementwise, _shapes, _reductions, _products, _images, _linalg)
    for name, function, *arrays in area()
}
