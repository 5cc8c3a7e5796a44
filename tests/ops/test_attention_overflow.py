"""Finite inputs give the finite result, however large the scores or the sums are on the way."""

import numpy as np
import pytest

import tensight as ts
from support import processes
from support.arrays import need
from support.dtypes import bf16
from support.products import ROUNDING, reference_attention

# Queries and keys. A GPU has one kernel for a few keys and another for many.
lengths = pytest.mark.parametrize(("queries", "keys"), [(5, 3), (37, 70)])
dtypes = pytest.mark.parametrize("dtype", ["f4", pytest.param(bf16, id="bf16", marks=pytest.mark.exhaustive)])


def draw(queries, keys):
    rng = np.random.default_rng(0)
    return [rng.normal(size=(2, count, 16)) for count in (queries, keys, keys)]


def check(device, dtype, q, k, v, **options):
    q, k, v = (x.astype(dtype) for x in (q, k, v))
    with ts.on(device):
        found = np.asarray(ts.attention(q, k, v, **options)).astype(float)
    exact = reference_attention(q, k, v, **options)
    np.testing.assert_allclose(found, exact, rtol=0, atol=2 * ROUNDING[q.dtype] * abs(exact).max())


@lengths
@pytest.mark.parametrize(
    ("size", "scale"),
    [(1e19, None), (5e37, None), (1e17, -1e6), (1e20, 2e-41), (1e-25, 2e49), (1, 1e60), (5e37, 1e100)],
)
def test_huge_scores_and_extreme_scales(device, queries, keys, size, scale):
    q, k, v = draw(queries, keys)
    check(device, "f4", q * size, k * size, v, scale=scale)


@lengths
@dtypes
@pytest.mark.parametrize(
    "option",
    ["plain", "additive", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("causal", "bool"))],
)
def test_scores_that_all_overflow_downwards_are_not_masked_out(device, queries, keys, dtype, option):
    q, k, v = draw(queries, keys)
    mask = np.random.default_rng(1).random((queries, keys)) < 0.7
    mask[1] = False
    options = {
        "plain": {},
        "causal": {"causal": True},
        "bool": {"mask": mask},
        "additive": {"mask": np.where(mask, np.float32(-3e38), np.float32(-np.inf))},
    }
    check(device, dtype, abs(q) * 1e20, abs(k) * -1e20, v, **options[option])


@lengths
def test_a_key_whose_score_overflows_leaves_the_others_their_weights(device, queries, keys):
    q, k, v = draw(queries, keys)
    q[..., 0], k[..., 0] = 1e20, 0
    k[:, 1, 0] = -1e30
    check(device, "f4", q, k, v)


@lengths
def test_a_product_that_overflows_downwards_on_the_way_to_the_greatest_score(device, queries, keys):
    q, k, v = draw(queries, keys)
    q[..., :2], k[..., :2] = 1e20, 0
    k[:, 1, :2] = -4e19, 8e19
    check(device, "f4", q, k, v)


@lengths
@dtypes
def test_values_whose_sum_overflows(device, queries, keys, dtype):
    q, k, v = draw(queries, keys)
    v = np.clip(v, -1, 1) * 3e38
    v[..., 0] = np.finfo("f4").max if dtype == "f4" else 3e38
    check(device, dtype, q / 8, k, v)


@lengths
@pytest.mark.parametrize("scale", [None, 1e8, 1e30])
def test_the_largest_float16(device, queries, keys, scale):
    q, k, v = (np.clip(x * 2e4, -65504, 65504) for x in draw(queries, keys))
    check(device, "f2", q, k, v, scale=scale)


@pytest.mark.exhaustive
@lengths
def test_float64_past_its_own_range(device, queries, keys):
    need(device, "f8")
    q, k, v = draw(queries, keys)
    with ts.on(device):
        picked = ts.attention(q * 1e200, k * 1e200, v)
        mean = ts.attention(q, k, np.clip(v, -1, 1) * 1.7e308)
    np.testing.assert_allclose(picked, reference_attention(q, k, v, scale=1e30), atol=1e-14)
    np.testing.assert_allclose(mean / 1.7e308, reference_attention(q, k, np.clip(v, -1, 1)), atol=1e-14)


@pytest.mark.exhaustive
def test_triton_s_kernel_flags_every_overflow_in_the_interpreter():
    pytest.importorskip("triton")
    program = """
        from ops import test_attention_overflow as cases
        from support.offline import Interpreted
        call = Interpreted(90), 37, 70
        for size, scale in (1e19, None), (5e37, None), (1e17, -1e6):
            cases.test_huge_scores_and_extreme_scales(*call, size, scale)
        for option in "plain", "causal", "bool", "additive":
            cases.test_scores_that_all_overflow_downwards_are_not_masked_out(*call, "f4", option)
        cases.test_a_product_that_overflows_downwards_on_the_way_to_the_greatest_score(*call)
        cases.test_values_whose_sum_overflows(*call, "f4")
        cases.test_the_largest_float16(*call, 1e8)
        print(call[0].interpreted)
    """
    assert processes.run(program, TRITON_INTERPRET="1", PYTHONWARNINGS="ignore") == "10"
