"""One small case of each public operation against NumPy, so that none goes without a check of its values.

These need nothing optional. An operation's options and kernel paths are tested under tests/ops.
"""

import inspect
import math
from functools import partial
from operator import attrgetter

import numpy as np
import pytest

import tensight as ts
from support import reference
from support.neighbours import all_distances
from support.numpy_cases import all_cases
from support.products import reference_attention

_rng = np.random.default_rng(0)
X, Y = _rng.uniform(0.1, 0.9, (2, 3, 4)).astype("f4")
WHOLE = _rng.integers(0, 4, (2, 3, 4)).astype("i4")
SQUARE = X[:, :3] + 2 * np.eye(3, dtype="f4")
IMAGES, FILTERS, VOLUMES, GRID = (
    _rng.uniform(-1, 1, shape).astype("f4")
    for shape in [(1, 2, 6, 8), (3, 2, 3, 3), (1, 1, 4, 4, 6), (1, 3, 5, 2)]
)


# `numpy_api` runs these, on every device too.
ELSEWHERE = {attrgetter(case.name)(ts) for case in all_cases()}
UFUNCS = [
    name
    for name in ts.__all__
    if isinstance(getattr(np, name, None), np.ufunc)
    and (function := getattr(ts, name)) not in ELSEWHERE
    and function.__name__ == name
]


def _ufunc_arguments(name):
    whole = name.startswith(("bitwise", "logical", "invert")) or name.endswith(("shift", "equal"))
    floats = (X, Y) if name.startswith(("arc", "log", "sqrt", "power")) else (8 * X - 4, Y)
    return (tuple(WHOLE) if whole else floats)[: getattr(np, name).nin]


# The arguments of each operation that NumPy has under the same name.
AS_IN_NUMPY = {
    **{name: _ufunc_arguments(name) for name in UFUNCS},
    **dict.fromkeys(["argmax", "argmin", "cumsum", "expand_dims", "max", "mean", "min", "sum"], (X, 1)),
    **dict.fromkeys(["asarray", "ascontiguousarray", "copy", "ones_like", "transpose", "zeros_like"], (X,)),
    **dict.fromkeys(["isfinite", "isinf", "isnan"], (np.float32([1, np.inf, np.nan]),)),
    **dict.fromkeys(["all", "any"], (np.tri(3, 4, dtype=bool), 0)),
    **dict.fromkeys(["arange", "eye", "ones", "zeros"], (3,)),
    **dict.fromkeys(["concatenate", "stack"], ([X, Y], 1)),
    **dict.fromkeys(["linalg.det", "linalg.inv"], (SQUARE,)),
    "astype": (9 * X, "i4"),
    "broadcast_to": (X, (2, 3, 4)),
    "clip": (X, 0.3, 0.6),
    "einsum": ("ij,kj->ki", X, Y),
    "full": (3, 2.5),
    "full_like": (X, 2.5),
    "linalg.solve": (SQUARE, Y),
    "matmul": (X, Y.T),
    "pad": (X, 1),
    "reshape": (X, (2, 6)),
    "squeeze": (X[None],),
    "take": (X, [2, 0], 1),
    "where": (X > 0.5, X, Y),
}


def _heads(x):
    return x.reshape(3, 2, 2).swapaxes(0, 1)


DISTANCES = all_distances(X, Y, "l2")
MATCHES = np.stack([np.arange(3), DISTANCES.argmin(1)], 1)

# A call of each other operation, and its value.
OTHERS = {
    "attention": (lambda f: f(X, Y, X), reference_attention(X, Y, X)),
    "avg_pool2d": (lambda f: f(IMAGES, 2), reference.avg_pool(IMAGES, (2, 2))),
    "avg_pool3d": (lambda f: f(VOLUMES, 2), reference.avg_pool(VOLUMES, (2, 2, 2))),
    "compile": (lambda f: f(lambda a: (a * a).sum(1))(X), (X * X).sum(1)),
    "conv2d": (lambda f: f(IMAGES, FILTERS), reference.conv2d(IMAGES, FILTERS)),
    "conv_transpose2d": (
        lambda f: f(IMAGES, FILTERS.swapaxes(0, 1), padding=2),
        reference.conv2d(IMAGES, FILTERS[..., ::-1, ::-1]),
    ),
    "grad": (lambda f: f(lambda a: (a * a).sum())(X), 2 * X),
    "value_and_grad": (lambda f: f(lambda a: (a * a).sum())(X)[0], (X * X).sum()),
    "vjp": (lambda f: f(ts.square, X)[1](Y)[0], 2 * X * Y),
    "stop_gradient": (lambda f: f(X), X),
    "linalg.polar": (lambda f: np.matmul(*f(SQUARE)), SQUARE),
    "fuse": (lambda f: f(lambda a, b: a * b + 1)(X, Y), X * Y + 1),
    **{name: (lambda f: f(X), reference.ACTIVATIONS[name](X)) for name in ("gelu", "sigmoid", "silu")},
    "global_avg_pool": (lambda f: f(IMAGES), IMAGES.mean((2, 3))),
    "grid_sample": (lambda f: f(IMAGES, GRID), reference.grid_sample(IMAGES, GRID)),
    "layer_norm": (lambda f: f(X), reference.layer_norm(X)),
    "linalg.inv_ex": (lambda f: f(SQUARE)[0], np.linalg.inv(SQUARE)),
    "linalg.solve_ex": (lambda f: f(SQUARE, Y)[0], np.linalg.solve(SQUARE, Y)),
    "linalg.svd": (lambda f: f(SQUARE).S, np.linalg.svd(SQUARE).S),
    "linalg.svd_ex": (lambda f: f(SQUARE).S, np.linalg.svd(SQUARE).S),
    "match": (lambda f: f(X, Y).indices, MATCHES),
    "match_padded": (lambda f: f(X, Y).indices, MATCHES),
    "max_pool2d": (lambda f: f(IMAGES, 2), reference.max_pool(IMAGES, (2, 2))),
    "max_pool3d": (lambda f: f(VOLUMES, 2), reference.max_pool(VOLUMES, (2, 2, 2))),
    "multi_head_attention": (
        lambda f: _heads(f(X, Y, X, 2)),
        reference_attention(_heads(X), _heads(Y), _heads(X)),
    ),
    "nearest": (lambda f: f(X, Y, 2).distances, np.sort(DISTANCES)[:, :2]),
    "normalize": (lambda f: f(X), reference.normalize(X)),
    "resize": (lambda f: f(IMAGES, (9, 5)), reference.resize(IMAGES, (9, 5))),
    "softmax": (lambda f: f(X), reference.softmax(X)),
    "linalg.eigh_ex": (lambda f: f(SQUARE)[0], np.linalg.eigvalsh(SQUARE)),
    "linalg.cholesky_ex": (lambda f: f(SQUARE)[0], np.linalg.cholesky(SQUARE)),
    "top_k": (lambda f: f(X, 2).values, -np.sort(-X)[:, :2]),
}

WIDE, NO_OFFSETS = 8 * X - 4, np.zeros((1, 18, 4, 6), "f4")
OTHERS |= {
    "relu": (lambda f: f(WIDE), np.maximum(WIDE, 0)),
    "leaky_relu": (lambda f: f(WIDE, 0.25), np.maximum(WIDE, WIDE / 4)),
    "elu": (lambda f: f(WIDE, 2.0), np.where(WIDE > 0, WIDE, 2 * np.expm1(WIDE))),
    "softplus": (lambda f: f(WIDE), np.logaddexp(WIDE, 0)),
    "mish": (lambda f: f(WIDE), WIDE * np.tanh(np.logaddexp(WIDE, 0))),
    "erf": (lambda f: f(WIDE), np.vectorize(math.erf)(WIDE)),
    "hardsigmoid": (lambda f: f(2 * WIDE), np.clip(WIDE / 3 + 0.5, 0, 1)),
    "hardswish": (lambda f: f(WIDE), WIDE * np.clip(WIDE / 6 + 0.5, 0, 1)),
    "log_softmax": (lambda f: f(X), np.log(reference.softmax(X))),
    "group_norm": (lambda f: f(X, 1), reference.layer_norm(X)),
    "instance_norm": (lambda f: f(X[None]), reference.layer_norm(X[None])),
    "rms_norm": (lambda f: f(X, eps=0), 2 * reference.normalize(X)),
    "conv1d": (
        lambda f: f(IMAGES[:, :, 0], FILTERS[:, :, 0]),
        reference.conv2d(IMAGES[:, :, :1], FILTERS[:, :, :1])[:, :, 0],
    ),
    "conv3d": (lambda f: f(IMAGES[None], FILTERS[:, None])[:, :, 0], reference.conv2d(IMAGES, FILTERS)),
    "deform_conv2d": (lambda f: f(IMAGES, NO_OFFSETS, FILTERS), reference.conv2d(IMAGES, FILTERS)),
    "pixel_shuffle": (
        lambda f: f(X.reshape(4, 3, 1), 2),
        X.reshape(2, 2, 3).transpose(2, 0, 1).reshape(1, 6, 2),
    ),
    "pixel_unshuffle": (lambda f: f(X.reshape(1, 6, 2), 2), X.reshape(3, 4).T[..., None]),
    "interpolate": (lambda f: f(X[None], 6), X[None][..., [0, 0, 1, 2, 2, 3]]),
    "affine_grid": (
        lambda f: f(X[None, :2, :3], (1, 1, 1, 2))[0, 0],
        [[-0.5, 0, 1], [0.5, 0, 1]] @ X[:2, :3].T,
    ),
    "roi_align": (
        lambda f: f(IMAGES, np.float32([[0, 0, 0, 8, 6]]), (3, 4), aligned=True),
        reference.avg_pool(IMAGES, (2, 2)),
    ),
    "nms": (
        lambda f: f(np.float32([[0, 0, 4, 4], [0, 1, 4, 4], [5, 5, 6, 6]]), np.float32([1, 2, 3]), 0.5),
        np.array([2, 1]),
    ),
}

WRITING = {
    "copyto": (Y[0],), "fill_diagonal": (7,), "put": ([1, 5], 7), "put_along_axis": (WHOLE[0, :, :1], 7, 1),
    "putmask": (X > 0.5, 7),
}  # fmt: skip


def _written(function, args):
    function(target := X.copy(), *args)
    return target


OTHERS |= {
    name: (partial(_written, args=args), _written(getattr(np, name), args)) for name, args in WRITING.items()
}

CASES = OTHERS | {
    name: (lambda f, args=args: f(*args), attrgetter(name)(np)(*args)) for name, args in AS_IN_NUMPY.items()
}


def test_every_public_operation_has_a_case():
    public = {*ts.__all__, *(f"linalg.{name}" for name in ts.linalg.__all__)}
    found = {name: attrgetter(name)(ts) for name in public}
    functions = {name for name, value in found.items() if callable(value) and not inspect.isclass(value)}
    covered = ELSEWHERE | {found[name] for name in CASES}
    assert {name for name in functions if found[name] not in covered} == {
        "collect", "devices", "empty_cache", "explain", "on", "precision", "synchronize",
    }  # fmt: skip


@pytest.mark.parametrize("name", sorted(CASES))
def test_an_operation_gives_numpy_s_values(device, name):
    call, expected = CASES[name]
    with ts.on(device):
        found = call(attrgetter(name)(ts))
    np.testing.assert_allclose(reference.exact(found), reference.exact(expected), 2e-6, 1e-6, strict=True)
