import tracemalloc

import numpy as np
import pytest

import tensight as ts
from support.neighbours import check_nearest, descriptors
from tensight.backends import get_device
from tensight.ops.neighbors import lower

KINDS = [
    ("l2", "float32", 128), ("l2", "float32", 1), ("l2", "float16", 70), ("l2", "uint8", 128), ("l2", "int8", 5),
    ("l2", "float32", 300), ("cosine", "float32", 256), ("cosine", "uint8", 17), ("hamming", "uint8", 32),
    ("hamming", "int8", 61),
]  # fmt: skip


def nearest(device, a, b, k=1, **options):
    with ts.on(device):
        distances, indices = ts.nearest(a, b, k, **options)
    return distances.tolist(), indices.tolist()


@pytest.mark.sweep(
    "webgpu", "cpu-", keep=lambda dtype, width: (dtype, width) in [("uint8", 128), ("uint8", 32)]
)
@pytest.mark.parametrize(("metric", "dtype", "width"), KINDS)
def test_agrees_with_brute_force(every_path, metric, dtype, width):
    rng = np.random.default_rng(width)
    for k, most_queries, most_targets in [
        (1, 3, 3),
        (2, 300, 1500),
        (1, 40, 3000),
        (5, 130, 20),
        (37, 20, 600),
    ]:
        a = descriptors(rng, rng.integers(1, most_queries), width, dtype)
        b = descriptors(rng, rng.integers(1, most_targets), width, dtype)
        check_nearest(every_path, a, b, k, metric)


@pytest.mark.sweep("webgpu", "cpu-", keep=lambda spread: spread in ("offset", "mixed"))
@pytest.mark.parametrize(
    "spread", ["offset", "tiny", "huge", "mixed", "outlier", "sparse", "clusters", "sorted"]
)
def test_stays_exact_on_awkward_data(every_path, spread):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(460, 128))
    x = {
        "offset": x + 1e4,
        "tiny": x * 1e-30,
        "huge": x * 1e30,
        "mixed": x * 10 ** rng.uniform(-25, 25, (460, 1)),
        "outlier": np.concatenate([x[1:], x[:1] * 1e30]),
        "sparse": x * (rng.random(x.shape) < 0.01),
        "clusters": x[rng.integers(0, 9, 460)] + x * 3e-3,
        "sorted": np.arange(460)[:, None] % 400 * x[0],
    }[spread].astype(np.float32)
    check_nearest(every_path, x[:60], x[60:], 2)


def test_rounding_that_all_leans_one_way_does_not_hide_a_neighbour(every_path):
    # Every element of the true neighbour rounds away from the query, and every element of the others toward it.
    rng = np.random.default_rng(2)
    b = np.full((400, 128), 1025.49, np.float32)
    b[:, 0] += rng.uniform(12, 14, 400).astype(np.float32)
    b[rng.integers(400)] = 1025.51
    check_nearest(every_path, np.full((1, 128), 1024, np.float32), b, 1)


def test_any_layout_and_mixed_dtypes(device):
    rng = np.random.default_rng(3)
    a, b = descriptors(rng, 50, 259, "f4"), descriptors(rng, 128, 90, "f4")
    check_nearest(device, a[::-1, 3::2], b.T, 2)
    check_nearest(device, a[:, 1:129], descriptors(rng, 90, 128, "i1"), 2)
    on_device = ts.asarray(a, device=device)
    indices = ts.nearest(on_device[::-2, 1:129], on_device[:, 1:129]).indices
    assert np.asarray(indices).ravel().tolist() == list(range(49, -1, -2))


def test_work_split_into_batches_and_panels_gives_the_same_answer(every_path, monkeypatch):
    monkeypatch.setattr(lower, "_SCRATCH_BYTES", 130_000)
    rng = np.random.default_rng(4)
    a, b = descriptors(rng, 613, 128, "u1"), descriptors(rng, 1409, 128, "u1")
    check_nearest(every_path, a, b, 2)
    check_nearest(every_path, a[:9], b, 41)


def test_k_past_the_ranks_that_the_coarse_search_bounds(device):
    rng = np.random.default_rng(5)
    check_nearest(device, descriptors(rng, 3, 128, "f4"), descriptors(rng, 290, 128, "f4"), 300)


@pytest.mark.sweep("webgpu")
def test_wide_descriptors(device):
    rng = np.random.default_rng(6)
    check_nearest(device, descriptors(rng, 3, 40_001, "u1"), descriptors(rng, 70, 40_001, "u1"), 2)


def test_large_values_that_differ_a_little(device):
    assert nearest(device, np.float32([[100000]]), np.float32([[100003]])) == ([[3]], [[0]])


def test_float16_sums_do_not_overflow(device):
    distances, _ = nearest(device, np.full((1, 128), 23, np.float16), np.zeros((1, 128), np.float16))
    assert distances == [[np.float32(np.sqrt(67712))]]


def test_bytes_do_not_wrap(device):
    assert nearest(device, np.uint8([[0]]), np.uint8([[255]])) == ([[255]], [[0]])


def test_missing_neighbours_are_minus_one_and_infinity(device):
    a = np.ones((20, 128), np.float32)
    assert nearest(device, a, a[:0], 2) == ([[np.inf, np.inf]] * 20, [[-1, -1]] * 20)
    assert nearest(device, a, a[:1], 2) == ([[0, np.inf]] * 20, [[0, -1]] * 20)
    assert nearest(device, a[:0], a, 2) == ([], [])


@pytest.mark.sweep("webgpu")
@pytest.mark.slow_in_software
def test_a_tie_among_very_many_goes_to_the_first_and_the_last_is_still_seen(device):
    b = np.zeros((2**18, 1), np.float32)
    assert nearest(device, b[:1], b) == ([[0]], [[0]])
    b += 1000
    b[-1] = 999.9999
    assert nearest(device, np.float32([[0]]), b)[1] == [[2**18 - 1]]


def test_descriptors_that_differ_in_the_fifth_digit(device):
    rng = np.random.default_rng(7)
    x = (rng.uniform(1, 2, 128) * (1 + 1e-5 * rng.normal(size=(3020, 128)))).astype(np.float32)
    check_nearest(device, x[:20], x[20:], 2)


@pytest.mark.parametrize(("metric", "width"), [("l2", 128), ("cosine", 256)])
@pytest.mark.sweep("webgpu")
def test_nan_and_infinity_match_nothing_and_disturb_nothing(every_path, metric, width):
    rng = np.random.default_rng(8)
    a, b = descriptors(rng, 40, width, "f4"), descriptors(rng, 90, width, "f4")
    a[3, 7], a[9, 0], b[0, 5], b[17, 1], a[20], b[30] = np.nan, np.inf, np.nan, -np.inf, 0, 0
    b[40] = a[3]
    check_nearest(every_path, a, b, 2, metric)
    check_nearest(every_path, a, b[[0, 17, 40]], 2, metric)


@pytest.mark.sweep("cpu", "webgpu")
def test_a_hundred_thousand_against_as_many_need_no_matrix(device):
    if get_device(device).software:
        pytest.skip("10^10 pairs take minutes on a software adapter")
    rng = np.random.default_rng(9)
    a, order = descriptors(rng, 100_000, 32, "f4"), rng.permutation(100_000)
    b = a[order] + np.float32(0.01)
    tracemalloc.start()  # it sees the CPU's pool; a GPU could not hold the 40 GB several times over
    with ts.on(device):
        indices = ts.nearest(b, a).indices
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(indices[:, 0], order)
    assert peak < 200e6


def test_the_same_input_gives_the_same_bits(device):
    rng = np.random.default_rng(10)
    a, b = descriptors(rng, 200, 128, "f4"), descriptors(rng, 900, 128, "f4")
    first = nearest(device, a, b, 2)
    assert all(nearest(device, a, b, 2) == first for _ in range(4))


@pytest.mark.parametrize(
    ("shapes", "dtype", "options", "error", "message"),
    [
        ([(3, 4), (3, 5)], "f4", {}, ValueError, r"\(3, 4\) and \(3, 5\)"),
        ([(4,), (3, 4)], "f4", {}, ValueError, r"\(4,\) and"),
        ([(3, 0), (3, 0)], "f4", {}, ValueError, "width must be from 1"),
        ([(1, 2**17 + 1)] * 2, "u1", {}, ValueError, "to 131072"),
        ([(3, 4)] * 2, "f8", {}, TypeError, "a is float64"),
        ([(3, 4)] * 2, "f4", {"metric": "hamming"}, TypeError, "packbits"),
        ([(3, 4)] * 2, "f4", {"metric": "l1"}, ValueError, "'l1'"),
        ([(3, 4)] * 2, "f4", {"k": 0}, ValueError, "k must be at least 1"),
    ],
)
def test_bad_arguments_are_named(shapes, dtype, options, error, message):
    with pytest.raises(error, match=f"nearest: .*{message}"):
        ts.nearest(*(np.zeros(shape, dtype) for shape in shapes), **options)
