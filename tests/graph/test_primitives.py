import numpy as np
import pytest

import tensight as ts
from support.devices import required
from tensight import kernel as k
from tensight.array import call_library, empty, launch
from tensight.graph import fetched, operation, primitive


@k.kernel()
def add(out, a, b):
    x, _ = k.position()
    out[x] = a[x] + b[x]


def plus(a, b):
    out = empty(a.shape, a.dtype, a.device)
    launch(add, a.size, out, a, b)
    return out


def test_python_runs_once_for_a_layout_and_results_never_overwrite_each_other(device):
    calls = []

    @primitive
    def chain(a, b):
        calls.append(a.shape)
        total = a
        for _ in range(6):
            total = plus(total, b)
        return total, b[1:]

    rows = np.arange(8 * 192, dtype=np.int32).reshape(8, 192)
    array = ts.asarray(rows, device=device)
    results = [chain(array[n], array[7 - n]) for n in range(8)]
    assert calls == [(192,)]
    for n, (total, view) in enumerate(results):
        np.testing.assert_array_equal(np.asarray(total), rows[n] + 6 * rows[7 - n])
        np.testing.assert_array_equal(np.asarray(view), rows[7 - n, 1:])
    np.testing.assert_array_equal(
        np.asarray(chain(array[1, 3:8], array[0, 1:6])[0]), rows[1, 3:8] + 6 * rows[0, 1:6]
    )


@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_a_library_call_replays_between_launches(name):
    @primitive
    def doubled_sums(a):
        twice, sums = plus(a, a), empty(a.shape, a.dtype, a.device)
        call_library(lambda source, out: source.cumsum(out=out), twice[::-1], sums)
        return plus(sums, a)

    for n in range(3):
        found = doubled_sums(ts.asarray(np.float32([1, 2, n]), device=required(name)))
        assert np.asarray(found).tolist() == [2 * n + 1, 2 * n + 6, 3 * n + 6]


def test_a_launch_may_read_and_write_parts_of_one_buffer(device):
    array = ts.asarray(np.arange(200, dtype=np.int32), device=device)
    launch(add, 100, array[100:], array[:100], array[:100])
    assert np.asarray(array).tolist() == [*range(100), *range(0, 200, 2)]


def test_reading_on_the_host_while_recording_is_an_error(device):
    with pytest.raises(RuntimeError, match="being recorded"):
        primitive(lambda a: np.asarray(plus(a, a)))(ts.asarray(np.int32([1]), device=device))


@pytest.mark.parametrize("size", [1, 3, 5000])
@pytest.mark.parametrize("wrap", [primitive, operation])
def test_a_fetched_result_is_numpy_s_and_outlives_the_next(device, wrap, size):
    both = wrap(lambda a: (plus(a, a), fetched(plus(plus(a, a), a))))
    found = [both(ts.full(size, n, "int32", device=device)) for n in range(4)]
    for n, (kept, read) in enumerate(found):
        assert (type(kept), type(read)) == (ts.Array, np.ndarray)
        assert (kept.tolist(), read.tolist()) == ([2 * n] * size, [3 * n] * size)


@pytest.mark.parametrize("read", [lambda x, at: ts.take(x, at), lambda x, at: x[at], lambda x, at: x[at > 0]])
def test_what_must_be_fetched_cannot_be_compiled(device, read):
    x = ts.asarray(np.int32([1, 0]), device=device)
    with pytest.raises(RuntimeError, match="being recorded"):
        ts.compile(read)(x, x)
