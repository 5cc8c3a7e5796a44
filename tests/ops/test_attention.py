import numpy as np
import pytest

import tensight as ts
from support.arrays import laid_out, need
from support.dtypes import bf16
from support.onnx_cases import onnx_cases
from support.products import ROUNDING, SPREADS, check_attention, head_errors, reference_attention, spread
from tensight.backends import get_device


def draw(seed, *shapes, dtype="f4"):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


def attend(device, *arrays, **options):
    with ts.on(device):
        return ts.attention(*arrays, **options)


@pytest.mark.sweep("webgpu", "cpu-", keep=lambda head: head in (3, 40, 64))
@pytest.mark.parametrize(
    ("queries", "keys", "head", "value_head"),
    [
        (513, 513, 40, 40),
        (130, 77, 80, 80),
        (49, 49, 32, 32),
        (1, 300, 64, 64),
        (70, 1, 3, 5),
        (33, 70, 256, 130),
        (9, 13, 16, 16),
    ],
)
def test_any_lengths_and_head_sizes(every_path, queries, keys, head, value_head):
    check_attention(every_path, *draw(0, (2, queries, head), (2, keys, head), (2, keys, value_head)))


@pytest.mark.sweep("cpu", keep=lambda dtype, option: dtype == "f4" or option == "bool")
@pytest.mark.sweep(
    "webgpu", keep=lambda dtype, option: (dtype, option) in [("f4", "additive"), ("f2", "bool")]
)
@pytest.mark.parametrize("dtype", ["f4", "f2", bf16, "f8"], ids=lambda d: np.dtype(d).name)
@pytest.mark.parametrize("option", ["plain", "causal", "bool", "additive"])
def test_masks_groups_and_dtypes(device, dtype, option):
    need(device, dtype)
    q, k, v, bias = draw(1, (2, 6, 150, 24), (2, 2, 131, 24), (2, 2, 131, 24), (6, 1, 131), dtype=dtype)
    mask = np.random.default_rng(2).random((2, 1, 150, 131)) < 0.4
    mask[0, 0, 7] = False
    bias[0, 0, :70] = -np.inf
    options = {
        "plain": {"scale": -0.15},
        "causal": {"causal": True},
        "bool": {"mask": mask},
        "additive": {"mask": bias, "causal": True},
    }
    check_attention(device, q, k, v, **options[option])


@pytest.mark.parametrize("keys", [45, 131, 144])
@pytest.mark.parametrize(
    ("dtype", "mask_dtype"),
    [("f2", "?"), ("f2", "f2"), ("f2", "f4"), (bf16, bf16), ("f4", "f4"), ("f4", "f8")],
)
def test_a_mask_that_differs_from_query_to_query(cupy, dtype, mask_dtype, keys):
    q, k, v, bias = draw(14, (2, 3, 70, 32), *[(2, 3, keys, 32)] * 2, (3, 70, keys), dtype=dtype)
    hidden = np.random.default_rng(0).random(bias.shape) < 0.3
    mask = ~hidden if mask_dtype == "?" else np.where(hidden, -np.inf, bias.astype("f4")).astype(mask_dtype)
    for layout in mask, mask.mT.copy().mT:
        check_attention("cuda", q, k, v, mask=layout)


@pytest.mark.parametrize("head", [80, 120, 128])
def test_wide_heads_of_half_precision(cupy, head):
    check_attention(
        "cuda", *draw(12, (2, 3, 700, head), *[(2, 3, 601, head)] * 2, dtype="f2"), causal=head == 120
    )


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize("head", [40, 80])
@pytest.mark.parametrize(("queries", "keys"), [(37, 40), (37, 100), (100, 40), (65, 65)])
def test_many_short_heads_that_are_no_power_of_two(cupy, queries, keys, head, dtype):
    check_attention("cuda", *draw(13, (300, queries, head), *[(300, keys, head)] * 2, dtype=dtype))


@pytest.mark.sweep("webgpu")
def test_batches_broadcast_and_any_strides_do(device):
    q, k, v, mask = draw(3, (2, 1, 3, 1, 2, 20, 16), (4, 1, 2, 1, 9, 16), (9, 16), (2, 4, 1, 1, 2, 1, 9))
    rng = np.random.default_rng(4)
    found = ts.attention(*(laid_out(rng, x, device) for x in (q, k, v)), mask=laid_out(rng, mask, device))
    assert head_errors(found, reference_attention(q, k, v, mask)).max() < 2e-6


def test_heads_are_split_from_the_hidden_axis(device):
    for batch in ((), (2,)):
        hosts = draw(5, (*batch, 90, 48), (*batch, 70, 48), (*batch, 70, 48))
        with ts.on(device):
            found = ts.multi_head_attention(*hosts, 3, causal=True)
        exact = reference_attention(
            *(x.reshape(*x.shape[:-1], 3, 16).swapaxes(-2, -3) for x in hosts), causal=True
        )
        assert head_errors(found, exact.swapaxes(-2, -3).reshape(found.shape)).max() < 2e-6


@pytest.mark.parametrize("kind", SPREADS)
def test_float32_is_accurate_for_each_head_on_any_spread(device, kind):
    rng = np.random.default_rng(6)
    q, k, v = (spread(rng, (4, 300, 64), kind) for _ in range(3))
    q, k = (x / np.sqrt((x * x).mean()) for x in (q, k))
    v = v * np.float32([1, 1e-20, 1e20, 1e-9])[:, None, None]
    exact, plain = reference_attention(q, k, v), float32_attention(q, k, v)
    assert (head_errors(attend(device, q, k, v), exact) <= np.maximum(2e-6, head_errors(plain, exact))).all()


def float32_attention(q, k, v):
    scores = q @ k.mT * np.float32(q.shape[-1] ** -0.5)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights @ v / weights.sum(-1, keepdims=True)


def test_scales_that_cancel_and_values_that_are_hardly_weighed(device):
    q, k, v = draw(7, *[(2, 140, 64)] * 3)
    channels = np.float32([1e9, 1e-9] * 32)
    check_attention(device, q * channels, k / channels, v)
    q[..., 0], k[:, 5, 0], v[:, 5] = 1, -900, 1e15
    check_attention(device, q, k, v)


def test_scores_of_ten_thousand(device):
    q, k, v = draw(8, *[(2, 200, 64)] * 3)
    q, k = q * 100, k * 100
    exact = reference_attention(q, k, v)
    error = np.linalg.norm(attend(device, q, k, v) - exact)
    assert error <= 2 * max(np.linalg.norm(float32_attention(q, k, v) - exact), 2e-6 * np.linalg.norm(exact))


@pytest.mark.sweep("webgpu", keep=lambda copies, dtype: (copies, dtype) == (4, "f4"))
@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize("copies", [1, 4, 100])
def test_masked_rows_and_masked_nan(device, dtype, copies):
    q, k, v = (np.tile(np.array(x, dtype), (copies, 16)) for x in ([[0], [0]], [[1], [1]], [[2], [4]]))

    def first_two(k, v, mask):
        return attend(device, q + 0.01, k, v, mask=np.tile(mask, (copies, copies)))[:2, 0].tolist()

    near = lambda values: pytest.approx(values, rel=ROUNDING[q.dtype])  # noqa: E731
    assert first_two(k, v, [[True, True], [False, False]]) == near([3, 0])
    assert first_two(k, v, np.array([[0, 0], [np.finfo(dtype).min] * 2], dtype)) == near([3, 3])
    nan_rows = np.tile(np.array([[0], [np.nan]], dtype), (copies, 1))
    for mask in ([[True, False]] * 2, np.array([[0, -np.inf]] * 2, dtype)):
        assert first_two(k + nan_rows, v, mask) == first_two(k, v + nan_rows, mask) == near([2, 2])


def test_nan_reaches_just_the_outputs_that_depend_on_it(device):
    q, k, v = draw(9, *[(3, 100, 16)] * 3)
    q[0, 3, 1] = k[1, 90, 2] = v[2, 50, 4] = np.nan
    expected = np.zeros((3, 100, 16), bool)
    expected[0, 3] = expected[1, 90:] = expected[2, 50:, 4] = True
    np.testing.assert_array_equal(np.isnan(attend(device, q, k, v, causal=True)), expected)


@pytest.mark.sweep("webgpu")
@pytest.mark.parametrize("shape", [(65536, 1, 1, 4), (1, 65536, 1, 4)])
def test_more_heads_than_a_grid_axis_holds(device, shape):
    if get_device(device).software and shape[0] > 1:
        pytest.skip("the other case is the same launch, and slow on a software adapter")
    q, k, v = draw(10, *[shape] * 3)
    np.testing.assert_array_equal(attend(device, q, k, v), v)


def test_no_queries_or_no_keys(device):
    q, none = draw(11, (2, 3, 4), (2, 0, 4))
    assert attend(device, none, q, q).shape == (2, 0, 4)
    assert attend(device, q, none, none).tolist() == np.zeros_like(q).tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ts.multi_head_attention(x, x, x, 5), "divide among 5 heads"),
        (lambda x: ts.attention(x, x, x[:, :3]), r"as many tokens.*\(4, 3, 12\)"),
        (lambda x: ts.attention(x, x[:3], x[:3]), "heads"),
        (lambda x: ts.attention(x, x, x, mask=np.ones((5, 6), bool)), r"mask.*\(5, 6\)"),
        (lambda x: ts.attention(*[np.ones((2, 257))] * 3), "256"),
    ],
)
def test_bad_shapes_are_named(call, message):
    with pytest.raises(ValueError, match=f"attention.*{message}"):
        call(np.ones((4, 6, 12)))


@pytest.mark.exhaustive
def test_onnx_s_cases_without_caches_or_extra_outputs(device):
    """A key cache, soft capping, windows and the scores as an output are outside this API."""
    known = {"is_causal", "scale", "q_num_heads", "kv_num_heads"}
    cases = [
        c
        for c in onnx_cases("Attention")
        if len(c.inputs) <= 4 and len(c.outputs) == 1 and set(c.attributes) <= known
    ]
    assert len(cases) >= 20
    for case in cases:
        (q, k, v, mask), attributes, (expected,) = [*case.inputs, None][:4], case.attributes, case.outputs
        if q.ndim == 3:
            heads = [
                attributes[name] for name in ("q_num_heads", "kv_num_heads", "kv_num_heads", "q_num_heads")
            ]
            q, k, v, expected = (
                x.reshape(*x.shape[:2], n, -1).swapaxes(1, 2)
                for x, n in zip((q, k, v, expected), heads, strict=True)
            )
        found = attend(
            device, q, k, v, mask=mask, causal=attributes.get("is_causal"), scale=attributes.get("scale")
        )
        assert head_errors(found, expected.astype(float)).max() <= 2 * ROUNDING[q.dtype], case.name
