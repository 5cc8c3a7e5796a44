import numpy as np
import pytest

import tensight as ts
from tensight import kernel as k
from tensight.array import launch
from tensight.kernel import Target, Variant
from tensight.kernel.codegen.wgsl import print_wgsl

RNG_SEED = 7


def run(device, kernel, grid, *args, **constants):
    """Launch on copies of the NumPy arguments, and return what the first became."""
    args = [ts.asarray(x.copy(), device=device) if isinstance(x, np.ndarray) else x for x in args]
    launch(kernel, grid, *args, **constants)
    return np.asarray(args[0])


@k.kernel()
def apply(out, *inputs, function):
    x, _ = k.position()
    out[x] = function(*(array[x] for array in inputs))


@pytest.mark.parametrize("width", [1, 15, 16, 17, 300])
def test_each_thread_of_a_grid_runs_once_and_no_other(every_path, width):
    @k.kernel(block=(32, 4))
    def number(out, pitch):
        x, y = k.position()
        out[y * pitch + x] = out[y * pitch + x] + 1000 * y + x + 1

    expected = np.zeros((8, 320), np.int32)
    expected[:7, :width] = 1000 * np.arange(7)[:, None] + np.arange(width) + 1
    np.testing.assert_array_equal(run(every_path, number, (width, 7), np.zeros_like(expected), 320), expected)


def test_threads_take_their_own_branches_and_loop_counts(every_path):
    @k.kernel()
    def collatz(out):
        x, _ = k.position()
        n, steps = k.var(x + 1), k.var(0)
        with k.while_(lambda: n != 1):
            with k.if_(n % 2 == 0):
                n.set(n // 2)
            with k.else_():
                n.set(3 * n + 1)
            steps.set(steps + 1)
        for _ in k.loop(0, x % 3):
            steps.set(steps + 1000)
        out[x] = steps

    def steps(n):
        return 0 if n == 1 else 1 + steps(3 * n + 1 if n % 2 else n // 2)

    expected = [steps(x + 1) + x % 3 * 1000 for x in range(77)]
    assert run(every_path, collatz, 77, np.zeros(77, np.int32)).tolist() == expected


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float16", "float32"])
def test_strided_reversed_wide_and_masked_loads(every_path, dtype):
    @k.kernel()
    def mix(out, data):
        x, _ = k.position()
        three, pair = data.load_wide(x * 3, 3), data.load_wide(x * x % 50, 2)
        masked = data.load(x + k.where(x < 20, 0, 10**8), x < 20)
        out.store_wide(x * 2, [three[0] + three[2] + data[x * 7], data[60 - x] + pair[1] + masked + data[5]])

    data, x = np.random.default_rng(RNG_SEED).integers(0, 60, 400).astype(dtype), np.arange(53)
    first = data[x * 3] + data[x * 3 + 2] + data[x * 7]
    second = data[60 - x] + data[x * x % 50 + 1] + data[x] * (x < 20) + data[5]
    found = run(every_path, mix, 53, np.zeros((53, 2), dtype), data)
    np.testing.assert_array_equal(found, np.stack([first, second], 1))


def test_local_arrays_are_private_to_each_thread(every_path):
    @k.kernel()
    def histogram(out):
        x, _ = k.position()
        bins = k.local(5, k.i32)
        for at in k.loop(0, 5):
            bins[at] = 0
        for n in k.loop(0, 11):
            bins[n * x % 5] = bins[n * x % 5] + 1
        out[x] = bins[0] * 100 + bins[x % 5]

    counts = [np.bincount(np.arange(11) * x % 5, minlength=5) for x in range(40)]
    expected = [count[0] * 100 + count[x % 5] for x, count in enumerate(counts)]
    assert run(every_path, histogram, 40, np.zeros(40, np.int32)).tolist() == expected


def test_atomics_count_every_thread(every_path):
    @k.kernel()
    def tally(out):
        x, _ = k.position()
        with k.if_(x % 3 != 0):
            out.atomic("add", x % 2, 1)
            out.atomic("max", 2, x)

    assert run(every_path, tally, 300_000, np.zeros(3, np.int32)).tolist() == [100_000, 100_000, 299_999]


def test_subgroup_operations(every_path):
    lanes = every_path.target.lanes

    @k.kernel(subgroup=True)
    def share(out, data):
        lane, subgroup = k.position()
        at = subgroup * lanes + lane
        value = data[at]
        results = [k.subgroup.sum(value), k.subgroup.min(value), k.subgroup.max(value)]
        results += [k.subgroup.inclusive_scan(value), k.subgroup.shuffle_up(value)]
        out.store_wide(at * 6, [*results, k.subgroup.sums([value * n for n in (1, 2, 3, 4)])])

    data = np.random.default_rng(RNG_SEED).integers(-99, 99, (5, lanes), np.int32)
    whole = [reduce(data, axis=1, keepdims=True) for reduce in (np.sum, np.min, np.max)]
    below = np.concatenate([data[:, :1], data[:, :-1]], 1)
    expected = np.broadcast_arrays(*whole, data.cumsum(1), below, whole[0] * (np.arange(lanes) % 4 + 1))
    found = run(every_path, share, 5, np.zeros((5, lanes, 6), np.int32), data)
    np.testing.assert_array_equal(found, np.stack(expected, 2))


@pytest.mark.parametrize(
    ("function", "reference", "tolerance"),
    [
        (lambda a, b: k.exp2(a * 30.0) / k.exp2(k.floor(a * 30.0)), lambda a, b: 2 ** (a * 30 % 1), 1e-5),
        (lambda a, b: k.cos_sin(a)[0], lambda a, b: np.cos(2 * np.pi * a), 1e-6),
        (lambda a, b: k.cos_sin(a)[1], lambda a, b: np.sin(2 * np.pi * a), 1e-6),
        (k.atan2, lambda a, b: np.arctan2(a, b) / (2 * np.pi) % 1, 3e-6),
        (lambda a, b: k.sqrt(k.rint(a * 99.0) * k.rint(a * 99.0)), lambda a, b: abs(np.rint(a * 99)), 0),
    ],
)
def test_maths_functions(device, function, reference, tolerance):
    a, b = np.random.default_rng(RNG_SEED).normal(size=(2, 999)).astype(np.float32).clip(-3.01, 3.01)
    found = run(device, apply, 999, np.zeros_like(a), a, b, function=function)
    np.testing.assert_allclose(found, reference(a.astype(float), b.astype(float)), rtol=0, atol=tolerance)


def test_pair_dot_and_popcount(every_path):
    a, b = np.random.default_rng(RNG_SEED).integers(-30000, 30000, (2, 99, 2), np.int16)
    words = [x.view(np.int32).ravel() for x in (a, b)]
    found = run(
        every_path, apply, 99, words[0], *words, function=lambda a, b: k.pair_dot(a, b) + k.popcount(a)
    )
    np.testing.assert_array_equal(
        found, (a.astype(int) * b).sum(1) + np.bitwise_count(words[0].view(np.uint32))
    )


def test_is_finite_sees_nan_and_infinity(device):
    values = np.float32([0, 3e38, np.nan, np.inf, -np.inf])
    assert run(device, apply, 5, np.zeros(5, bool), values, function=k.is_finite).tolist() == [1, 1, 0, 0, 0]


def trace(function):
    return k.kernel()(function).trace(Variant((k.f32,), (), k.i32), Target("cpu", 8))


def test_workgroup_memory_that_is_read_as_vectors_keeps_its_size():
    def staged(out):
        tile = k.shared(256, k.f32)
        out[0] = tile.load_wide(0, 4, aligned=True)[0]

    function = k.kernel()(staged).trace(Variant((k.f32,), (), k.i32), Target("webgpu", 32))
    assert "array<vec4<f32>, 64>" in print_wgsl(function)


def test_python_s_if_on_a_value_is_refused():
    with pytest.raises(TypeError, match="no truth"):
        trace(lambda out: 1 if out[0] > 0 else 0)


def test_a_value_cannot_leave_its_branch():
    def leak(out):
        with k.if_(out[0] > 0):
            inner = out[1]
        out[2] = inner

    with pytest.raises(TypeError, match="outside"):
        trace(leak)


@k.kernel()
def divided(out, numbers, divisor):
    x, _ = k.position()
    out.store_wide(2 * x, divisor.divide(numbers[x]))


def test_a_divisor_is_exact_up_to_the_last_int32(device):
    for size in (1, 2, 3, 7, 641, 65_537, 2**30, 2**30 + 1, 2**31 - 2**21):
        edges = np.array([0, size, (2**31 - 1) // size * size, 2**31 - 2])
        numbers = np.r_[edges + 1, edges, edges - 1].clip(0).astype(np.int32)
        found = run(device, divided, 12, np.zeros((12, 2), np.int32), numbers, k.divisor(size))
        np.testing.assert_array_equal(found.T, np.divmod(numbers, size))


@k.kernel()
def strided_copy(out, values, *, stride):
    x, _ = k.position()
    with k.if_(x % 5 != 2):
        out.store_wide(x * 3, [values[200 + x * stride]] * 3)


@pytest.mark.parametrize("stride", [-2, -1, 3])
def test_masked_lanes_of_a_strided_access_touch_nothing(every_path, stride):
    values, x = np.arange(1, 400, dtype=np.int16), np.arange(45)
    found = run(every_path, strided_copy, 45, np.zeros((48, 3), np.int16), values, stride=stride)
    expected = np.r_[np.where(x % 5 != 2, values[200 + x * stride], 0), 0, 0, 0]
    np.testing.assert_array_equal(found.T, [expected] * 3)


def test_arithmetic_on_bools_counts_them_as_integers(every_path):
    flags = np.array([0, 0, 1, 1], bool), np.array([0, 1, 0, 1], bool)
    found = run(
        every_path,
        apply,
        4,
        np.zeros(4, np.int32),
        *flags,
        function=lambda a, b: (a + b) * 10 - a * 2 + (b << 8),
    )
    assert found.tolist() == [0, 266, 8, 274]


@pytest.mark.parametrize("function", [lambda a: a // 2, lambda a: a % 2])
def test_integer_division_of_floats_is_refused(function):
    with pytest.raises(TypeError, match="takes integers"):
        run("cpu", apply, 4, np.zeros(4, np.float32), np.ones(4, np.float32), function=function)
