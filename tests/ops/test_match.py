import numpy as np
import pytest

import tensight as ts
from support.devices import build_device
from support.neighbours import all_distances, check_match, check_sets, descriptors, with_partners
from tensight.ops.neighbors import lower


def pair(seed, counts, width, dtype):
    rng = np.random.default_rng(seed)
    a, b = (descriptors(rng, count, width, dtype) for count in counts)
    return a, with_partners(rng, a, b)


@pytest.mark.sweep(
    "webgpu", "cpu-", keep=lambda every_path, metric: every_path == "webgpu-minimal" and metric == "l2"
)
@pytest.mark.parametrize(
    ("metric", "dtype", "width"), [("l2", "f4", 128), ("cosine", "f2", 48), ("hamming", "u1", 32)]
)
def test_every_combination_of_tests_agrees_with_brute_force(every_path, metric, dtype, width):
    for case in range(8):
        a, b = pair(case, [(333, 140), (90, 700)][case % 3 % 2], width, dtype)
        limit = float(np.median(all_distances(a, b, metric).min(1))) * 0.99 if case & 1 else None
        kept = check_match(every_path, a, b, metric, limit, 0.8 if case & 2 else None, bool(case & 4))
        assert 0 < kept < len(a) or case == 0


@pytest.mark.sweep("webgpu", "cpu-", keep=lambda dtype, scratch: dtype == "u1" and not scratch)
@pytest.mark.parametrize(("dtype", "scratch"), [("u1", None), ("f2", None), ("u1", 130_000)])
def test_a_batch_of_unequal_sets_gives_each_pair_its_own_matches(every_path, monkeypatch, dtype, scratch):
    if scratch:
        monkeypatch.setattr(lower, "_SCRATCH_BYTES", scratch)
    assert check_sets(every_path, dtype, 600 + bool(scratch)) > 300


@pytest.mark.parametrize(
    "changed",
    [lambda x: x // 3, np.asarray, lambda x: np.where(np.arange(128) == 5, x, x // 20), np.zeros_like],
)
def test_seven_bit_codes_give_exact_matches_even_if_they_suit_the_descriptors_badly(changed):
    check_sets(build_device("cpu-avx2"), "u1", 600, changed)


def test_mutual_matches_survive_batches_and_panels(every_path, monkeypatch):
    monkeypatch.setattr(lower, "_SCRATCH_BYTES", 130_000)
    assert check_match(every_path, *pair(0, (911, 1013), 128, "f4"), ratio=0.9, mutual=True) > 200


def test_tests_are_strict_and_use_the_true_distance(device):
    a, b = np.float32([[0]]), np.float32([[15], [25]])
    assert [check_match(device, a, b, max_distance=limit) for limit in (0, 15, 15 + 1e-9, 1e99)] == [
        0,
        0,
        1,
        1,
    ]
    assert [check_match(device, a, b, ratio=ratio) for ratio in (0.5, 0.6, 0.6001, 1)] == [0, 0, 1, 1]


def test_among_duplicates_the_first_is_the_mutual_match(device):
    a = np.ones((300, 128), np.float32)
    assert check_match(device, a, a[:200], mutual=True) == 1
    assert check_match(device, a, a[:200], ratio=1) == 0


@pytest.mark.parametrize(("queries", "targets"), [(20, 0), (20, 1), (0, 20)])
def test_a_ratio_test_without_a_second_neighbour_keeps_nothing(device, queries, targets):
    with ts.on(device):
        found = ts.match(np.ones((queries, 128), "f4"), np.ones((targets, 128), "f4"), ratio=0.8, mutual=True)
    assert (found.indices.shape, found.distances.shape) == ((0, 2), (0,))


def test_a_descriptor_holding_nan_is_left_out(device):
    a, b = pair(1, (60, 80), 128, "f4")
    a[5, 5] = b[6, 6] = np.nan
    assert check_match(device, a, b) == 59
    check_match(device, a, b, ratio=0.8, mutual=True)


def test_the_padded_form_holds_the_same_matches(device):
    a, b = (ts.asarray(x, device=device) for x in pair(2, (90, 70), 128, "f4"))
    indices, distances, size = map(np.asarray, ts.match_padded(a, b, ratio=0.8))
    expected = ts.match(a, b, ratio=0.8)
    assert indices.shape == (90, 2)
    np.testing.assert_array_equal(indices[: size[0]], np.asarray(expected.indices))
    np.testing.assert_array_equal(distances[: size[0]], np.asarray(expected.distances))


@pytest.mark.parametrize("option", [{"ratio": 0}, {"ratio": 1.1}, {"ratio": np.nan}, {"max_distance": -1}])
def test_bad_tests_are_named(option):
    with pytest.raises(ValueError, match=f"match: {next(iter(option))} must be"):
        ts.match(np.ones((2, 2), "f4"), np.ones((2, 2), "f4"), **option)
