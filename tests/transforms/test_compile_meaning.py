"""`compile(f)` gives what `f` gives, on every device, or raises."""

import collections
import copy
import dataclasses
import functools
import math
import pickle
import types

import numpy as np
import pytest

import tensight as ts
from support.arrays import check
from support.counting import counting

GAIN = 2


def ones(device, shape=4):
    return ts.ones(shape, "f4", device=device)


def test_a_table_that_is_cached_on_first_use_is_a_real_array(device):
    table = functools.cache(lambda n: ts.arange(n, dtype="f4") / n)
    function = ts.compile(lambda x: x * table(x.shape[-1]))
    for batch in (1, 2, 2, 1, 1):
        check(function(ones(device, (batch, 4))), np.tile(np.float32([0, 0.25, 0.5, 0.75]), (batch, 1)))
    assert table(4).tolist() == [0, 0.25, 0.5, 0.75]
    table(4)[0] = 7
    assert function(ones(device, (1, 4))).tolist() == [[7, 0.25, 0.5, 0.75]]


def test_a_table_from_a_trace_that_failed_is_still_a_real_array(device):
    table = functools.cache(lambda: ts.arange(3, dtype="f4") + 1)
    function = ts.compile(lambda x: x * table())
    with pytest.raises(ValueError, match="do not broadcast"):
        function(ones(device))
    assert function(ones(device, 3)).tolist() == [1, 2, 3]


@pytest.mark.parametrize("step", [lambda x: x, lambda x: 1.0])
def test_a_running_total_that_is_made_on_first_use_runs_on(device, step):
    state = functools.cache(lambda: ts.zeros(4, "f4"))

    @ts.compile
    def accumulate(x):
        total = state()
        total += step(x)
        return total

    results = [accumulate(ones(device)) for _ in range(4)]
    assert [x.tolist() for x in results] == [[n] * 4 for n in (1, 2, 3, 4)]


def test_a_kept_array_that_depends_on_an_argument_raises_when_it_is_used(device):
    kept, traces = [], []

    @ts.compile
    def function(x):
        traces.append(0)
        kept.append(x + 1)
        return x * 2

    assert [function(ones(device)).tolist() for _ in range(5)] == [[2] * 4] * 5
    assert len(traces) == 2
    for use in (np.asarray, lambda x: x + 1, lambda x: ts.compile(lambda y: y + x)(ones(device))):
        with pytest.raises(RuntimeError, match="computed from an argument"):
            use(kept[0])


def centre(x):
    x -= x.mean()
    return x.max()


def test_writing_into_a_read_only_argument_raises(device, tmp_path):
    data, function = np.float32([1, 2, 6]).tobytes(), ts.compile(centre)
    (tmp_path / "data").write_bytes(data)
    with ts.on(device):
        assert function(np.float32([1, 2, 6])) == 3  # a plan for the same layout exists
        for given in (np.frombuffer(data, "f4"), np.memmap(tmp_path / "data", "f4", "r")):
            with pytest.raises(ValueError, match="read-only"):
                function(given)
            assert given.tolist() == [1, 2, 6]
    with pytest.raises(ValueError, match="read-only"):
        function(ts.broadcast_to(ones(device), 4))


@pytest.mark.parametrize("make", [lambda x: x, lambda x: x.astype(">f4"), lambda x: np.repeat(x, 2)[::2]])
def test_writing_into_a_host_argument_changes_it_on_every_device(device, make):
    function = ts.compile(centre)
    for _ in range(3):
        given = make(np.float32([1, 2, 6]))
        with ts.on(device):
            assert function(given) == 3
        assert given.tolist() == [-2, -1, 3]


def test_tensors_that_are_written_or_held_are_followed_on_every_device(device, torch):
    held = torch.ones(3)
    function = ts.compile(lambda x: centre(x) * held)
    for step in range(1, 4):
        given = torch.tensor([1.0, 2, 6])
        with ts.on(device):
            assert function(given).tolist() == [3 * step] * 3
        assert given.tolist() == [-2, -1, 3]
        held += 1


class Detector:
    least = 0.0

    def __init__(self):
        self.threshold, self.weights, self.unused, self.traces = 0.5, np.float32([1, 1]), 0, []

    @property
    def cut(self):
        return max(self.threshold, self.least)

    @ts.compile
    def keep(self, x):
        self.traces.append(0)
        return ts.where(x > self.cut, x * self.weights, 0)


def test_a_change_to_an_attribute_is_seen(device, monkeypatch):
    detector, x = Detector(), ts.asarray(np.float32([0.625, 1]), device=device)
    assert detector.keep(x).tolist() == [0.625, 1]
    detector.unused, detector.threshold = 1, float("0.5")
    assert (detector.keep(x).tolist(), len(detector.traces)) == ([0.625, 1], 1)
    detector.threshold = 0.8
    assert detector.keep(x).tolist() == [0, 1]
    detector.weights = np.float32([2, 2])
    assert detector.keep(x).tolist() == [0, 2]
    monkeypatch.setattr(Detector, "least", 3.0)
    assert (detector.keep(x).tolist(), len(detector.traces)) == ([0, 0], 4)


def amplified(x):
    return x * GAIN


@pytest.mark.parametrize("transform", [ts.compile, ts.fuse])
def test_a_change_to_a_global_or_a_closure_variable_is_seen(device, transform, monkeypatch):
    shift, inner = 0, transform(amplified)
    functions = transform(lambda x: amplified(x) + shift), transform(lambda x: inner(x) + shift)
    for gain, shift in ((2, 0), (3, 0), (3, 1), (2, 0)):
        monkeypatch.setitem(globals(), "GAIN", gain)
        assert [function(ones(device, 1)).item() for function in functions] == [gain + shift] * 2


def test_a_held_numpy_array_is_copied_and_a_held_array_is_read_at_each_call(device):
    host, array = np.float32([1, 2]), ones(device, 2)
    function = ts.compile(lambda x: (x * host, x * array))
    function(ones(device, 2))
    host[:], array[:] = 9, 5
    assert [x.tolist() for x in function(ones(device, 2))] == [[1, 2], [5, 5]]


def test_a_held_transposed_numpy_matrix_keeps_its_values(device):
    weights = np.arange(12, dtype="f4").reshape(3, 4)

    def function(x):
        held = ts.asarray(weights.T, device=device)
        return x @ weights.T, held.reshape(-1), held, ts.grad(lambda x: (x @ weights.T)[1])(x)

    x = ts.asarray(host := np.float32([1, -2, 3, 5]), device=device)
    expected = host @ weights.T, weights.T.ravel(), weights.T, weights[1]
    for found, wanted in zip(ts.compile(function)(x), expected, strict=True):
        np.testing.assert_array_equal(np.asarray(found), wanted, strict=True)


def test_a_numpy_array_that_the_function_reuses_is_read_as_it_was_at_each_use(device):
    def function(x):
        scratch = np.zeros(4, "f4")
        for value in (1, 2):
            scratch[:] = value
            x = x + scratch
        return x

    assert ts.compile(function)(ones(device)).tolist() == [4] * 4


@pytest.mark.parametrize("pick", [lambda x, held: x, lambda x, held: x.T, lambda x, held: held[1:]])
def test_an_argument_or_a_held_array_comes_back_as_a_copy(device, pick):
    x, held = ones(device, (2, 2)), ones(device, (2, 2))
    inner = ts.compile(lambda x: pick(x, held))

    def overwrite(x):
        inner(x)[:] = 0

    overwrite(x)
    ts.compile(overwrite)(x)
    assert x.tolist() == held.tolist() == [[1, 1], [1, 1]]


def test_results_that_are_alike_or_constant_are_separate_arrays(device):
    function = ts.compile(lambda x: (x + 1, x + 1, ts.ones(4, "f4") * 2, ts.asarray(np.full(4, 2, "f4"))))
    for _ in range(3):
        results = function(ones(device))
        for x in results:
            assert x.tolist() == [2] * 4
            x[:] = 0


@pytest.mark.parametrize("read", [float, np.asarray, ts.Array.tolist])
def test_reading_a_held_array_on_the_host_raises(device, read):
    held = ones(device, 1)

    def function(x):
        held[:] = x
        return x * read(held)

    with pytest.raises(RuntimeError, match="cannot be read on the host"):
        ts.compile(function)(ones(device, 1))


@pytest.mark.parametrize("dtype", ["f2", "bfloat16", "f4", "f8"])
def test_a_new_float_plans_nothing(device, dtype):
    x = ts.asarray(np.float32([1, -3]), device=device)
    if dtype == "f8" and not x.device.supports(np.dtype(dtype)):
        pytest.skip("this adapter has no float64")
    x, step = x.astype(dtype), ts.compile(lambda x, rate: x - x * (rate / 2) + -rate)
    number, host = x.dtype.type, np.asarray(x)
    ts.add(x, 0.0), ts.multiply(0.0, x), ts.clip(x, 0.0, 1.0), step(x, 0.0)
    with counting() as counts, np.errstate(all="ignore"):
        for value in (0.1, -0.0, 1e-9, 70000.0, 1e300, math.nan, 0.1):
            check(ts.add(x, value), host + number(value))
            check(ts.multiply(value, x), host * number(value))
            check(ts.clip(x, -1.0, value), np.minimum(np.maximum(host, number(-1)), number(value)))
            check(step(x, value), host - host * number(value / 2) + number(-value))
    assert counts.plans == 0


def exactly_a_float(rate):
    if rate.__class__.__name__ != type(rate).__name__:
        raise TypeError("as a C function might")
    return rate


@pytest.mark.parametrize(
    "use",
    [
        math.exp,
        lambda rate: 1 if rate > 1 else 2,
        lambda rate: round(rate * 3),
        lambda rate: len(f"{rate}"),
        lambda rate: np.float32([1, 2, 3, 4]) * rate,
        lambda rate: np.maximum(np.float32(1), rate),
        lambda rate: {0.5: 3}.get(rate, 4),
        lambda rate: rate**2 + isinstance(rate, float) + (type(rate) is float),
        lambda rate: ts.full(4, rate, "f4"),
        exactly_a_float,
    ],
)
def test_any_other_use_of_a_float_gets_its_value(use):
    def function(x, rate, other):
        return x * use(rate) + other

    compiled, x = ts.compile(function), ones("cpu")
    for rate, other in ((0.5, 1.0), (2.25, 1.0), (0.5, 3.0), (2.25, 4.0)):
        check(compiled(x, rate, other), function(x, rate, other))


def test_a_float_that_the_function_stored_keeps_its_value():
    stored = []
    ts.compile(lambda x, rate: stored.append(rate * 2) or x + 1)(ones("cpu"), 1.5)
    assert ts.compile(lambda x, other: x * stored[0] + other)(ones("cpu", 1), 10.0).item() == 13
    assert ts.add(ones("cpu", 1), stored[0]).item() == 4


class Scaler:
    def __init__(self):
        self.gain, self.run = 1.0, ts.compile(self.apply)

    def apply(self, x):
        return x * self.gain


class Inheriting(Scaler):
    def apply(self, x):
        return super().apply(x) + 0


def test_an_attribute_is_followed_through_super_a_default_and_another_module_s_helper():
    helpers, owner, x = types.ModuleType("helpers"), Inheriting(), np.float32([1])
    exec("def scale(x, config): return x * config.gain", vars(helpers))
    scale = helpers.scale
    calls = [
        owner.run,
        ts.compile(lambda x, config=owner: x * config.gain),
        ts.compile(lambda x: scale(x, owner)),
        ts.compile(lambda x: helpers.scale(x, owner)),
    ]
    for owner.gain in (1.0, 5.0):
        assert [call(x)[0] for call in calls] == [owner.gain] * 4


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_an_object_runs_its_own_compiled_method(copied, monkeypatch):
    monkeypatch.setitem(__import__("sys").modules, __name__, types.SimpleNamespace(**globals()))
    original = Scaler()
    original.run(np.float32([1]))
    (twin := copied(original)).gain = 5.0
    assert (twin.run(np.float32([1]))[0], original.run(np.float32([1]))[0]) == (5, 1)


def test_dataclasses_slices_and_default_dicts():
    @dataclasses.dataclass
    class Settings:
        gain: float

        @ts.compile
        def apply(self, x, part):
            return collections.defaultdict(list, scaled=x[part] * self.gain)

    x = np.int32([1, 2])
    for gain in (1, 2, 3):  # a new object may get the address of the last
        assert Settings(gain).apply(x, slice(1))["scaled"].tolist() == [gain]
    frozen, scale = (
        dataclasses.make_dataclass("Frozen", ["gain"], frozen=True),
        ts.compile(lambda x, s: x * s.gain),
    )
    assert [scale(x, frozen(gain)).dtype for gain in (1, 1.0)] == ["int32", "float64"]
    with pytest.raises(TypeError, match="returned arrays in a Settings"):
        ts.compile(Settings)(x)
    with pytest.raises(TypeError, match="type set can change unseen"):
        scale(x, {1})


def test_what_pytorch_computes_from_a_held_tensor_follows_it(torch):
    mean, variance, calls, x = torch.zeros(1), torch.ones(1), torch.zeros(1), torch.ones(1)
    standardise = ts.compile(lambda x: (x - mean[None][0]) / torch.sqrt(variance))
    assert standardise(x) == 1
    mean.fill_(5)
    with counting() as counts:
        assert standardise(x) == -4
    assert not counts.plans
    variance.fill_(4)
    assert standardise(x) == -2
    mean.data = torch.full((1,), 9.0)
    assert standardise(x) == -4
    counted = ts.compile(lambda x: x + calls.add_(1))
    assert [counted(x).item() for _ in range(3)] == [2, 3, 4]


def test_a_held_tensor_never_loses_its_gradient_silently(torch):
    weight, x = torch.ones(2, 2, requires_grad=True), torch.ones(2, 2)
    product = ts.compile(lambda x: ts.matmul(x, weight))
    with torch.no_grad():
        assert product(x).sum() == 8
    assert torch.autograd.grad(product(x).sum(), weight)[0].tolist() == [[2, 2], [2, 2]]
    pooled = ts.compile(lambda x: ts.max_pool2d(weight[None, 1:], 1) + x)
    assert torch.autograd.grad(pooled(x).sum(), weight)[0].tolist() == [[0, 0], [2, 2]]
