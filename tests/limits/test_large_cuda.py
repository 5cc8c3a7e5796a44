"""Arrays past 2^31 elements, whose launches also pass the 65,535 blocks that a grid's y and z axes hold."""

import numpy as np
import pytest

import tensight as ts
from support.periodic import CASES, Case, all_true, beside, draw

FAR = 2**31 + 2**20 + 5


def check_periods(cupy, case, periods):
    period = cupy.asarray(case.period())
    x = cupy.empty((periods, *period.shape), period.dtype)
    x[...] = period
    found = case.run(ts.asarray(x.reshape(-1, *case.item)))
    del x
    case.check([cupy.asarray(out) for out in found], periods, cupy)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_past_2_to_the_31_elements(large_cuda, case):
    check_periods(large_cuda, case, case.periods_past(2**31))


def test_reductions_of_one_long_axis(large_cuda):
    x = large_cuda.ones(FAR, "i1")
    x[-2], x[-3] = 5, 0
    assert [f(x).item() for f in (ts.sum, ts.max, ts.argmax, ts.argmin, ts.all)] == [
        FAR + 3, 5, FAR - 2, FAR - 3, False,
    ]  # fmt: skip
    assert ts.sum(x.reshape(-1, 1)[1:].reshape(-1, 4), 0).tolist() == [FAR // 4 + n for n in (0, -1, 4, 0)]


def test_cumsum_of_one_long_axis(large_cuda):
    found = ts.cumsum(large_cuda.ones(FAR, "i1"), dtype="i1")
    period = large_cuda.arange(1, 257).astype("i1")
    assert all_true(found[:-5].reshape(-1, 256) == period)
    assert found[-5:].tolist() == [1, 2, 3, 4, 5]


def test_softmax_and_a_product_of_one_long_axis(large_cuda):
    x = large_cuda.zeros(FAR, "f2")
    x[-1] = x[3] = 40
    found = ts.softmax(x)
    assert [found[3].item(), found[-2].item(), found[-1].item()] == [0.5, 0, 0.5]
    assert ts.matmul(x, x).item() == 3200


@pytest.mark.parametrize("long_side", ["rows", "columns", "sum"])
def test_a_matrix_product_with_a_side_past_2_to_the_31(large_cuda, long_side):
    line = ts.zeros(FAR + 4, "f2", device="cuda")
    line[-5] = 2
    windows, small = line.restrided((FAR, 5), (1, 1)), ts.full((5, 2), 3, "f2", device="cuda")
    if long_side == "sum":
        assert ts.matmul(windows.T, windows).tolist() == (4 * np.eye(5)).tolist()
    else:
        found = windows @ small if long_side == "rows" else (small.T @ windows.T).T
        assert found[-6:].tolist() == [[0, 0], *[[6, 6]] * 5]


def test_indices_past_2_to_the_31(large_cuda):
    x = ts.zeros(FAR, "i1", device="cuda")
    x[-2] = 5
    assert ts.take(x, [FAR - 2, -2, -1]).tolist() == [5, 5, 0]
    assert x[ts.asarray(np.int32([-2, 1]), device="cuda")].tolist() == [5, 0]
    assert ts.pad(x, 2, "reflect")[-4:].tolist() == [5, 0, 5, 0]
    assert ts.arange(FAR, dtype="i4", device="cuda")[2**31 - 1].item() == 2**31 - 1


def test_pooling_indices_of_one_large_plane(large_cuda):
    x = large_cuda.zeros((1, 1, 46_400, 46_400), "i1")
    x[0, 0, -2, -3] = 5
    values, indices = ts.max_pool2d(x, 4, return_indices=True)
    assert (values[0, 0, -1, -1].item(), indices[0, 0, -1, -1].item()) == (5, 46_399 * 46_400 - 3)


def test_sampling_one_large_image(large_cuda):
    x = large_cuda.zeros((1, 1, 46_400, 46_400), "f2")
    x[0, 0, -1, -1] = 5
    assert ts.grid_sample(x, large_cuda.ones((1, 1, 1, 2), "f4"), align_corners=True).item() == 5


def test_attention_to_keys_past_2_to_the_31_elements(large_cuda):
    store = large_cuda.zeros((1, 8200, 2**18), "f2")
    keys = store[..., :64]
    keys[0, -1] = 2
    assert all_true(ts.attention(large_cuda.full((1, 40, 64), 2, "f2"), keys, keys) == 2)


def test_attention_with_a_mask_past_2_to_the_31_elements(large_cuda):
    x = large_cuda.asarray(draw((1, 46_400, 16), "f2"))
    mask = large_cuda.eye(46_400, dtype=bool)
    assert all_true(ts.attention(x, x, x, mask=mask) == x)


def test_neighbours_among_targets_past_2_to_the_31_elements(large_cuda):
    queries = large_cuda.asarray(draw((3, 128), "i1"))
    targets = large_cuda.zeros((FAR // 128, 128), "i1")
    targets[...] = large_cuda.arange(len(targets)).astype("i1")[:, None]
    targets[-3:] = queries
    rows = list(range(len(targets) - 3, len(targets)))
    assert ts.nearest(queries, targets).indices[:, 0].tolist() == rows
    assert ts.match(targets, queries, max_distance=1, mutual=True).indices[:, 0].tolist() == rows


def test_searching_and_counting_past_2_to_the_31(large_cuda):
    x = ts.zeros(FAR, "i1", device="cuda")
    x[ts.asarray([3, FAR - 2], device="cuda")] = 5
    assert ts.count_nonzero(x).item() == 2
    x[3], x[-1] = 0, 7
    assert ts.searchsorted(x, [1, 6, 9]).tolist() == [FAR - 2, FAR - 1, FAR]
    ts.add.at(x, [FAR - 1, 1, FAR - 1], 2)
    assert (x[-1].item(), x[1].item()) == (11, 2)


def test_random_numbers_past_2_to_the_31(large_cuda):
    x = ts.random.default_rng(0, device="cuda").integers(0, 100, FAR, dtype="i1")
    assert x[2**31 :].mean().item() == pytest.approx(49.5, abs=0.2)
    assert (x[2**31 :] == x[: FAR - 2**31]).mean().item() < 0.02


def _gradient(function):
    return lambda x: ts.grad(lambda x: (function(x) ** 2).sum(dtype="f4"))(x)


def _filtered(x, weight):
    return ts.grad(lambda x, weight: (ts.conv2d(x, weight, padding=1) ** 2).sum(dtype="f4"))(x, weight)


CUDA_CASES = [
    Case("sort-short-rows", "i1", (9,), ts.sort),
    Case("conv-planar-pointwise", "f4", (128, 28, 28), lambda x: ts.conv2d(x, beside(x, 128, 128, 1, 1))),
    Case("conv-gradient", "f2", (32, 17, 19), lambda x: _filtered(x, beside(x, 32, 32, 3, 3))),
    Case("softmax-gradient", "f2", (301,), _gradient(ts.softmax)),
    Case("eigh", "f4", (3, 3), ts.linalg.eigvalsh),
    Case("qr", "f4", (3, 3), lambda x: ts.linalg.qr(x, mode="r")),
]


@pytest.mark.parametrize("case", CUDA_CASES, ids=lambda case: case.name)
def test_composed_operations_past_2_to_the_31_elements(large_cuda, case):
    check_periods(large_cuda, case, case.periods_past(2**31))


def test_what_counts_in_32_bits_says_so(cupy):
    long = ts.broadcast_to(ts.zeros(1, "i1", device="cuda"), (FAR,))
    with pytest.raises(ValueError, match=r"top_k: .*2\*\*31"):
        ts.top_k(long, 1)
    for call in ts.nonzero, ts.sort, ts.bincount:
        with pytest.raises(ValueError, match=r"2\*\*31|32-bit"):
            call(long)
    with pytest.raises(ValueError, match="nearest: indices are int32"):
        ts.nearest(long[:3, None], long[:, None])
