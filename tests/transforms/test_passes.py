"""What `compile` fuses, folds and drops, by its launches; and that the values stay right."""

from functools import partial

import numpy as np
import pytest

import tensight as ts
from benchmarks.ops import resnet
from support import processes, reference
from support.arrays import check
from support.counting import counting
from tensight.backends import get_device


def normal(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def error(found, expected):
    found, expected = (np.asarray(x).astype(float) for x in (found, expected))
    assert found.shape == expected.shape
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def primitives(function, *args):
    return [node.split(" = ")[1].split("(")[0] for node in ts.explain(function, *args).nodes]


def in_place(x):
    y = x * 2
    y += 1
    y *= y
    return y


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ts.maximum(x * 2 + 1, 0),
        lambda x: ts.where(x > 0, ts.sqrt(abs(x)), x / 3) - x * x,
        lambda x: ((y := x + 1) * y, y - 2, y)[::2],
        lambda x: ts.ascontiguousarray((x * 255).astype("i2").T),
        lambda x: (x + 1).reshape(-1) * 2,
        lambda x: x / (abs(x[0]) + 0.5),
        lambda x: (
            x
            * ts.sqrt(
                ts.arange(7, dtype="f4", device=x.device) + ts.asarray(np.ones(7, "f4"), device=x.device)
            )
        ),
        lambda x: (ts.sum(x), ts.exp(x), x + 1)[2],
        in_place,
    ],
)
def test_an_elementwise_chain_is_one_launch_with_the_eager_bits(device, function):
    x, compiled = ts.asarray(normal((5, 7)), device=device), ts.compile(function)
    assert len(ts.explain(function, x).launches) == 1
    found, expected = compiled(x), function(x)
    for pair in zip(*(y if type(y) is tuple else [y] for y in (found, expected)), strict=True):
        check(*pair)


def test_a_compiled_call_launches_what_explain_shows(device):
    x, function = ts.asarray(normal((5, 7)), device=device), ts.compile(lambda x: ts.sum(x * x, 1) + 1)
    with counting() as counts:
        for _ in range(3):
            function(x)
    assert (counts.plans, counts.launches) == (1, 3 * len(ts.explain(function, x).launches))


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_fusion_keeps_the_rounding_of_each_step(every_path, dtype):
    x = ts.asarray(normal(3000) * 100, dtype, every_path)
    assert not np.asarray(ts.compile(lambda a, b: a * a - b * b)(x, x.copy()))[
        np.abs(np.asarray(x)) < 200
    ].any()
    check(ts.compile(lambda a: a * 300 / 7 + a)(x), x * 300 / 7 + x)


def test_a_chain_with_more_arrays_than_an_adapter_can_bind_is_split(minimal_webgpu):
    arrays = [ts.full(3, n, "f4", device=minimal_webgpu) for n in range(12)]
    assert ts.compile(lambda *xs: sum(xs))(*arrays).tolist() == [66] * 3


def test_repeated_work_is_done_once():
    assert primitives(lambda x: ts.sum(x, 0) * ts.sum(x, 0), normal((5, 7))) == ["reduced", "elementwise"]
    assert primitives(lambda x: ts.sum(x, 0) * ts.max(x, 0), normal((5, 7))).count("reduced") == 2


def test_a_large_array_of_one_number_is_not_kept():
    assert primitives(lambda x: x + ts.ones(1 << 20, "f4"), normal(1)) == ["full", "elementwise"]


CONVOLUTIONS = {
    "3x3": ((2, 16, 14, 18), (16, 16, 3, 3), {"padding": 1}),
    "1x1": ((2, 40, 9, 11), (72, 40, 1, 1), {}),
    "depthwise": ((1, 12, 9, 40), (12, 1, 3, 3), {"padding": 1, "groups": 12}),
    "few outputs": ((1, 6, 9, 21), (3, 6, 5, 5), {"stride": 2}),
    "large": ((4, 64, 30, 30), (96, 64, 3, 3), {"padding": 1}),
}


def check_residual(device, name, layout, dtype):
    (images, filters, options), order = (
        CONVOLUTIONS[name],
        (0, 2, 3, 1) if layout == "channels_last" else range(4),
    )
    x, weight, scale, shift = (
        normal(s, n).astype(dtype) for n, s in enumerate([images, filters, *[filters[:1]] * 2])
    )
    sums = reference.conv2d(x, weight, None, **options)
    skip, each = (
        normal(sums.shape, 5).astype(dtype),
        np.s_[:] if layout == "channels_last" else np.s_[:, None, None],
    )

    def block(x, skip):
        y = ts.tanh(ts.conv2d(x, weight, layout=layout, **options) * (scale / 16)[each] + shift[each])
        y += skip
        return ts.maximum(y, 0)

    given = [ts.asarray(np.ascontiguousarray(a.transpose(order)), device=device) for a in (x, skip)]
    assert primitives(block, *given) == ["convolve"]
    expected = np.maximum(np.tanh(sums * (scale / 16)[:, None, None] + shift[:, None, None]) + skip, 0)
    assert error(ts.compile(block)(*given), expected.transpose(order)) < (2e-6 if dtype == "f4" else 2e-3)


@pytest.mark.parametrize("dtype", ["f4", pytest.param("f2", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_batch_norm_activations_and_a_residual_join_a_convolution(device, name, layout, dtype):
    check_residual(device, name, layout, dtype)


@pytest.mark.exhaustive
def test_a_residual_joins_the_tensor_core_kernel_in_triton_s_interpreter():
    pytest.importorskip("triton")
    program = f"""
        import runpy
        from support.offline import Interpreted
        from tensight.ops.conv import lower
        lower.choose, device = lambda *args, **options: "tensor", Interpreted(90)
        lower.cuda_tensor.gpu_tiled.run = lambda *args: None  # the float32 fallback is for GPUs only
        for layout, dtype in (("channels_first", "f4"), ("channels_last", "f2")):
            runpy.run_path({__file__!r})["check_residual"](device, "1x1", layout, dtype)
        print(device.interpreted > 0)
    """
    assert processes.run(program, TRITON_INTERPRET="1") == "True"


WEIGHT, VECTOR = normal((4, 4, 3, 3), 1), normal((4, 1, 1), 2)


def conv(x):
    return ts.conv2d(x, WEIGHT, padding=1)


def written_between(x):
    x = x.copy()
    y = conv(x)
    x[:, 0] = 0
    return y + x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (y := conv(x)) + ts.maximum(y, 0),
        lambda x: VECTOR - conv(x),
        lambda x: VECTOR / (conv(x) + 100),
        lambda x: ts.maximum(conv(x), 0) * VECTOR,
        lambda x: conv(x) * VECTOR.reshape(4),
        lambda x: conv(x) + x.transpose(0, 1, 3, 2),
        lambda x: conv(x).transpose(0, 3, 2, 1) * VECTOR,
        lambda x: conv(x)[:, :, ::2] + 1,
        lambda x: ts.maximum(conv(x), 0.5),
        lambda x: ts.sigmoid(ts.max_pool2d(conv(x), 2) * -1),
        lambda x: ts.max_pool2d(conv(x) + x, 2),
        lambda x: conv(conv(x) + x) + x[::-1],
        lambda x: conv(y := conv(x)) + y,
        lambda x: conv(x * 1e25) * 1e-42 * 1e17,
        lambda x: ts.conv2d(x, x[:, :, :3, :3], padding=1) * VECTOR + VECTOR,
        lambda x: ts.maximum(x @ WEIGHT[:, :, 0, 0] * VECTOR.reshape(4) + x, 0) + VECTOR,
        written_between,
    ],
)
def test_what_an_epilogue_cannot_take_is_still_right(function):
    x = ts.asarray(normal((4, 4, 4, 4)))
    assert error(ts.compile(function)(x), function(x)) < 2e-6


def test_a_dense_layer_with_its_activation_and_residual_is_one_node(device):
    weight, bias, x = normal((32, 32), 1), normal(32, 2), normal((3, 20, 32))

    def layer(x):
        return ts.gelu(x @ weight.T + bias) + x

    assert len(primitives(layer, ts.asarray(x, device=device))) == 1
    expected = reference.ACTIVATIONS["gelu"](x.astype(float) @ weight.T + bias) + x
    assert error(ts.compile(layer)(ts.asarray(x, device=device)), expected) < 1e-6


@pytest.mark.sweep("webgpu")
def test_resnet_as_plain_functions_launches_nothing_for_its_norms_activations_and_residuals(device):
    small, x = resnet.seeded(8, (2, 1)), normal((1, 3, 32, 32))
    network, given = partial(resnet.plain, small), ts.asarray(x, device=device)
    assert set(primitives(network, given)) == {"convolve", "pooled", "reduced", "product"}
    plain = partial(
        network,
        conv2d=lambda x, weight, **options: reference.conv2d(x, weight, None, **options),
        max_pool2d=lambda x, *_: reference.max_pool(x, (3, 3), 2, 1),
        relu=lambda x: np.maximum(x, 0),
    )
    assert error(ts.compile(network)(given), plain(x.astype(float))) < 2e-6


@pytest.mark.exhaustive
def test_resnet_50_is_one_launch_for_each_convolution():
    launches = ts.explain(partial(resnet.plain, resnet.seeded()), normal((1, 3, 224, 224))).launches
    convolutions = ("direct", "patches", "pointwise", "winograd")
    assert sum(name in convolutions for name in launches) == 53
    assert [name for name in launches[:54] if name not in convolutions] == ["pool_tiles"]
    # Then come the mean and the classifier, whose sum takes more passes with narrower vectors.
    assert len(launches) <= 54 + (4 if get_device("cpu").target.lanes == 16 else 5)


@pytest.mark.parametrize(("weight", "scales"), [(400, [200, 1]), (1e-3, [1, 2e-5]), (1e-4, [1 / 255] * 2)])
def test_a_scale_is_not_folded_into_weights_that_it_would_take_out_of_range(weight, scales):
    x, weights = np.full((2, 4), 0.001 if weight > 1 else 5000, "f2"), np.full((4, 2), weight, "f2")

    def scaled(x):
        return ts.matmul(x, weights) * np.float16(scales)

    np.testing.assert_allclose(ts.compile(scaled)(x), scaled(x), rtol=2e-3)


def test_parts_that_are_only_joined_are_written_in_place(device):
    def skip_connection(skip, small, blocks):
        enlarged = ts.resize(small, (6, 10), layout="channels_last")
        shuffled = blocks.swapaxes(2, 3).reshape(2, 6, 10, 8)
        return ts.concatenate([skip, enlarged, shuffled, ts.maximum(skip, 0)], -1)

    def reused(skip, *_):
        return ts.concatenate([doubled := skip * 2, skip], -1), doubled

    arrays = [
        ts.asarray(normal(shape), device=device)
        for shape in [(2, 6, 10, 9), (2, 3, 5, 12), (2, 3, 5, 2, 2, 8)]
    ]
    assert primitives(skip_connection, *arrays) == ["joined_in_place"]
    assert primitives(reused, *arrays) == ["elementwise", "joined"]
    for dynamic in (False, True):
        np.testing.assert_array_equal(ts.compile(skip_connection, dynamic)(*arrays), skip_connection(*arrays))


STACKS = {
    "points": lambda x: ts.stack([x[:, 0] * x[:, 1], x[:, 2], x[:, 3] - x[:, 0]], -1),
    "twice": lambda x: ts.stack([y := x * 2, x, y], 1),
    "columns": lambda x: ts.concatenate([x[:, :2] * 3, x[:, 2:] + 1], 1),
    "transposed": lambda x: ts.stack([(x * 2).T, (x + 1).T]),
    "two views": lambda x: ts.stack([y := x[:4] * 2, y.T], -1),
    "also used": lambda x: ts.stack([y := x * 2, x + 1], -1) + y.max(),
    "converted": lambda x: ts.stack([x * 2, x > 0], -1),
}


@pytest.mark.parametrize("name", STACKS)
def test_stacked_results_are_computed_by_one_kernel(device, name):
    x, function = ts.asarray(normal((700, 4)), device=device), STACKS[name]
    np.testing.assert_array_equal(ts.compile(function, dynamic=True)(x), function(x), strict=True)
    assert (len(ts.explain(function, x).launches) == 1) == (name in list(STACKS)[:4])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ts.concatenate([(x * 2).view("i4"), (x + 1).view("i4")], 1),
        lambda x: ts.concatenate([(x * 2).view("u1"), (x + 1).view("u1")], 1),
        lambda x: (x @ np.eye(16, dtype="f4")).view("i4") + 1,
    ],
    ids=["joined", "joined as bytes", "after a product"],
)
def test_a_view_as_another_dtype_keeps_its_bits(device, function):
    x = np.arange(1, 65, dtype="f4").reshape(4, 16) / 4
    found = ts.compile(function)(ts.asarray(x, device=device))
    np.testing.assert_array_equal(np.asarray(found), function(x), strict=True)
