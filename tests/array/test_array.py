import numpy as np
import pytest

import tensight as ts
from support.dtypes import DTYPES
from tensight.backends import get_device

VIEWS = [
    np.s_[:],
    np.s_[::-1],
    np.s_[1:, ::2],
    np.s_[2],
    np.s_[:, 3, 1:8],
    np.s_[-1, -2, -3],
    np.s_[3:3],
    np.s_[:, ::-3, 5:6],
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_views_read_back_as_numpy_s_do(device, dtype):
    if not get_device(device).supports(dtype):
        pytest.skip(f"this adapter has no {dtype}")
    host = np.random.default_rng(0).integers(-100, 100, (5, 7, 9)).astype(dtype)
    array = ts.asarray(host, device=device)
    assert (array.shape, array.dtype, array.device, len(array)) == (host.shape, dtype, get_device(device), 5)
    for view in VIEWS:
        np.testing.assert_array_equal(np.asarray(array[view]), host[view], strict=True)
        np.testing.assert_array_equal(np.asarray(ts.ascontiguousarray(array[view])), host[view], strict=True)


def test_odd_host_layouts_arrive_whole(device):
    host = np.arange(24, dtype=np.float32).reshape(4, 6)
    misaligned = np.frombuffer(b"\0" + host.tobytes(), np.float32, offset=1).reshape(4, 6)
    field = np.zeros(5, "u1,f4")["f1"]
    for given in (host.T, host.astype(">f4"), np.broadcast_to(host[0], (3, 6)), misaligned, field):
        np.testing.assert_array_equal(
            np.asarray(ts.ascontiguousarray(ts.asarray(given, device=device))), given
        )


def test_float16_conversion_rounds_as_numpy_does(device):
    rng = np.random.default_rng(0)
    edges = [0, np.inf, -np.inf, np.nan, 65519, 65520, 1e9, 2049, 2051, 3e-8, 2.9e-8]
    host = np.float32([*edges, *(rng.normal(size=500) * 10 ** rng.uniform(-9, 5, 500))])
    with np.errstate(over="ignore"):
        expected = host.astype(np.float16)
    halves = ts.asarray(ts.asarray(host, device=device), "float16")
    np.testing.assert_array_equal(np.asarray(halves), expected, strict=True)
    np.testing.assert_array_equal(np.asarray(ts.asarray(halves, "float32")), expected)


def test_the_cpu_shares_numpy_s_memory_and_respects_read_only():
    host = np.arange(6.0)
    assert np.shares_memory(np.asarray(ts.asarray(host)), host)
    host.flags.writeable = False
    assert not np.asarray(ts.asarray(host)).flags.writeable


def test_a_result_outlives_later_calls():
    results = [ts.ascontiguousarray(np.full((50, 60), n, np.int32).T) for n in range(5)]
    assert [np.unique(result).tolist() for result in results] == [[n] for n in range(5)]


def test_arrays_on_different_devices_are_refused_by_name(minimal_webgpu):
    host = np.ones((3, 4), np.float32)
    with pytest.raises(ValueError, match=r"nearest: .* webgpu:0 and cpu"):
        ts.nearest(ts.asarray(host, device=minimal_webgpu), ts.asarray(host))


def test_a_dtype_that_is_missing_is_refused_not_narrowed(minimal_webgpu):
    with pytest.raises(TypeError, match='has no float64; convert with dtype="float32"'):
        ts.asarray(np.ones(3), device=minimal_webgpu)
    with pytest.raises(TypeError, match="complex64 is not supported"):
        ts.asarray(np.ones(3, np.complex64))


def test_an_array_larger_than_a_binding_is_copied_in_windows(minimal_webgpu):
    host = np.arange(36 << 20, dtype=np.int32).reshape(-1, 4096)
    np.testing.assert_array_equal(
        np.asarray(ts.asarray(host, device=minimal_webgpu)[::-7, ::5]), host[::-7, ::5]
    )


def test_past_a_device_s_limits_the_error_names_the_limit(minimal_webgpu):
    with pytest.raises(MemoryError, match="max-buffer-size"):
        ts.asarray(np.zeros(257 << 20, np.uint8), device=minimal_webgpu)
    large = ts.asarray(np.zeros((300_000, 128), np.float32), device=minimal_webgpu)
    with pytest.raises(ValueError, match="max-storage-buffer-binding-size"):
        ts.nearest(large[:5], large)


def test_more_workgroups_than_an_axis_holds(device):
    host = np.arange(65535 * 64 + 1, dtype=np.int32)
    np.testing.assert_array_equal(np.asarray(ts.asarray(host, device=device)[::-1]), host[::-1])


def test_a_view_that_spans_more_than_2_to_the_31_elements():
    host = np.zeros(2**31 + 5, np.uint8)  # untouched pages cost nothing
    host[[0, 2**30 + 1, 2**31 + 2]] = 1, 2, 3
    assert ts.ascontiguousarray(host[:: 2**30 + 1]).tolist() == [1, 2, 3]


def test_bad_indices_are_index_errors():
    array = ts.asarray(np.ones((2, 3)))
    for index in (2, (0, -4), (0, 0, 0)):
        with pytest.raises(IndexError, match=r"\(2, 3\)"):
            array[index]
