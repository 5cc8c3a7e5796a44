"""Float64 references for products and attention, and the checks of float32's accuracy."""

import numpy as np
from scipy import special

import tensight as ts
from support.dtypes import bf16

SPREADS = ["normal", "positive", "log-uniform", "sparse", "constant"]
ROUNDING = {np.dtype("f2"): 2**-10, bf16: 2**-7, np.dtype("f4"): 2e-6, np.dtype("f8"): 1e-14}


def _gap(x):
    """What a view skips, which spoils any result that reads it."""
    return 99 if x.dtype.kind == "i" else np.nan


# Each takes a batch of matrices, and a function that puts an array on a device.
LAYOUTS = {
    "compact": lambda x, put: put(x),
    "transposed": lambda x, put: put(x.mT.copy()).mT,
    "batch innermost": lambda x, put: put(x.T.copy()).T,
    "cropped": lambda x, put: put(np.pad(x, [(0, 0), (0, 0), (1, 2)], constant_values=_gap(x)))[..., 1:-2],
    "stepped": lambda x, put: put(np.stack([x, np.full_like(x, _gap(x))], -1))[..., 0],
    "reversed": lambda x, put: put(x[:, ::-1, ::-1].copy())[:, ::-1, ::-1],
}


def spread(rng, shape, kind):
    x = rng.standard_normal(shape, np.float32)
    if kind == "log-uniform":
        return (np.sign(x) * 10 ** rng.uniform(-6, 6, shape)).astype(np.float32)
    return {
        "normal": x,
        "positive": abs(x),
        "sparse": x * (rng.random(shape) < 0.02),
        "constant": x * 0 + 0.1,
    }[kind]


def product(device, a, b, **options):
    with ts.on(device):
        return ts.matmul(a, b, **options)


def check_float32_product(device, a, b):
    found, a, b = product(device, a, b), a.astype(float), b.astype(float)
    error, exact = abs(found - a @ b), a @ b
    assert found.dtype == np.float32
    assert np.linalg.norm(error) <= 2e-6 * np.linalg.norm(exact)
    assert (error <= 1e-5 * (abs(a) @ abs(b))).all()


def check_whole_range(device):
    """float32's extremes, in a product that is too thin to be scaled beforehand."""
    rng = np.random.default_rng(11)
    a, b = (rng.uniform(1, 2, shape).astype("f4") for shape in ((150, 75), (75, 57)))
    check_float32_product(device, a * np.float32(1e-37), b * np.float32(1e30))
    a[0], b = np.finfo("f4").max, b / 256
    a[1, 3], a[2, 4], b[5, 1] = np.inf, np.uint32(0x7F800001).view("f4"), -np.inf
    with np.errstate(all="ignore"):
        expected = (a.astype(float)[..., None] * b).sum(1).astype("f4")
    np.testing.assert_allclose(product(device, a, b), expected, rtol=2e-6)


def reference_attention(q, k, v, mask=None, causal=False, scale=None):
    q, k, v = (np.asarray(x).astype(float) for x in (q, k, v))
    if min(q.ndim, k.ndim) > 2 and 1 < k.shape[-3] < q.shape[-3]:
        k, v = (np.repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask.astype(float)
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    top = scores.max(-1, keepdims=True)
    weights = np.exp(scores - np.where(np.isinf(top), 0, top))
    return weights @ v / np.maximum(weights.sum(-1, keepdims=True), 1e-300)


def head_errors(found, exact):
    size = np.linalg.norm(exact, axis=(-2, -1))
    return np.linalg.norm(np.asarray(found).astype(float) - exact, axis=(-2, -1)) / np.maximum(size, 1e-300)


def check_fused_gelu(device):
    """The product is zero, so each output is the activation of its bias."""
    x = np.float32([*np.linspace(-16, 16, 2001), 1e-20, -1e-20, 1e3, -1e3, 1e30, -1e30, np.inf, np.nan])
    found = product(
        device, np.zeros((20, 32), "f4"), np.zeros((32, x.size), "f4"), bias=x, activation="gelu"
    )[0]
    exact = x * special.ndtr(x.astype(float))
    np.testing.assert_array_equal(found[-2:], x[-2:])
    assert (abs(found[:-2] - exact[:-2]) <= 3e-7 * abs(x[:-2])).all()
    np.testing.assert_allclose(found[x > -5.5], exact[x > -5.5], 5e-4)
    assert not found[x < -15].any()


def check_attention(device, q, k, v, **options):
    with ts.on(device):
        found = ts.attention(q, k, v, **options)
    exact = reference_attention(q, k, v, **options)
    assert (found.dtype, found.shape) == (q.dtype, exact.shape)
    assert head_errors(found, exact).max() <= ROUNDING[q.dtype]
