"""Networks of layers agree with float64, however they are fused."""

import gc
import pickle
from functools import partial, reduce

import numpy as np
import pytest

import tensight as ts
from support import processes
from support.reference import ACTIVATIONS, avg_pool, batch_norm, conv2d, linear, max_pool, softmax
from tensight import nn
from tensight.array.recording import recording
from tensight.graph.constants import shared_memory
from tensight.ops.conv import lower


def pair(name, layout="channels_first"):
    """A seeded network, as ours and as a function that gives the float64 result. Each layer is such a pair too."""
    rng = np.random.default_rng(0)

    def weights(shape, bias):
        bound = np.prod(shape[1:]) ** -0.5
        weight, offsets = (np.float32(rng.uniform(-bound, bound, size)) for size in (shape, shape[0]))
        return weight, offsets if bias else None

    def conv(inputs, outputs, size, bias=True, **options):
        arrays = weights((outputs, inputs // options.get("groups", 1), size, size), bias)
        return nn.Conv2d(*arrays, **options), lambda x: conv2d(x, *arrays, **options)

    def dense(inputs, outputs, bias=True):
        arrays = weights((outputs, inputs), bias)
        return nn.Dense(*arrays), lambda x: linear(x, *arrays)

    def norm(channels):
        mean, weight, bias = rng.standard_normal((3, channels), np.float32)
        arrays = mean, np.float32(rng.uniform(0.5, 2, channels)), weight, bias
        return nn.BatchNorm2d(*arrays), lambda x: batch_norm(x, *arrays)

    def pool(**options):
        return nn.MaxPool2d(2, **options), lambda x: max_pool(x, (2, 2), **options)

    def activation(kind):
        return getattr(nn, kind)(), ACTIVATIONS[kind.lower()]

    average = nn.AvgPool2d(3, 1, 1), lambda x: avg_pool(x, (3, 3), 1, 1, count_include_pad=True)
    flatten = nn.Flatten(), lambda x: x.reshape(len(x), -1)
    layers = {
        "fused": lambda: [
            conv(3, 16, 3, padding=1, bias=False), norm(16), activation("ReLU"), pool(), conv(16, 32, 3), pool(),
            activation("ReLU"), flatten, dense(32 * 4 * 5, 20), activation("GELU"), activation("Tanh"),
            dense(20, 7, bias=False), (nn.Softmax(), softmax),
        ],
        # Folding any of these into the convolution before it would change the result.
        "unfusable": lambda: [
            conv(3, 6, 3, padding=2, dilation=2), activation("ReLU"), norm(6), conv(6, 6, 1, groups=3), pool(),
            activation("SiLU"), conv(6, 4, 1), pool(ceil_mode=True), conv(4, 4, 1), pool(), norm(4), average,
            activation("Sigmoid"), (nn.Softmax(), partial(softmax, axis=1)), flatten,
        ],
    }[name]()  # fmt: skip
    ours, steps = zip(*layers, strict=True)
    return nn.Sequential(list(ours), layout=layout), lambda x: reduce(lambda x, step: step(x), steps, x)


def images(batch=3):
    return np.random.default_rng(0).standard_normal((batch, 3, 21, 26), np.float32)


def error(found, expected):
    assert found.shape == expected.shape
    return np.linalg.norm(np.asarray(found).astype(np.float64) - expected) / np.linalg.norm(expected)


@pytest.mark.sweep("webgpu", keep=lambda name, layout: (name == "fused") == (layout == "channels_first"))
@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
@pytest.mark.parametrize("name", ["fused", "unfusable"])
def test_agrees_with_float64_on_a_batch_and_on_one_image(device, name, layout):
    (network, reference), x = pair(name, layout), images()
    given = ts.asarray(x.transpose(0, 2, 3, 1) if layout == "channels_last" else x, device=device)
    assert error(network(given), reference(x)) < 2e-6
    assert error(network(given[1]), reference(x)[1]) < 2e-6


@pytest.mark.sweep("webgpu")
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 3e-3), ("bfloat16", 3e-2)])
@pytest.mark.parametrize("name", ["fused", "unfusable"])
def test_it_works_in_the_dtype_of_its_input(device, name, dtype, tolerance):
    (network, reference), x = pair(name), images()
    out = network(ts.asarray(x, dtype, device))
    assert out.dtype.name == dtype
    assert error(out, reference(x)) < tolerance


def test_integers_are_taken_as_float32_and_float64_stays():
    (network, reference), x = pair("fused"), (images() > 0).astype(np.uint8)
    assert network(x).dtype == np.float32
    assert error(network(x), reference(x)) < 2e-6
    assert error(network(x.astype(np.float64)), reference(x)) < 1e-13


def test_it_returns_the_caller_s_kind_of_array(device):
    with ts.on(device):
        assert isinstance(pair("fused")[0](images()), np.ndarray)


def test_pytorch_s_tensors_come_back_as_such(device, torch):
    (network, reference), x = pair("fused"), images()
    out = network(torch.from_numpy(x).to("cuda" if device == "cuda" else "cpu"))
    assert error(out.cpu().numpy(), reference(x)) < 2e-6


def test_weights_are_packed_once_even_inside_compile(device, monkeypatch):
    (network, reference), x, packs, bind = pair("fused"), images(), [], lower.pack_weights._eager

    def counted(*args):
        packs.extend([] if recording.get() else [1])  # a trace only asks for the shapes
        return bind(*args)

    monkeypatch.setattr(lower.pack_weights, "_eager", counted)
    monkeypatch.setattr(lower, "choose", lambda *args, **options: "direct")  # some methods pack nothing
    twice = ts.compile(lambda x: network(x) + network(x))
    results = [twice(ts.asarray(x * scale, device=device)) for scale in (1, 2, 3, 4)]
    network(ts.asarray(x, device=device))
    assert len(packs) == 2
    assert max(error(out, 2 * reference(x * (n + 1))) for n, out in enumerate(results)) < 2e-6


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_each_layer_can_be_called_alone(layout):
    (network, reference), x = pair("unfusable", layout), images()
    found = x.transpose(0, 2, 3, 1) if layout == "channels_last" else x
    for layer in network.layers:
        found = layer(found, layout=layout)
        assert type(found) is np.ndarray
    assert error(found, reference(x)) < 2e-6


def test_a_network_s_memory_is_shared_between_sizes_and_freed_with_it(device):
    network = nn.Sequential(nn.Conv2d(np.ones((8, 3, 3, 3))), nn.ReLU())
    gc.collect()
    before = len(shared_memory)
    network(ts.ones((3, 9, 9), "f4", device=device))
    held = len(shared_memory)
    network(ts.ones((3, 10, 9), "f4", device=device))
    assert len(shared_memory) == held > before
    del network
    gc.collect()
    assert len(shared_memory) == before


def test_networks_nest_and_take_functions():
    one = nn.Sequential(nn.Conv2d(np.ones((2, 3, 1, 1))))
    network = nn.Sequential(one, nn.ReLU(), lambda x: x + 1, nn.GlobalAvgPool())
    x = images()
    assert error(network(x), np.stack([np.maximum(x.sum(1), 0).mean((1, 2)) + 1] * 2, 1)) < 1e-6
    assert one(x).min() < 0  # fusing left the inner network as it was


def test_a_layer_keeps_its_own_copy_of_the_weights_and_pickles(device):
    weight = np.ones((2, 3), np.float32)
    network = nn.Sequential(nn.Conv2d(weight[..., None, None]), nn.Flatten(), nn.Dense(weight[:, :2]))
    weight[:] = 0
    x = ts.ones((3, 1, 1), "float32", device=device)
    assert np.asarray(network(x)).tolist() == [6, 6]
    assert np.asarray(pickle.loads(pickle.dumps(network))(x)).tolist() == [6, 6]


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((1, 21, 26), r"layer 0 \(Conv2d\) cannot take shape \(1, 21, 26\): it takes 3 channels, not 1"),
        ((21, 26), r"layer 0 \(Conv2d\).*must have shape"),
        ((3, 6, 6), r"layer 5 \(MaxPool2d\).*leaves no output"),
        ((3, 40, 40), r"layer 8 \(Dense\) cannot take shape \(2592,\): it takes vectors of length 640"),
    ],
)
def test_a_wrong_shape_names_the_layer(shape, message):
    with pytest.raises(ValueError, match=message):
        pair("fused")[0](np.zeros(shape, np.float32))


def test_bad_layers_are_refused_by_name():
    with pytest.raises(ValueError, match=r"Conv2d: bias must have shape \(4,\), not \(3,\)"):
        nn.Conv2d(np.ones((4, 3, 1, 1)), np.ones(3))
    with pytest.raises(ValueError, match=r"Dense: weight must have shape \(outputs, inputs\)"):
        nn.Dense(np.ones(3))
    with pytest.raises(ValueError, match="variance"):
        nn.BatchNorm2d([0], [-1])
    with pytest.raises(TypeError, match="layer 0 must be a layer"):
        nn.Sequential(nn.ReLU)
    with pytest.raises(ValueError, match=r"layer 1 \(BatchNorm2d\).*1 channels, not 4"):
        nn.Sequential(nn.Conv2d(np.ones((4, 3, 1, 1))), nn.BatchNorm2d([0], [1]))(images())


def check_dense(device, shape, outputs):
    rng = np.random.default_rng(0)
    x, weight, bias, residual = (
        rng.standard_normal(size, np.float32)
        for size in (shape, (outputs, shape[-1]), outputs, (*shape[1:-1], outputs))
    )
    x[0, 0, :2], weight[1, :2] = (1e10, 1e-10), (1e-10, 1e10)  # too wide a range for split halves
    weight[:, 0] *= 1e-10
    x[..., 1] *= 1e-10
    layer = nn.Sequential(nn.Dense(weight, bias), nn.ReLU())
    found = ts.compile(lambda x, residual: layer(x) + residual)(
        *(ts.asarray(a, device=device) for a in (x, residual))
    )
    assert error(found, np.maximum(x.astype(float) @ weight.T + bias, 0) + residual) < 1e-6


def test_a_dense_layer_on_many_vectors(device):
    check_dense(device, (2, 701, 300), 333)


def test_a_dense_layer_keeps_its_split_weights_in_triton_s_interpreter():
    pytest.importorskip("triton")
    program = f"""
        import runpy
        from support.offline import Interpreted
        from tensight.ops.matmul.kernels import cuda_split
        cuda_split.wins_with_presplit, device = lambda product: True, Interpreted(90, as_cuda=True)
        runpy.run_path({__file__!r})["check_dense"](device, (2, 71, 70), 90)
        print(device.interpreted)
    """
    # The product and its fallback.
    assert int(processes.run(program, TRITON_INTERPRET="1")) == 2
