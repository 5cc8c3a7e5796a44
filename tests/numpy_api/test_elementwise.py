"""A ufunc's keywords and methods, and the newer functions where NumPy's cases do not reach."""

import pickle

import numpy as np
import pytest

import tensight as ts
from support.arrays import need
from tensight.kernel import bfloat16

X, Y = np.arange(12, dtype="f4").reshape(3, 4), np.float32([2, -1, 0.5, 4])
same = np.testing.assert_array_equal


def test_an_alias_is_the_same_function():
    assert (ts.acos, ts.pow, ts.bitwise_invert, ts.around) == (ts.arccos, ts.power, ts.invert, ts.round)
    assert pickle.loads(pickle.dumps(ts.acos)) is ts.acos


def test_out_is_written_and_returned(device):
    x, y, out = (ts.asarray(each.copy(), device=device) for each in (X, Y, X))
    assert ts.add(x, y, out) is out
    same(out, X + Y)
    assert ts.add(y, 1.5, out=(out,)) is out
    same(out, np.broadcast_to(Y + 1.5, X.shape))
    ts.add(x, y, out=out, where=y > 1)
    same(out, np.where(Y > 1, X + Y, Y + 1.5))
    assert ts.clip(x, 2.0, 5.0, out=x) is x
    same(x, X.clip(2, 5))


def test_out_may_overlap_an_operand_after_a_call_where_it_did_not(device):
    x, other = (ts.asarray(np.arange(100, dtype="f4"), device=device) for _ in range(2))
    for out in (other, x):
        ts.add(x[:-4], 1.0, out=out[4:])
        same(out[4:], np.arange(96) + 1)


def test_a_host_array_is_written_wherever_the_work_is_done(device):
    out = np.zeros_like(X)
    with ts.on(device):
        assert ts.add(X, Y, out=out) is out
        same(out, X + Y)
        ts.add(1.0, 2.0, out=out)
    same(out, np.full_like(X, 3))


def test_out_may_be_empty_or_have_no_axes():
    for shape in [(0, 3), ()]:
        out = np.zeros(shape, "f4")
        assert ts.add(np.ones(shape, "f4"), 1.0, out=out) is out
        same(out, np.full(shape, 2))


def test_out_works_under_compile():
    def step(x, y):
        ts.multiply(x, y, out=x, where=y > 0)
        return ts.nan_to_num(ts.round(x / 3, 1), copy=False)

    x, expected = X.copy(), np.where(Y > 0, X * Y, X)
    same(ts.compile(step)(x, Y), np.round(expected / 3, 1))
    same(x, expected)


def test_dtype_is_the_one_computed_in():
    big = np.uint8([200, 100])
    same(ts.multiply(big, 300, dtype="int32"), np.int32([60000, 30000]), strict=True)
    same(ts.less(big, 150, dtype=bool), [False, True])
    same(ts.multiply(big, 0.7, out=big.copy(), casting="unsafe"), np.uint8([140, 70]), strict=True)
    same(ts.add(X, Y, where=Y > 1), np.where(Y > 1, X + Y, 0))
    assert ts.exp(X, dtype="bfloat16").dtype == bfloat16()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"out": np.zeros(4, "f4")}, ValueError, "add: shape .* does not broadcast to that of out"),
        ({"out": np.zeros((3, 4), "i4")}, TypeError, "add: the result, float32, cannot be stored in int32"),
        ({"out": np.broadcast_to(Y, (3, 4))}, ValueError, "add: out: the array is read-only"),
        ({"out": [0]}, TypeError, "add: out must be an array"),
        ({"out": (X, X)}, ValueError, "add: out must be one array"),
        ({"where": Y}, TypeError, "add: where must be bools"),
        ({"dtype": "int32"}, TypeError, "add: not defined for float32 and float32 with dtype=int32"),
        ({"order": "F"}, TypeError, "order"),
    ],
)
def test_a_bad_keyword_is_named(options, error, message):
    with pytest.raises(error, match=message):
        ts.add(X, Y, **options)


def test_the_methods_are_numpy_s():
    for name in ("add", "multiply", "maximum", "logical_or"):
        same(getattr(ts, name).reduce(X), getattr(np, name).reduce(X), strict=True)
    out = np.zeros((3, 1), "f4")
    assert ts.add.reduce(X, 1, out=out, keepdims=True) is out
    same(out, X.sum(1, keepdims=True))
    same(ts.add.accumulate(X), np.add.accumulate(X), strict=True)
    same(ts.subtract.outer(X, Y), np.subtract.outer(X, Y), strict=True)
    ts.add.at(y := Y.copy(), [0, 0, 3], 1.0)
    same(y, [4, -1, 0.5, 5])
    with pytest.raises(TypeError, match=r"no subtract\.reduce"):
        ts.subtract.reduce(X)


def test_astype_copies_unless_told_not_to(device):
    x = ts.asarray(X, device=device)
    assert ts.astype(x, "float32", copy=False, device=device).buffer is x.buffer
    assert ts.astype(x, "float32").buffer is not x.buffer
    moved = ts.astype(ts.asarray(X), "int32", device=device)
    assert (moved.device, moved.dtype) == (x.device, np.int32)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_nextafter_steps_in_half_precision(device, dtype):
    dtype = bfloat16() if dtype == "bfloat16" else np.dtype(dtype)
    x, y = np.array([[1, 1, -1, 0, np.inf, 2], [2, 0, 5, -1, 0, 2]], dtype)
    found = np.asarray(ts.nextafter(ts.asarray(x, device=device), ts.asarray(y, device=device)))
    same(found.view("u2"), np.nextafter(x, y).view("u2"))


@pytest.mark.sweep(keep=lambda dtype: dtype == "float32")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["arcsinh", "arccosh", "arctanh", "cbrt"])
def test_a_function_is_within_four_ulps(device, name, dtype):
    need(device, dtype)
    sizes = 10 ** np.random.default_rng(0).uniform(-30, 38, 2000)
    x = np.concatenate([sizes, -sizes, 1 + sizes, 1 - sizes]).astype(dtype)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x.astype(np.longdouble)).astype(dtype)
    np.testing.assert_allclose(
        getattr(ts, name)(ts.asarray(x, device=device)), expected, 4 * np.finfo(dtype).eps
    )


def test_the_functions_of_several_rules_fuse():
    def chain(x, y):
        return ts.isclose(ts.nan_to_num(ts.divmod(x, y)[1]), ts.round(ts.logaddexp(x, y), 1), atol=2.0)

    same(ts.fuse(chain)(X, Y), chain(X, Y))
