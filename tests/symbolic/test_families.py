"""Calls that differ only in their sizes share a few symbolic plans, which give the bits of an exact plan."""

import functools
import pickle
import types

import numpy as np
import pytest

import tensight as ts
from support import processes
from support.planning import census, exact_plans, survey
from tensight.graph import operation
from tensight.transforms import parts


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


CALLS = {
    "add": lambda put, n, m: put(n, 3) + put(n, 3)[::-1] * (m / 7),
    "transposed": lambda put, n, m: put(n, m).T * put(m, 1) + n,
    "sum": lambda put, n, m: put(n, 3 * m).sum(axis=0),
    "softmax": lambda put, n, m: ts.softmax(put(n, m)[:, 1:]),
    "matmul": lambda put, n, m: put(n, m) @ put(m, 40),
    "attention": lambda put, n, m: ts.attention(put(2, n, 16), put(2, m, 16), put(2, m, 16)),
    "nearest": lambda put, n, m: ts.nearest(put(n, 32), put(m, 32)).distances,
    "conv2d": lambda put, n, m: ts.conv2d(put(8, n // 2, m // 2), put(16, 8, 3, 3), padding=1),
    "pool": lambda put, n, m: ts.avg_pool2d(put(2, n, m), 3, 2),
    "svd": lambda put, n, m: ts.linalg.svd(put(n, 3, 3)).S,
    "joined": lambda put, n, m: ts.concatenate([put(n, 2), ts.ones((m, 2), "f4", device=put(1).device)]),
}


def bits(device, sizes):
    def put(*shape):
        return ts.asarray(normal(*shape), device=device)

    return {
        (name, n, m): np.asarray(call(put, n, m)).tobytes() for name, call in CALLS.items() for n, m in sizes
    }


@pytest.mark.sweep("webgpu")
def test_bits_are_those_of_a_fresh_process_whatever_sizes_came_before(device):
    sizes = np.random.default_rng(1).integers(40, 100, (16, 2)).tolist()
    with census() as made:
        found = bits(device, sizes)
    assert made.traces >= len(CALLS)
    program = f"""
        import pickle, runpy
        from support.planning import exact_plans
        with exact_plans():
            print(pickle.dumps(runpy.run_path({__file__!r})["bits"]({device!r}, {sizes[::-1]})).hex())
    """
    expected = pickle.loads(bytes.fromhex(processes.run(program)))
    assert [case for case in expected if found[case] != expected[case]] == []


@pytest.mark.parametrize("library", ["numpy", "torch", "cupy", "jax"])
def test_every_library_s_arrays_views_and_results(library, request):
    module = request.getfixturevalue("cupy") if library == "cupy" else pytest.importorskip(library)
    put = module.numpy.asarray if library == "jax" else module.asarray
    for n in range(20, 32):
        host = normal(n, n + 3)
        x, to_host = put(host), lambda x: np.asarray(ts.asarray(x))
        results = ts.add(x[:, 2:], 1), ts.transpose(x), *ts.top_k(x.T, n // 2), ts.reshape(x, (-1,))
        order = np.argsort(-host.T, 1)[:, : n // 2]
        expected = host[:, 2:] + 1, host.T, np.take_along_axis(host.T, order, 1), order, host.ravel()
        for result, wanted in zip(results, expected, strict=True):
            assert type(result) is type(x)
            np.testing.assert_array_equal(to_host(result), wanted)


def test_a_size_that_recurs_gets_an_exact_plan_and_random_ones_do_not():
    double = operation(lambda x: x * 2)
    with census() as made:
        for n in np.random.default_rng(0).integers(3000, 4000, 500):
            double(ts.zeros(n, "f4"))
        before = made.exact_plans
        for _ in range(40):
            double(ts.zeros(3500, "f4"))
    assert before <= 4  # two for each of the two functions
    assert made.exact_plans == before + 2


def test_a_planner_that_pins_its_size_soon_stops_being_traced():
    pinning = operation(lambda x: x[: len(x) // 2] * 2)
    with census() as made:
        assert all(pinning(ts.ones(n, "f4")).shape == (n // 2,) for n in range(10, 200))
    assert made.traces < 40


def test_an_error_at_a_new_size_is_that_of_an_exact_plan():
    for n in range(5, 12):
        ts.add(np.ones((n, 3), "i2"), np.ones((n, 3), "i2"))
        ts.add(np.ones(3, "i1"), 10 * n)
    with pytest.raises(ValueError, match=r"add: shapes \(7, 3\) and \(9, 3\) do not broadcast"):
        ts.add(np.ones((7, 3), "i2"), np.ones((9, 3), "i2"))
    with pytest.raises(OverflowError):
        ts.add(np.ones(3, "i1"), 130)


@pytest.mark.sweep("webgpu")
def test_a_function_that_is_planned_in_parts_takes_floats_sizes_and_writes(device, monkeypatch):
    monkeypatch.setattr(parts, "_FEWEST_WITHOUT_CONVOLUTION", 0)
    held = ts.asarray(normal(16), device=device)

    def changing(x, y, rate, count):
        y[1:] *= held
        return block(x, y, rate, count)

    dynamic = ts.compile(changing, dynamic=True)
    with census() as made:
        for n, m in [(75, 81), (88, 72), (71, 77)]:
            given = [[ts.asarray(normal(size, 16), device=device) for size in (n, m)] for _ in range(2)]
            found, expected = dynamic(*given[0], n / 7, 9), ts.compile(changing)(*given[1], n / 7, 9)
            for a, b in zip((*found, given[0][1]), (*expected, given[1][1]), strict=True):
                np.testing.assert_array_equal(a, b)
    assert made.part_traces


def block(x, y, rate, count):
    """Uses sizes as numbers, in slices, in shapes and in its result."""
    mixed = ts.attention(x, y, y) @ normal(16, 16) + normal(16)
    ramp = ts.arange(x.shape[0], dtype="f4", device=x.device)[:, None] / y.shape[0]
    mixed = ts.maximum(mixed + x, 0) * rate + ramp
    mixed[0] = 0
    return mixed[1 : count + 1].T, ts.concatenate([x, y]).reshape(-1, 4).mean(axis=1), x.shape[0] + 1


@pytest.mark.sweep("webgpu")
def test_a_dynamic_function_is_traced_for_few_of_its_sizes_and_gives_a_static_one_s_bits(device):
    traced = []
    dynamic = ts.compile(lambda *args: (traced.append(1), block(*args))[1], dynamic=True)
    for n, m, count in np.random.default_rng(2).integers(70, 90, (30, 3)).tolist():
        args = (
            ts.asarray(normal(n, 16), device=device),
            ts.asarray(normal(m, 16), device=device),
            n / m,
            count // 2,
        )
        for found, expected in zip(dynamic(*args), ts.compile(block)(*args), strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)
    assert len(traced) <= 15


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_a_dynamic_function_over_many_sizes(kind):
    function = ts.compile(lambda x, y: ts.softmax(x * 2 + y.mean(axis=0))[1:].T / x.shape[0], dynamic=True)
    sizes = np.random.default_rng(3).integers(1500, 4000, (200, 2)).tolist()
    made = survey(kind, lambda device, n, m: function(device.array(n, 64), device.array(m, 64)), sizes)
    assert made.exact_plans == 0 < made.traces <= 8


def test_a_dynamic_function_branches_on_sizes_and_follows_its_state():
    state = type("State", (), {"gain": 2.0})()

    @ts.compile(dynamic=True)
    def scaled(x, limit):
        return x * state.gain if x.shape[0] > 6 and is_high(limit) else -x

    def is_high(limit):
        return limit > 0.5

    for state.gain in (2.0, 3.0):
        for n, limit in ((5, 1.0), (7, 1.0), (8, 0.0), (6, 1.0), (9, 1.0)):
            assert scaled(np.ones(n, "f4"), limit).tolist() == [state.gain if n > 6 and limit else -1] * n


def test_a_size_that_a_dynamic_function_stored_says_so():
    stored = []
    ts.compile(lambda x: (stored.append(x.shape[0]), x + 1)[1], dynamic=True)(np.ones(5))
    with pytest.raises(RuntimeError, match="return it from the function"):
        stored[0] + 1


def test_a_table_that_a_dynamic_function_caches_by_size_is_right():
    table = functools.cache(lambda n: ts.arange(n, dtype="f4"))
    function = ts.compile(lambda x: x + table(x.shape[0]), dynamic=True)
    with exact_plans():
        table(6)
    for n in (5, 6, 7, 5, 7, 8):
        assert function(np.zeros(n, "f4")).tolist() == list(range(n))


def test_a_dynamic_function_keeps_its_bits_when_a_size_recurs_and_gets_an_exact_plan(device):
    weights, x = normal(32, 32), ts.asarray(normal(70, 32), device=device)
    function = ts.compile(lambda x: ((x @ weights) / x.shape[0], x.shape[0] * 2), dynamic=True)
    (holding := ts.compile(lambda x: x @ weights))(
        x
    )  # packs the weights, whose own plans must not be counted
    with census() as made:
        results = [function(x) for _ in range(30)]
    assert made.traces == 1 <= made.exact_plans
    del holding
    assert len({(np.asarray(y).tobytes(), type(y.shape[0]), count) for y, count in results}) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x, k: ts.percentile(x, k),
        lambda x, k: ts.quantile(x, 1 / x.shape[0]),
        lambda x, k: x + (1 if type(k) is int and type(x[1:].shape[0]) is int else 2),
        lambda x, k: x.astype(ts.result_type(x, x.shape[0])),
        lambda x, k: (
            x.sum(),
            slice(0, x.shape[0]),
            types.SimpleNamespace(shape=x.shape, rows=x.shape[0] + k),
        ),
    ],
)
def test_a_symbolic_number_acts_as_a_real_one(function):
    dynamic = ts.compile(function, dynamic=True)
    for size in (4, 7, 9):
        x = np.arange(size, dtype="f4")
        assert repr(dynamic(ts.asarray(x), size * 3)) == repr(function(ts.asarray(x), size * 3))
