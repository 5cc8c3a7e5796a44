"""What `grad`, `value_and_grad` and `vjp` mean, without PyTorch."""

import numpy as np
import pytest

import tensight as ts
from examples import align
from support.gradient_cases import CASES, MASK
from support.planning import PlanOnly, census
from tensight import language as tl
from tensight.symbolic import example

X = np.float32([1, -2, 3])


def test_arguments_may_be_nested_and_floats_stay_float32():
    def loss(model, x, label):
        return (model["weight"] * x).sum() * model["more"][0], label

    (value, aux), (to_model, to_x) = ts.value_and_grad(loss, (0, 1), True)(
        {"weight": X, "more": [2.0]}, X * 2, "a"
    )
    assert (value, aux, to_model["more"]) == (56, "a", [28])
    np.testing.assert_array_equal(to_model["weight"], 4 * X, strict=True)
    np.testing.assert_array_equal(to_x, 2 * X, strict=True)
    assert value.dtype == to_model["more"][0].dtype == np.float32


def test_a_new_number_plans_nothing():
    slope = ts.grad(lambda a, x, b: (a * a * x + b).sum())
    slope(1.0, X, 1.0)
    with census() as made:
        assert [float(slope(a, X, a / 2)) for a in (2.0, 3.0)] == [8, 12]
    assert made.exact_plans == made.traces == 0


def test_nested_gradients_keep_their_variables_apart():
    assert float(ts.grad(lambda x: x * ts.grad(lambda y: x + y)(x))(3.0)) == 1
    assert float(ts.grad(ts.grad(ts.grad(ts.sin)))(0.0)) == -1
    held = ts.asarray(X)
    assert ts.grad(lambda x: (x * held).sum())(held).tolist() == X.tolist()


def test_what_does_not_count_gets_zeros():
    found = ts.grad(lambda x, y: ts.stop_gradient(y).sum() + ts.argmax(x), (0, 1))(X, X)
    assert np.array(found).tolist() == [[0] * 3] * 2


def test_vjp_keeps_the_arguments_as_they_were():
    result, pull_back = ts.vjp(lambda x, s: {"square": x * x * s, "order": x.argsort()}, x := X.copy(), 2.0)
    x[:] = 0
    to_x, to_s = pull_back({"square": np.float32([1, 0, 2]), "order": result["order"]})
    assert (to_x.tolist(), float(to_s)) == ([4, 0, 24], 19)
    with pytest.raises(ValueError, match=r"shape \(3,\) got a gradient of shape \(1,\)"):
        pull_back({"square": X[:1], "order": X})


def test_vjp_keeps_the_function_as_it_was():
    pull_backs, layer = [], lambda x: x * weight
    for weight in (X, ts.asarray(2 * X)):  # noqa: B007 (the function reads it)
        pull_backs.append(ts.vjp(layer, X)[1])
    weight[...] = 0
    assert [each(np.ones(3, "f4"))[0].tolist() for each in pull_backs] == [X.tolist(), (2 * X).tolist()]


def test_vjp_takes_masks_and_raises_an_operation_s_own_error():
    assert ts.vjp(lambda x: x[x > 0], X)[1](np.float32([5, 6]))[0].tolist() == [5, 0, 6]
    with pytest.raises(np.linalg.LinAlgError):
        ts.vjp(ts.linalg.inv, np.zeros((2, 2)))
    assert ts.compile(lambda x: ts.vjp(ts.square, x)[1](x))(X)[0].tolist() == (2 * X * X).tolist()


def test_a_grouped_convolution_of_one_pixel():
    found = ts.grad(lambda x: ts.conv2d(x, np.ones((6, 3, 3, 3)), stride=2, padding=1, groups=2).sum())
    assert (found(np.ones((2, 6, 2, 2))) == 3).all()


def test_a_change_in_place_leaves_the_caller_s_array():
    def loss(x):
        y = x * x
        x -= 1
        return (x * y).sum()

    assert ts.grad(loss)(x := X.copy()).tolist() == (3 * X * X - 2 * X).tolist()
    assert x.tolist() == X.tolist()


@pytest.mark.sweep("webgpu")
def test_masks_and_branches_follow_each_call_s_values(device):
    slope = ts.grad(lambda x: (x[x > 0] ** 2).sum() if x.sum() > 0 else -x.sum())
    found = [slope(ts.asarray(x, device=device)).tolist() for x in (X, -X, abs(X))]
    assert found == [[2, 0, 6], [-1, -1, -1], [2, 4, 6]]


def test_checks_raise_their_own_errors_and_need_no_second_trace():
    traces = []
    slope = ts.grad(lambda a, index: (traces.append(1), ts.linalg.inv(a)[index].sum())[1])
    for scale in (1, 2):
        assert slope(np.eye(2) * scale, np.array([0])).tolist() == [[-1 / scale**2] * 2, [0, 0]]
    assert len(traces) == 1
    with pytest.raises(np.linalg.LinAlgError, match="singular"):
        slope(np.zeros((2, 2)), np.array([0]))
    with pytest.raises(IndexError, match="out of bounds"):
        slope(np.eye(2), np.array([2]))


@tl.kernel
def doubled(out, x):
    out[tl.index()] = 2 * x[tl.index()]


def _changes(x, other):
    other += x
    return other.sum()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ts.grad(lambda x: x)(X), TypeError, r"one float, not float32 of shape \(3,\)"),
        (lambda: ts.grad(ts.sum)(np.arange(3)), TypeError, "only floats can be differentiated, not int64"),
        (lambda: ts.grad(ts.sum, 1)(X), ValueError, "argnums 1"),
        (lambda: ts.grad(ts.sum, has_aux=True)(X), TypeError, "a pair"),
        (lambda: ts.grad(lambda x: x.sum() * float(x[0]))(X), RuntimeError, "gradient would be lost"),
        (lambda: ts.grad(lambda x: x.sum() * np.asarray(x)[0])(X), RuntimeError, "gradient would be lost"),
        (lambda: ts.grad(lambda x: x.view("f2").sum())(X), TypeError, "view of float32 as float16"),
        (lambda: ts.grad(_changes)(X, X.copy()), ValueError, "change a copy"),
        (lambda: ts.grad(lambda x: doubled(tl.Output(), x).sum())(X), NotImplementedError, "has no gradient"),
        (
            lambda: ts.grad(lambda x: (ts.maximum.at(x, [0], 5), x.sum())[1])(X),
            NotImplementedError,
            "maximum.at",
        ),
    ],
)
def test_a_gradient_is_right_or_the_call_raises(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_backward_pass_of_a_chain_is_one_kernel():
    assert len(ts.explain(ts.grad(lambda x: ts.tanh(x * 2 + 1).sum()), X).launches) == 1


def test_a_function_may_give_its_sizes_to_code_that_takes_only_real_ones():
    def loss(x, seed):
        return (x * np.mgrid[: x.shape[0], :3][0] * np.random.default_rng(seed).random()).sum()

    slope = ts.grad(loss)
    for n, seed in (5, 7), (6, 7), (5, 8):
        expected = np.mgrid[:n, :3][0] * np.random.default_rng(seed).random()
        np.testing.assert_allclose(slope(np.ones((n, 3)), seed), expected)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_one_trace_serves_many_sizes(is_compiled):
    slope = ts.grad(lambda x: (x[1:] * x.mean(0)).sum())
    slope = ts.compile(slope, dynamic=True) if is_compiled else slope
    with census() as made:
        for n in range(20, 40):
            expected = np.full((n, 3), (n - 1) / n) + (np.arange(n) > 0)[:, None]
            np.testing.assert_allclose(slope(np.ones((n, 3))), expected)
    assert made.traces <= 3
    assert made.exact_plans <= 1


@pytest.mark.sweep("webgpu", keep=lambda name: name == "grid_sample bilinear zeros")
@pytest.mark.parametrize(
    "name",
    ["grid_sample bilinear zeros", "conv2d, channels last", "attention, masked", "assignment", "layer_norm"],
)
def test_float32_agrees_with_float64_and_repeats_its_bits(device, name):
    function, arrays = CASES[name]
    slope = ts.grad(lambda *args: ts.sum(function(*args) ** 2), range(len(arrays)))
    first, second = (slope(*(ts.asarray(x, "float32", device) for x in arrays)) for _ in range(2))
    for found, again, expected in zip(first, second, slope(*arrays), strict=True):
        assert found.tobytes() == again.tobytes()
        np.testing.assert_allclose(np.asarray(found), expected, atol=2e-5 * abs(expected).max())


def test_what_attention_masks_out_may_be_nan():
    q, k, v = CASES["attention, masked"][1]
    mask = MASK & (np.arange(5) != 2)
    slope = ts.grad(lambda *qkv: ts.attention(*qkv, mask=mask).sum(), (0, 1, 2))
    holed = [np.where(np.arange(len(x))[:, None] == row, np.nan, x) for x, row in ((q, 1), (k, 2), (v, 2))]
    for found, expected in zip(slope(*holed), slope(q, k, v), strict=True):
        np.testing.assert_allclose(found, expected, 1e-12, equal_nan=False)


def test_long_attention_is_right_and_takes_linear_memory(monkeypatch):
    q = np.random.default_rng(0).standard_normal((700, 2))

    def spelled_out(q):
        return ts.softmax(ts.where(np.tri(700, dtype=bool), q @ q.T / 2**0.5, -np.inf)) @ q

    found = ts.grad(lambda q: (ts.attention(q, q, q, causal=True) ** 2).sum())(q)
    np.testing.assert_allclose(found, ts.grad(lambda q: (spelled_out(q) ** 2).sum())(q), 1e-9)
    device, sizes = PlanOnly("cuda"), []
    monkeypatch.setattr(
        device,
        "allocator",
        lambda nbytes, like=None: (sizes.append(example(nbytes)), (object, lambda _: 1 << 30))[1],
    )
    for tokens in (2048, 8192):
        sizes.clear()
        ts.grad(lambda q: (ts.attention(q, q, q) ** 2).sum())(device.array(tokens, 16))
        assert sum(sizes) < 10 * 512 * tokens * 4


def test_polar_has_a_gradient_where_singular_values_repeat():
    rotation, g = np.linalg.qr(np.random.default_rng(0).standard_normal((2, 3, 3), np.float32))[0]
    u, p = ts.linalg.polar(2 * rotation)
    np.testing.assert_allclose([u, p], [rotation, 2 * np.eye(3)], atol=1e-6)
    found = ts.grad(lambda a: (ts.linalg.polar(a).U * g).sum())(2 * rotation)
    np.testing.assert_allclose(found, (g - rotation @ g.T @ rotation) / 4, atol=1e-6)


def test_norms_have_gradients_at_zero_and_at_huge_values():
    for function in (ts.linalg.norm, ts.std, lambda x: ts.normalize(x)[0], lambda x: ts.hypot(x, x).sum()):
        assert ts.grad(function)(0 * X).tolist() == [0, 0, 0]
    slope = ts.grad(lambda x: ts.layer_norm(x)[0])
    np.testing.assert_allclose(slope(X * 1e25) * 1e25, slope(X), 1e-4)


@pytest.mark.parametrize("metric", ["l2", "cosine"])
def test_nearest_distances_have_gradients(metric):
    a, b = np.random.default_rng(0).standard_normal((2, 6, 3), np.float32)
    chosen = ts.nearest(a, b, metric=metric).indices[:, 0]

    def by_hand(a, b):
        if metric == "l2":
            return ts.linalg.norm(a - b[chosen], axis=1).sum()
        return -(ts.normalize(a) * ts.normalize(b[chosen])).sum()

    found = ts.grad(lambda a, b: ts.nearest(a, b, metric=metric).distances.sum(), (0, 1))(a, b)
    np.testing.assert_allclose(found, ts.grad(by_hand, (0, 1))(a, b), atol=1e-6)


@pytest.mark.slow_in_software
def test_the_example_aligns_two_photos(device):
    moving, fixed, truth = align.scene(device)
    np.testing.assert_allclose(np.asarray(align.align(moving, fixed)), truth, atol=3e-3)


def pooling_gradient(device, boxes, incoming, scale=1.0):
    x = ts.ones((2, 2, 4, 4), "float32", device=device)
    boxes, incoming = (ts.asarray(a, "float32", device) for a in (boxes, incoming))
    slope = ts.grad(lambda x, boxes, g: (ts.roi_align(x, boxes, 2, scale) * g[..., None, None]).sum())
    return np.asarray(slope(x, boxes, incoming))


def test_roi_align_s_bad_boxes_and_gradients_spoil_no_others(device):
    good = [[0, 0, 0, 3, 3], [1, 1, 0, 3, 2]]
    bad = [
        [np.nan, 0, 0, 3, 3],
        [0, np.nan, 0, 3, 3],
        [1, 0, 0, 3, np.inf],
        [2, 0, 0, 3, 3],
        [-0.5, 0, 0, 3, 3],
    ]
    expected = pooling_gradient(device, good, np.ones((2, 2)))
    np.testing.assert_allclose(expected.sum((2, 3)), 4, 1e-6)
    for value in 0, 1, np.nan, np.inf:
        found = pooling_gradient(device, good + bad, [[1, 1]] * 2 + [[value, value]] * 5)
        np.testing.assert_allclose(found, expected, 1e-6)
    expected = expected.copy()
    expected[0, 1] = np.nan
    np.testing.assert_allclose(pooling_gradient(device, good, [[1, np.inf], [1, 1]]), expected, 1e-6)


def test_roi_align_at_a_scale_of_zero_reads_the_first_pixels():
    found = pooling_gradient("cpu", [[0, 1, 1, 3, 3], [0, np.nan, 1, 3, 3]], np.ones((2, 2)), 0.0)
    np.testing.assert_allclose(found[0, 0], np.outer([1, 1, 0, 0], [1, 1, 0, 0]), 1e-6)


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_nested_lists_of_traced_arrays_are_stacked(device, dtype):
    def skew(w):
        return ts.array([[0, -w[2]], (w[2], 0.5), w[:2]], dtype, device=w.device)

    w, weights = ts.asarray(X, device=device), np.float32([[1, 2], [7, 4], [8, 9]])
    assert ts.grad(lambda w: (skew(w) * weights).sum())(w).tolist() == [8, 9, 5]
    assert ts.grad(lambda w: (w * [w[1], 0, 1]).sum())(w).tolist() == [-2, 1, 1]
    np.testing.assert_array_equal(np.asarray(ts.compile(skew)(w)), np.asarray(skew(w)), strict=True)
