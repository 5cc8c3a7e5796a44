"""Random numbers: their distributions, and that a seed fixes them on every device."""

import pickle

import numpy as np
import pytest
from scipy import stats

import tensight as ts
from tensight import kernel as k
from tensight.array import launch
from tensight.random.threefry import threefry

COUNT = 20_000


@k.kernel()
def _encrypt(words):
    a, b, c, d = (word.bits(k.u32) for word in words.load_wide(0, 4))
    words.store_wide(0, [word.bits(k.i32) for word in threefry((a, b), c, d)])


def test_threefry_gives_jax_s_words():
    jax_random = pytest.importorskip("jax.extend.random")
    given = np.random.default_rng(0).integers(0, 1 << 32, 4, np.uint32)
    launch(_encrypt, 1, words := ts.array(given.view(np.int32)))
    assert (
        np.asarray(words).view(np.uint32)[:2].tolist()
        == jax_random.threefry_2x32(given[:2], given[2:]).tolist()
    )


@pytest.mark.sweep("webgpu", keep=lambda dtype: dtype == "float32")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_floats_have_their_distributions_and_are_the_cpu_s(device, dtype):
    def drawn(device):
        rng = ts.random.default_rng(1, device=device)
        return [np.asarray(x) for x in (rng.random(COUNT, dtype), rng.normal(3, 2, COUNT, dtype))]

    (uniform, normal), expected = drawn(device), drawn("cpu")
    assert uniform.dtype == normal.dtype == dtype
    assert 0 <= uniform.min() < uniform.max() < 1
    assert min(stats.kstest(uniform, "uniform").pvalue, stats.kstest((normal - 3) / 2, "norm").pvalue) > 0.01
    assert abs(np.corrcoef(uniform, normal)[0, 1]) < 0.03
    np.testing.assert_array_equal(uniform, expected[0])
    np.testing.assert_allclose(normal, expected[1], atol=64 * np.finfo(dtype).eps)


@pytest.mark.sweep("webgpu")
@pytest.mark.parametrize(("low", "high"), [(-3, 4), (-(2**31), 2**30)])
def test_integers_are_even_over_their_range(device, low, high):
    found = np.asarray(ts.random.default_rng(2, device=device).integers(low, high, COUNT, "int32"))
    assert low <= found.min() < found.max() < high
    assert stats.chisquare(np.histogram(found, 7, (low, high))[0]).pvalue > 0.01


@pytest.mark.sweep("webgpu")
def test_permutations_and_choices(device):
    rng = ts.random.default_rng(3, device=device)
    order = np.asarray(rng.permutation(500))
    assert sorted(order) == list(range(500))
    assert abs(stats.spearmanr(order, range(500)).statistic) < 0.15
    shares = np.bincount(np.asarray(rng.choice(3, COUNT, p=[0.25, 0, 0.75]))) / COUNT
    np.testing.assert_allclose(shares, [0.25, 0, 0.75], atol=0.01)
    assert sorted(rng.choice([5, 6, 7], 2, replace=False, p=[0.5, 0, 0.5]).tolist()) == [5, 7]
    assert rng.choice(np.ones((9, 3), "f4"), (2, 4), replace=False).shape == (2, 4, 3)


def test_each_draw_is_new_and_a_copy_goes_on_alike():
    rng = ts.random.default_rng(4)
    assert len({rng.random().item() for _ in range(40)}) == 40
    assert pickle.loads(pickle.dumps(rng)).uniform([0, 5], 9).tolist() == rng.uniform([0, 5], 9).tolist()
    with pytest.raises(RuntimeError, match="would repeat its random numbers"):
        ts.compile(lambda x: x + rng.random())(np.ones(2))
