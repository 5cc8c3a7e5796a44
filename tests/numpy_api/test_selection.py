"""Writing by index, `ufunc.at`, and what selecting and counting do besides giving NumPy's values."""

import math

import numpy as np
import pytest

import tensight as ts
from support.offline import CompileForCuda
from support.planning import survey
from tensight.array import empty
from tensight.array.recording import NotRecordable
from tensight.ops.indexing.scatter import Updates, scatter, segment_sum
from tensight.routines.selection import ufunc_at

RNG = np.random.default_rng(0)
IMAGE = RNG.integers(0, 200, (6, 7, 3))
YS, XS, MASK = RNG.integers(-6, 6, 90), RNG.integers(-7, 7, 90), RNG.random((6, 7)) < 0.4
COLOURS = RNG.integers(0, 50, (90, 3))


def both(device, host, change):
    """Apply `change(array, library, upload)` to a copy in NumPy and to one on the device, and compare them."""
    expected, found = host.copy(), ts.asarray(host.copy(), device=device)
    change(expected, np, lambda x: x)
    change(found, ts, lambda x: ts.asarray(x, device=device))
    np.testing.assert_array_equal(np.asarray(found), expected, strict=True)


def at(xp, name, *args):
    return getattr(np, name).at(*args) if xp is np else ufunc_at(name, *args)


@pytest.mark.sweep("cpu-", "webgpu-")
def test_of_duplicate_indices_the_last_wins(every_path):
    def change(x, _, up):
        x[up(YS.astype("i4")), up(XS.astype("i4"))] = up(COLOURS.astype("u1"))
        x[[1, 1, -1], 2, [0, 0, 2]] = [7, 8, 9]
        x[[4, 4]] = up(COLOURS[:14].reshape(2, 7, 3).astype("u1"))

    both(every_path, IMAGE.astype("u1"), change)


@pytest.mark.sweep("webgpu")
def test_masks_and_mixed_indices(device):
    def change(x, _, up):
        x[up(MASK)] = up(COLOURS[: MASK.sum()].astype("u1"))
        x[up(~MASK), 1] = 3
        x[:, MASK[0]] = [1, 2, 3]
        x[[0, 5], ..., None, [2, 1]] = np.arange(7)[:, None]
        x[::-1, [3, 1]] += 2
        x[[]] = 1

    both(device, IMAGE.astype("u1"), change)


def test_sources_and_indices_may_overlap_the_target(device):
    def change(x, _, up):
        x[up(np.arange(1, 40))] = x[:-1] if isinstance(x, ts.Array) else x[:-1].copy()
        x[x if isinstance(x, ts.Array) else x.copy()] = up(np.arange(40))

    both(device, RNG.permutation(40), change)


def test_an_index_out_of_bounds_changes_nothing(device):
    x = ts.zeros(4, "f4", device=device)
    for index in ([0, 4], ts.asarray([0, -5], device=device)):
        for write in (x.__setitem__, lambda *args: ufunc_at("add", x, *args), lambda *args: ts.put(x, *args)):
            with pytest.raises(IndexError, match="out of bounds for axis 0"):
                write(index, 1)
    with pytest.raises(ValueError, match=r"\(3,\) does not broadcast to \(2,\)"):
        x[[0, 1]] = [1, 2, 3]
    with pytest.raises(IndexError, match="index 4 is out of bounds"):  # so many are checked as they are added
        ufunc_at("add", x, ts.asarray([0, 1, 4, -1, 2], device=device), 1)
    assert not np.asarray(x).any()


def test_writing_under_compile():
    def change(x, index):
        x[[2, 0, 2]] = x[:3] + 1
        x[x[:, 0] > 4] = x[0]
        ufunc_at("add", x, [1, 1], 1.5)
        ts.put(x, index, -1, mode="clip")
        return ts.histogram(x, 3, (0, 9))[0]

    expected, found, index = (
        np.arange(8, dtype="f4").reshape(4, 2),
        ts.arange(8, dtype="f4"),
        np.array([-3, 99]),
    )
    counts = change(ts.asarray(expected), ts.asarray(index))
    assert ts.compile(change)(found.reshape(4, 2), ts.asarray(index)).tolist() == counts.tolist()
    assert found.tolist() == expected.ravel().tolist() == [-1, 4, 5, 6, 3, 4, 3, -1]
    with pytest.raises(NotRecordable):  # the bounds of indices on the device would have to be read
        ts.compile(lambda x, index: x.__setitem__(index, 0))(found, ts.asarray(index))


@pytest.mark.sweep(
    keep=lambda name, dtype: (name, dtype) in [("add", "f4"), ("minimum", "f4"), ("add", "i8")]
)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("add", "f4"), ("add", "i8"), ("subtract", "u1"), ("minimum", "f4"), ("maximum", "f8"), ("multiply", "i4"),
        ("logical_or", "?"),
    ],
)  # fmt: skip
def test_ufunc_at(device, name, dtype):
    values = ((COLOURS - 20) * (2**55 + 1 if dtype == "i8" else 1)).astype(dtype)

    def change(x, xp, up):
        at(xp, name, x, (up(YS), up(XS)), up(values))
        at(xp, name, x, ([1, 1, 5], [2, 2, 0]), up(values[:3]))  # few updates for so many rows

    both(device, IMAGE.astype(dtype), change)


@pytest.mark.sweep(keep=lambda dtype: dtype == "f4")
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_sums_are_accurate_in_each_bin_and_repeat(device, dtype):
    rng, inf, big = np.random.default_rng(1), np.inf, np.finfo(dtype).max
    groups = [
        rng.random(100_000), rng.normal(size=50) * 1e-25, rng.normal(size=50) * 1e25, [1, 2**-20, -1], [],
        [1, inf, inf], [-inf, 1], [inf, -inf], [np.nan, inf], [big, big],
    ]  # fmt: skip
    groups = [np.asarray(group, dtype) for group in groups]
    labels, values = np.repeat(np.arange(10), list(map(len, groups))), np.concatenate(groups)
    results = []
    for _ in range(2):
        ufunc_at("add", sums := ts.zeros(10, dtype, device=device), labels, values)
        results.append(np.asarray(sums))
    expected = [*map(math.fsum, groups[:5]), inf, -inf, np.nan, np.nan, inf]
    np.testing.assert_allclose(results[0], expected, 3e-7 if dtype == "f4" else 1e-13)
    assert results[0].tobytes() == results[1].tobytes()


@pytest.mark.slow_in_software
@pytest.mark.parametrize("spread", [0, 3, 15])
def test_sums_of_rows_of_mixed_sizes(device, spread):
    rng = np.random.default_rng(2)
    labels, values = (
        rng.integers(0, 9000, 40_001),
        rng.normal(size=(40_001, 3)) * (rng.random((40_001, 1)) < 0.9),
    )
    values = (values * np.exp(spread * rng.normal(size=values.shape))).astype("f4")
    ufunc_at("add", sums := ts.zeros((9000, 3), "f4", device=device), labels, values)
    np.add.at(expected := np.zeros((9000, 3)), labels, values)
    np.add.at(magnitudes := np.zeros((9000, 3)), labels, abs(values))
    assert (abs(np.asarray(sums) - expected) <= 2e-7 * abs(expected) + 1e-10 * magnitudes).all()


@pytest.mark.sweep(keep=lambda dtype: dtype == "u1")
@pytest.mark.parametrize("dtype", ["u1", "i4"])
def test_counts_of_many_values(device, dtype):
    labels = (np.random.default_rng(2).random(300_001) ** 8 * (256 if dtype == "u1" else 20_000)).astype(
        dtype
    )
    assert np.array_equal(np.asarray(ts.bincount(ts.asarray(labels, device=device))), np.bincount(labels))


WRITES = {
    "put": lambda x, xp, up: xp.put(x.T, up(np.array([3, -1, 3, 8])), [1, 2, 3]),
    "put_wrap": lambda x, xp, up: xp.put(x, up(np.array([50, -50])), 1, mode="wrap"),
    "putmask": lambda x, xp, up: xp.putmask(x, up(MASK), up(np.float32([1, 2, 3, 4]))),
    "copyto": lambda x, xp, up: xp.copyto(x, up(np.arange(7.0)), where=up(MASK)),
    "put_along_axis": lambda x, xp, up: xp.put_along_axis(x, up(XS[:12].reshape(6, 2)), [8, 9], 1),
    "fill_diagonal": lambda x, xp, up: xp.fill_diagonal(x, [1, 2]),
    "fill_diagonal_wrap": lambda x, xp, up: xp.fill_diagonal(x[:, :2], 1, wrap=True),
}


@pytest.mark.sweep("webgpu")
@pytest.mark.parametrize("name", WRITES)
def test_functions_that_write(device, name):
    both(device, host := IMAGE[..., 0].astype("f4"), WRITES[name])
    expected = host.copy()
    WRITES[name](expected, np, np.asarray)
    with ts.on(device):
        WRITES[name](host, ts, np.asarray)
    np.testing.assert_array_equal(host, expected)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (TypeError, "cannot be stored in place", lambda x: ufunc_at("add", x, [0], 0.5)),
        (TypeError, "no numpy.power.at", lambda x: ufunc_at("power", x, [0], 2)),
        (TypeError, "copyto: float64 cannot be cast", lambda x: ts.copyto(x, 0.5)),
        (TypeError, "put: it writes into an array", lambda x: ts.put([1], 0, 1)),
        (ValueError, "bincount: values cannot be negative", lambda x: ts.bincount(x - 1)),
        (ValueError, "repeat: a count cannot be negative", lambda x: ts.repeat(x, x - 1)),
        (IndexError, "out of bounds", lambda x: ts.take_along_axis(x, x + 1)),
        (IndexError, "out of bounds", lambda x: ts.compress([1, 0, 0, 1], x)),
        (ValueError, "not finite", lambda x: ts.histogram(np.float32([0, np.nan]))),
        (TypeError, "estimator 'auto'", lambda x: ts.histogram(x, "auto")),
    ],
)
def test_errors(error, message, call):
    with pytest.raises(error, match=message):
        call(ts.arange(3))


def _scatters(device, count, bins):
    labels, values = empty((count,), np.dtype("i8"), device), empty((count, 3), np.dtype("f4"), device)
    sums = segment_sum(labels, values, bins, values.dtype)
    segment_sum(labels, None, bins, labels.dtype)
    for rule in (None, "minimum"):
        scatter(sums, Updates(labels, values), rule)


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_new_sizes_need_few_traces(kind):
    sizes = np.random.default_rng(3).integers((3000, 20), (90_000, 900), (60, 2)).tolist()
    found = survey(kind, _scatters, sizes)
    assert found.traces <= 30, found


@pytest.mark.exhaustive
def test_the_kernels_compile_for_cuda():
    pytest.importorskip("cupy")
    _scatters(CompileForCuda(90), 70_000, 10)


@pytest.mark.parametrize(("count", "bins", "row"), [(70_001, 5000, ()), (270_003, 7, ()), (90_001, 7, (3,))])
@pytest.mark.parametrize("dtype", ["f4", "u1"])
def test_the_cpu_s_threads_share_a_long_sum(count, bins, row, dtype):
    rng = np.random.default_rng(0)
    index, values = rng.integers(1 - bins, 0, count), rng.integers(0, 9, (count, *row)).astype(dtype)
    found, expected = (np.full((bins, *row), -0.0).astype(dtype) for _ in range(2))
    ts.subtract.at(found, index, values), np.subtract.at(expected, index, values)
    assert found.tobytes() == expected.tobytes()


def test_a_density_needs_no_64_bit_types(minimal_webgpu):
    """The values are so large that edges in float32 would give the wrong widths."""
    values = np.arange(10**6, 10**6 + 50, dtype="i4")
    found, _ = ts.histogram(ts.asarray(values, device=minimal_webgpu), 9, density=True)
    np.testing.assert_allclose(np.asarray(found), np.histogram(values, 9, density=True)[0], 1e-6)
