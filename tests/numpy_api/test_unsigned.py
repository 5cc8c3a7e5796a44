"""uint32 and uint64, with values that a signed type would take for negative."""

import operator

import numpy as np
import pytest

import tensight as ts
from support.arrays import need
from support.offline import CompileForCuda

both = pytest.mark.parametrize("dtype", ["uint32", "uint64"])


def edges(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    some = [low, -1, 0, 1, 7, 2**24 + 1, 2**31 - 1, 2**31, 2**32 - 1, 2**53 + 1, 2**63 - 1, 2**63, high]
    return np.array([n for n in some if low <= n <= high], dtype)


def check(function, device, *args):
    """A function of a module and arrays, as one kernel, against NumPy."""
    with np.errstate(all="ignore"):
        expected = function(np, *args)
    found = ts.fuse(lambda *given: function(ts, *given))(*(ts.asarray(x, device=device) for x in args))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, np.broadcast_to(theirs, ours.shape), strict=True)


def arithmetic(xp, a, b):
    return a * b - a, a // b, a % b, a >> b, xp.maximum(a, b), xp.bitwise_count(a)


@both
def test_arithmetic_wraps_divides_and_shifts(device, dtype):
    need(device, dtype)
    check(arithmetic, device, edges(dtype)[:, None], edges(dtype))


@pytest.mark.parametrize(("dtype", "signed"), [("uint32", "int32"), ("uint64", "int32"), ("uint64", "int64")])
def test_mixing_with_signed_integers_is_numpy_s(device, dtype, signed):
    need(device, "float64")
    check(
        lambda _, a, b: (a < b, b == a, a + b, b.astype(dtype)), device, edges(dtype)[:, None], edges(signed)
    )


@both
def test_any_python_integer_compares_exactly(dtype):
    for number in (-1, 2**31, 2**32 - 1, 2**32, 2**63, 2**64 - 1, 2**64):
        for compare in (operator.lt, operator.eq):
            assert (
                compare(ts.asarray(edges(dtype)), number).tolist() == compare(edges(dtype), number).tolist()
            )


@both
def test_a_large_number_may_change_from_call_to_call(dtype):
    x = edges(dtype)
    for number in range(int(x[-1]) - 5, int(x[-1])):
        assert ts.bitwise_xor(x, number).tolist() == (x ^ number).tolist()


def test_without_64_bits_comparisons_are_exact_and_sums_with_signed_raise(minimal_webgpu):
    x, floats = edges("uint32")[:, None], np.float32([-0.5, 0, 7, 2**31, 2**32, np.inf, np.nan, -1e20])
    check(lambda _, a, b, c: (a < b, a == c, a <= c), minimal_webgpu, x, edges("int32"), floats)
    x = ts.asarray(x, device=minimal_webgpu)
    with pytest.raises(TypeError, match=r"add: .* has no int64"):
        x + x.astype("int32")
    with pytest.raises(TypeError, match='dtype="uint32"'):
        ts.asarray(edges("uint64"), device=minimal_webgpu)


@both
@pytest.mark.sweep("webgpu", keep=lambda dtype: dtype == "uint32")
def test_other_operations_keep_the_order_and_the_bits(device, dtype):
    need(device, dtype)
    host = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (4, 6), dtype)
    x, same = ts.asarray(host, device=device), np.testing.assert_array_equal
    same(x.min(1), host.min(1), strict=True)
    same(ts.top_k(x, 2).values, np.sort(host)[:, :-3:-1], strict=True)
    same(x @ x.T, host @ host.T, strict=True)
    same(ts.max_pool2d(x[None, None], 2)[0, 0], host.reshape(2, 2, 3, 2).max((1, 3)), strict=True)
    same(x[ts.asarray([3, 0], dtype, device)], host[[3, 0]], strict=True)


@both
def test_pytorch_s_tensors_and_dlpack_keep_the_dtype(torch, dtype):
    x = edges(dtype)
    np.testing.assert_array_equal(ts.invert(torch.from_numpy(x)).numpy(), ~x, strict=True)
    assert torch.from_dlpack(ts.asarray(x)).dtype == getattr(torch, dtype)


@pytest.mark.exhaustive
@both
def test_the_kernels_compile_for_cuda(dtype):
    pytest.importorskip("cupy")
    x = ts.asarray(edges(dtype), device=CompileForCuda(90))
    ts.fuse(lambda a, b: (*arithmetic(ts, a, b), ~a < b.astype("int32")))(x, x)
    assert x.device.built
