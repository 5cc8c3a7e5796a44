"""conv2d against a float64 reference, on every device and by every method."""

from typing import NamedTuple

import numpy as np
import pytest

import tensight as ts
from support import processes, reference
from support.devices import build_device
from support.dtypes import bf16
from support.offline import CompileForCuda, CompileForProcessor
from support.onnx_cases import onnx_cases, onnx_padding
from tensight.algorithms.windows import as_images, check_window
from tensight.backends import get_device
from tensight.backends.cpu.compiler import Processor
from tensight.ops.conv import choice
from tensight.ops.conv.kernels import cuda_tensor, gpu_tiled
from tensight.ops.conv.lower import Convolution, convolve, pack
from tensight.ops.conv.problem import ConvEpilogue, ConvProblem, Stencil

FIRST, LAST = LAYOUTS = ("channels_first", "channels_last")
TOLERANCE = {np.dtype("f8"): 1e-14, np.dtype("f4"): 2e-6, np.dtype("f2"): 5e-4, bf16: 4e-3}


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    """Otherwise nearly every layer here would take a GPU's method for small ones."""
    monkeypatch.setattr(choice, "_FEW_PRODUCTS", 0)


class Layer(NamedTuple):
    shape: tuple
    """Of the input, as (batch, channels, height, width)."""
    outputs: int
    size: tuple = (3, 3)
    stride: tuple = (1, 1)
    padding: tuple = ((1, 1), (1, 1))
    dilation: tuple = (1, 1)
    groups: int = 1
    activation: str | None = None
    pool: bool = False
    layout: str = FIRST
    dtype: object = "f4"
    cropped: bool = False
    """Whether x is a view that leaves out NaN on its last axis."""

    def draw(self, seed=0):
        rng = np.random.default_rng(seed)
        filters = (self.outputs, self.shape[1] // self.groups, *self.size)
        scales = (1, max(1, np.prod(filters[1:])) ** -0.5, 1)
        shapes = (self.shape, filters, (self.outputs,))
        return [
            (rng.standard_normal(s) * scale).astype(self.dtype)
            for s, scale in zip(shapes, scales, strict=True)
        ]

    def expected(self, x, weight, bias):
        out = reference.conv2d(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)
        out = reference.ACTIVATIONS[self.activation](out)
        return reference.max_pool(out, (2, 2)) if self.pool else out

    @property
    def window(self):
        return check_window("conv2d", 2, self.size, self.stride, self.padding, self.dilation)

    def packed(self, weight, bias, method):
        filters = pack(weight, bias, method, weight.dtype, self.groups)
        return Convolution(filters, self.window, ConvEpilogue(self.activation, self.pool))

    def run(self, device, x, weight, bias, method=None):
        """Through the public function, unless a method is forced or the layer pools."""
        x = np.ascontiguousarray(x.transpose(0, 2, 3, 1)) if self.layout == LAST else x
        x = np.pad(x, [(0, 0)] * 3 + [(1, 2)], constant_values=np.nan) if self.cropped else x
        x, weight, bias = (None if a is None else ts.asarray(a, device=device) for a in (x, weight, bias))
        x = x[..., 1:-2] if self.cropped else x
        if method or self.pool:
            images = as_images("conv2d", x.shape, 2, self.layout)
            epilogue = ConvEpilogue(self.activation, self.pool)
            method = method or choice.choose(
                x.device, x.dtype, images, self.window, self.outputs, self.groups, epilogue
            )
            out = convolve(x, self.layout, self.packed(weight, bias, method))
        else:
            names = ("stride", "padding", "dilation", "groups", "activation", "layout")
            out = ts.conv2d(x, weight, bias, **{name: getattr(self, name) for name in names})
        return np.asarray(out).transpose(0, 3, 1, 2) if self.layout == LAST else np.asarray(out)

    def check(self, device, method=None, arrays=None):
        if not get_device(device).supports(np.dtype(self.dtype)):
            pytest.skip(f"{device} has no {self.dtype}")
        arrays = arrays or self.draw()
        out, expected = self.run(device, *arrays, method), self.expected(*arrays)
        assert (out.shape, out.dtype) == (expected.shape, np.dtype(self.dtype))
        finite, tolerance, out = np.isfinite(expected), TOLERANCE[out.dtype], out.astype("f8")
        np.testing.assert_array_equal(out[~finite], expected[~finite])
        for image, exact, kept in zip(out, expected, finite, strict=True):
            assert np.linalg.norm(image[kept] - exact[kept]) <= tolerance * np.linalg.norm(exact[kept]), self


ODD = {"size": (2, 3), "stride": (2, 1), "padding": ((0, 3), (2, 1)), "dilation": (1, 2)}
FEW_CHANNELS = [
    Layer((1, 1, 37, 780), 1, (5, 5), padding=((2, 2), (2, 2))),
    Layer((2, 3, 11, 101), 2, **ODD, activation="tanh"),
    Layer((1, 1, 20, 44), 1, (7, 35), padding=((3, 3), (17, 17)), dtype="f2"),
    Layer((2, 3, 21, 53), 3, groups=3, layout=LAST),
    Layer((1, 8, 9, 10), 8, stride=(2, 2), groups=8, layout=LAST, dtype=bf16),
    Layer((1, 1, 13, 70), 8, activation="relu", pool=True, layout=LAST),
    Layer((1, 2, 6, 40), 4, (1, 2), groups=2, pool=True, dtype="f8"),
    Layer((3, 2, 19, 70), 2, (4, 4), (2, 2), ((2, 2), (2, 2))),
]
MANY_CHANNELS = [
    Layer((3, 19, 19, 75), 70, **ODD, activation="gelu"),
    Layer((2, 64, 11, 13), 48, groups=2, activation="relu", pool=True, layout=LAST),
    Layer((2, 32, 7, 19), 18, (1, 1), (2, 3), ((0, 0), (0, 0)), layout=LAST, dtype="f2"),
    Layer((1, 17, 9, 35), 33, activation="silu", pool=True, dtype=bf16),
    Layer((2, 37, 9, 14), 20, (5, 5), (1, 2), layout=LAST, dtype=bf16),
    Layer((2, 5, 9, 30), 24, (1, 1), padding=((0, 0), (0, 0))),
    Layer((1, 9, 30, 130), 80, stride=(2, 2)),
    Layer((2, 9, 12, 23), 12, (3, 1), (2, 3), ((3, 0), (1, 4)), (4, 1), layout=LAST),
    Layer((2, 9, 12, 23), 12, (5, 5), (1, 2), dilation=(1, 2), layout=LAST),
]
POINTWISE = {"size": (1, 1), "padding": ((0, 0), (0, 0)), "layout": LAST}
INTERLEAVED = [
    Layer((2, 37, 5, 13), 70, **POINTWISE, activation="relu"),
    Layer((3, 35, 7, 9), 11, **POINTWISE, stride=(2, 2), dtype=bf16),
    Layer((2, 3, 9, 41), 104, **ODD, layout=LAST),
    Layer((2, 9, 30, 23), 9, stride=(2, 2), layout=LAST, dtype=bf16),
    Layer((3, 12, 40, 21), 24, groups=4, pool=True, layout=LAST, dtype=bf16),
    Layer((1, 8, 13, 75), 10, stride=(2, 2), groups=2),
]
LARGE = [
    Layer((1, 64, 190, 250), 64, activation="relu"),
    Layer((3, 32, 90, 70), 128, layout=LAST),
    Layer((1, 64, 150, 130), 128, pool=True, layout=LAST, dtype="f2"),
    Layer((1, 20, 250, 260), 136, layout=LAST, dtype="f2"),
]
WINOGRAD = [
    Layer((2, 70, 29, 110), 75, padding=((0, 2), (3, 0)), activation="relu"),
    Layer((1, 34, 30, 27), 40, groups=2, pool=True, layout=LAST),
]


@pytest.mark.sweep("cpu", "webgpu", keep=lambda layer: layer != FEW_CHANNELS[2])
@pytest.mark.parametrize("layer", FEW_CHANNELS, ids=range(len(FEW_CHANNELS)))
def test_the_direct_method_agrees_with_float64(device, layer):
    layer.check(device, "direct")


@pytest.mark.sweep("webgpu", keep=lambda layer: layer in MANY_CHANNELS[:3])
@pytest.mark.parametrize("layer", MANY_CHANNELS, ids=range(len(MANY_CHANNELS)))
def test_many_channels_agree_with_float64(device, layer):
    layer.check(device)


SMALL = [*FEW_CHANNELS[3:7], *MANY_CHANNELS[:2], Layer((1, 11, 4, 5), 9, cropped=True, layout=LAST)]


@pytest.mark.parametrize("layer", SMALL, ids=range(len(SMALL)))
def test_the_small_method_agrees_with_float64(device, layer, monkeypatch):
    if device == "cpu":
        pytest.skip("it needs workgroups")
    monkeypatch.setattr(
        get_device(device), "parallelism", 4096
    )  # so that a software adapter has thread groups too
    x, weight, bias = layer.draw()
    x[0, -1, 2, 4] = np.nan
    layer.check(device, "small", (x, weight, bias))


# Each is read in place, but the last two, which are staged straight from their views.
UNCOPIED = [
    Layer((2, 24, 9, 11), 20, layout=LAST, dtype="f2"),
    Layer((2, 21, 9, 11), 20, **POINTWISE | {"layout": FIRST}, dtype="f2"),
    Layer((2, 6, 9, 11), 20, **ODD, groups=2, activation="tanh", cropped=True, dtype="f8"),
    Layer((2, 21, 9, 11), 20, activation="gelu", pool=True, layout=LAST, cropped=True, dtype="f8"),
    Layer((2, 21, 9, 11), 20, stride=(2, 2), dilation=(2, 2), layout=LAST, cropped=True),
    Layer((2, 5, 9, 37), 20, cropped=True),
]


@pytest.mark.parametrize("layer", UNCOPIED, ids=range(len(UNCOPIED)))
def test_tensor_cores_read_views_and_float64(cupy, layer):
    if not cuda_tensor.supports(get_device("cuda"), np.dtype(layer.dtype)):
        pytest.skip("no such tensor cores")
    layer.check("cuda", "tensor")


@pytest.mark.parametrize("layer", INTERLEAVED, ids=range(len(INTERLEAVED)))
def test_few_interleaved_channels_and_cropped_views_are_read_in_place(layer):
    x, weight, bias = layer.draw()
    x[0, -1, 2, 4] = np.nan
    layer.check("cpu", arrays=(x, weight, bias))
    layer._replace(cropped=True).check("cpu", arrays=(x, weight, bias))


FEW_PLANES = [
    Layer((2, 3, 23, 141), 70, (7, 7), (2, 2), ((3, 3), (3, 3)), activation="relu", pool=True),
    Layer((2, 4, 9, 41), 33, **ODD, cropped=True, dtype="f2"),
    Layer((1, 6, 13, 75), 96, groups=3, cropped=True, dtype="f8"),
    Layer((2, 2, 13, 75), 96, groups=2, dtype=bf16),
]


@pytest.mark.parametrize("layer", FEW_PLANES, ids=range(len(FEW_PLANES)))
def test_few_planar_channels_agree_with_float64(layer):
    x, weight, bias = layer.draw()
    x[0, -1, 2, 4] = np.nan
    layer.check("cpu", "patches", (x, weight, bias))


DEEP_AND_DEPTHWISE = [
    Layer((2, 601, 3, 7), 140, **POINTWISE, activation="silu"),
    Layer((2, 21, 9, 23), 21, **ODD, groups=21, layout=LAST, cropped=True),
    Layer((1, 32, 2, 7), 32, (5, 5), padding=((6, 2), (2, 2)), groups=32, layout=LAST, dtype="f2"),
]


@pytest.mark.parametrize("layer", DEEP_AND_DEPTHWISE, ids=range(len(DEEP_AND_DEPTHWISE)))
def test_deep_pointwise_and_depthwise_layers_agree_with_float64(layer):
    x, weight, bias = layer.draw()
    x[0, -1, 1, 4], weight[3, 0, 0, 0] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        layer.check("cpu", "pointwise" if layer.groups == 1 else "depthwise", (x, weight, bias))


@pytest.mark.parametrize("layer", WINOGRAD, ids=range(len(WINOGRAD)))
def test_winograd_agrees_with_float64(layer):
    layer.check("cpu", "winograd")


@pytest.mark.parametrize("path", ["cpu-avx2", "cpu-neon", "cuda-portable"])
def test_lesser_hardware_gives_the_same_answers(path):
    for layer in (FEW_CHANNELS[0], MANY_CHANNELS[1], WINOGRAD[0]):
        layer.check(build_device(path))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_depthwise_layers_of_many_channels(device, layout):
    layer = Layer((2, 37, 9, 53), 37, groups=37, layout=layout)
    layer.check(device)
    layer._replace(size=(3, 5), stride=(1, 3), dilation=(1, 2)).check(device)


@pytest.mark.parametrize("layer", LARGE, ids=range(len(LARGE)))
def test_layers_that_fill_a_gpu(cupy, layer):
    layer.check("cuda")


CHAIN = [
    Layer((4, 3, 18, 21), 20, activation="relu"),
    Layer((4, 20, 18, 21), 12, activation="sigmoid", pool=True),
    Layer((4, 12, 9, 10), 40, (1, 2), activation="tanh"),
    Layer((4, 40, 11, 11), 16, stride=(2, 2)),
]


def check_chain(device, method, dtype="f4", spoil=False, last_dtype=None):
    """Layers that are run together. Spoilt images are ones that tensor cores cannot do."""
    x, layers = CHAIN[0].draw()[0].astype(dtype), []
    if spoil:
        x[1, 0, 2, 3], x[3, 1:] = np.nan, x[3, 1:] * 1e-12
    expected = x
    for number, layer in enumerate(CHAIN):
        own_dtype = last_dtype if last_dtype and layer is CHAIN[-1] else dtype
        _, weight, bias = layer._replace(dtype=own_dtype).draw(number)
        if spoil and not number:
            weight[:, 0], bias = 0, None
        expected = layer.expected(expected, weight, bias)
        arrays = (None if a is None else ts.asarray(a, device=device) for a in (weight, bias))
        layers.append(layer.packed(*arrays, method))
    out = np.asarray(convolve(ts.asarray(x, device=device), FIRST, *layers))
    np.testing.assert_allclose(out, expected, rtol=0, atol=4 * TOLERANCE[np.dtype(dtype)])


@pytest.mark.parametrize(("dtype", "spoil"), [("f4", False), ("f4", True), ("f2", False)])
def test_chained_layers_on_tensor_cores(cupy, dtype, spoil):
    if not get_device("cuda").tensor_cores:
        pytest.skip("no tensor cores")
    check_chain("cuda", "tensor", dtype, spoil)


def test_only_images_that_failed_are_redone(device, monkeypatch):
    if device == "cpu":
        pytest.skip("it needs workgroups")
    monkeypatch.setattr(gpu_tiled, "_FALLBACK_WORKGROUPS", 2)
    layer = Layer((5, 6, 9, 11), 10)
    x, weight, bias = (ts.asarray(a, device=device) for a in layer.draw())
    out, statuses = ts.zeros((5, 10, 9, 11), "f4", device=device), np.int32([1, 0, 1, 1, 2])
    problem = ConvProblem(out, x, bias, Stencil(*layer.window[:3]), 1, 1, 1, ConvEpilogue())
    gpu_tiled.run(
        problem, *gpu_tiled.pack(weight, x.dtype, 1), ts.asarray(statuses.repeat(4), device=device)[::4]
    )
    expected = layer.expected(*layer.draw()) * (statuses != 1)[:, None, None, None]
    np.testing.assert_allclose(out, expected, atol=1e-5)


def test_float64_keeps_its_precision(device):
    Layer((1, 20, 7, 9), 24, dtype="f8", activation="sigmoid").check(device)


@pytest.mark.sweep("cpu", "webgpu", keep=lambda seed: seed < 2)
@pytest.mark.parametrize("seed", range(8))
def test_random_layers_agree_with_float64(device, seed):
    rng = np.random.default_rng(seed)
    size, stride, dilation = (tuple(rng.integers(1, most, 2).tolist()) for most in (5, 4, 3))
    padding = tuple(map(tuple, rng.integers(0, 5, (2, 2)).tolist()))
    groups, channels, outputs = (int(rng.choice(n)) for n in ([1, 1, 3], [1, 2, 5, 18], [1, 3, 17, 40]))
    shape = (int(rng.integers(1, 4)), groups * channels, *rng.integers(7, (40, 120)).tolist())
    Layer(shape, groups * outputs, size, stride, padding, dilation, groups, layout=LAYOUTS[seed % 2]).check(
        device
    )


def test_onnx_s_cases(device):
    cases = onnx_cases("Conv")
    assert len(cases) >= 6
    for case in cases:
        x, weight = (ts.asarray(a, device=device) for a in case.inputs)
        padding = onnx_padding(case.attributes, x.shape[2:], weight.shape[2:])
        out = ts.conv2d(x, weight, stride=case.attributes.get("strides", 1), padding=padding)
        np.testing.assert_array_equal(out, case.outputs[0], err_msg=case.name)


def test_same_padding_puts_the_odd_element_last(device):
    ones = np.ones((1, 3), "f4")
    with ts.on(device):
        assert ts.conv2d(np.float32([[1, 2, 3, 4, 5]]), ones, dilation=2, padding="same").tolist() == [
            [4, 6, 9, 6, 8]
        ]
        assert ts.conv2d(np.float32([[1, 2, 3, 4]]), ones, stride=2, padding="same").tolist() == [[6, 7]]


WIDE = Layer((2, 64, 18, 22), 64)


def test_nan_and_infinity_reach_only_their_neighbourhoods(device):
    x, weight, bias = WIDE.draw()
    x[0, 5, 6, 9], x[0, 63, 17, 0] = np.nan, np.inf
    WIDE.check(device, arrays=(x, weight, bias))
    assert np.isnan(WIDE.run(device, x, weight, bias)).sum() == 9 * 64


def test_nan_survives_the_activation_and_the_pool(device):
    layer = MANY_CHANNELS[1]
    x, weight, bias = layer.draw()
    x[1, 40, 4, 4] = np.nan
    layer.check(device, arrays=(x, weight, bias))


@pytest.mark.parametrize("brightness", [(1, 1e-9), (1e15, 0), (1e-15, 1e30)])
def test_each_image_of_a_batch_is_as_accurate_as_alone(device, brightness):
    x, weight, bias = WIDE.draw()
    WIDE.check(device, arrays=(x * np.float32(brightness)[:, None, None, None], weight, 0 * bias))


def test_channels_of_very_different_scales_keep_their_accuracy(device):
    x, weight, bias = WIDE.draw()
    scales = np.float32([1e10, 1e-10] * 32)[:, None, None]
    WIDE.check(device, arrays=(x * scales, weight / scales, bias))


@pytest.mark.parametrize("outputs", [1, 64])
def test_long_sums_of_positive_terms_stay_accurate(device, outputs):
    layer = Layer((1, 1024, 5, 6), outputs)
    layer.check(device, arrays=[abs(array) for array in layer.draw()])


@pytest.mark.parametrize("channels", [128, 512])
def test_winograd_stays_accurate_with_many_channels(channels):
    layer = Layer((1, channels, 12, 12), 64)
    x, weight, bias = layer.draw()
    layer.check("cpu", "winograd", (np.maximum(x, 0), weight, 0 * bias))


@pytest.mark.parametrize("layer", [Layer((2, 2, 9, 20), 2), WIDE], ids=["few", "many"])
def test_views_give_the_same_as_copies(device, layer):
    x, weight, _ = layer.draw()
    x, weight = ts.asarray(x, device=device), ts.asarray(weight, device=device)
    repeated = x.restrided(x.shape, (0, x.strides[1], 0, 1))
    for view, filters in (
        (x[::-1, :, ::-1, 1:-2], weight),
        (x[:, :, :, ::-2], weight[::-1]),
        (repeated, weight),
    ):
        expected = layer.expected(np.asarray(view), np.asarray(filters), None)
        np.testing.assert_allclose(ts.conv2d(view, filters, padding=1), expected, atol=3e-5)


def test_the_batch_axis_may_be_left_out(device):
    layer = Layer((1, 2, 9, 20), 2)
    x, weight, _ = layer.draw()
    with ts.on(device):
        np.testing.assert_array_equal(ts.conv2d(x[0], weight, padding=1), ts.conv2d(x, weight, padding=1)[0])


def test_an_integer_photo_takes_the_filter_s_dtype(device):
    with ts.on(device):
        out = ts.conv2d(np.uint8([[255, 255, 1]]), np.float32([[1, 1]]), np.float32(0.5))
    assert (out.dtype, out.tolist()) == (np.float32, [[510.5, 256.5]])


def test_repeated_calls_give_the_same_bits(device):
    for layer in (WIDE, FEW_CHANNELS[1]):
        first, *later = (layer.run(device, *layer.draw()) for _ in range(4))
        assert all(np.array_equal(first, again) for again in later)


def test_empty_axes(device):
    def ones(*shape):
        return np.ones(shape, "f4")

    with ts.on(device):
        assert ts.conv2d(ones(0, 32, 5, 5), ones(32, 32, 3, 3)).shape == (0, 32, 3, 3)
        assert ts.conv2d(ones(1, 3, 5, 5), ones(0, 3, 3, 3)).shape == (1, 0, 3, 3)
        np.testing.assert_array_equal(
            ts.conv2d(ones(1, 0, 5, 5), ones(2, 0, 3, 3), ones(2)), ones(1, 2, 3, 3)
        )


@pytest.mark.parametrize("layer", [Layer((3, 2, 40, 20), 2, padding=((30, 1), (1, 1))), MANY_CHANNELS[1]])
def test_images_larger_than_a_binding_go_in_pieces(minimal_webgpu, monkeypatch, layer):
    monkeypatch.setattr(minimal_webgpu, "binding_limit", 80_000 if layer.pool else 4000)
    layer._replace(shape=(*layer.shape[:2], 41, 20)).check(minimal_webgpu)


@pytest.mark.parametrize(
    ("x", "weight", "options", "error", "words"),
    [
        ((4, 4), (5, 5), {}, ValueError, r"size \(5, 5\).*no output.*\(4, 4\)"),
        ((4, 4), (0, 3), {}, ValueError, "at least 1"),
        ((4, 4), (3, 3), {"stride": 0}, ValueError, "stride"),
        ((4, 4), (3, 3), {"stride": 1.0}, TypeError, "stride"),
        ((4, 4), (3, 3), {"padding": [1, -1]}, ValueError, "padding"),
        ((4, 4), (3, 3), {"padding": "full"}, ValueError, "padding"),
        ((4, 4), (3, 3), {"activation": "swish"}, ValueError, "activation"),
        ((4, 4), (3, 3), {"layout": "NHWC"}, ValueError, "layout"),
        ((3, 4, 4), (3, 3), {}, ValueError, r"weight.*\(3, 4, 4\).*\(3, 3\)"),
        ((1, 1, 3, 4, 4), (2, 3, 3, 3), {}, ValueError, "x must have shape"),
        ((1, 3, 4, 4), (2, 4, 3, 3), {}, ValueError, "takes 4 channels, but x has 3"),
        ((1, 4, 4, 4), (3, 2, 3, 3), {"groups": 2}, ValueError, "groups"),
        ((1, 4, 4, 4), (3, 4, 3, 3), {"bias": np.ones(4)}, ValueError, r"bias.*\(3,\).*\(4,\)"),
    ],
)
def test_bad_arguments_are_named(x, weight, options, error, words):
    with pytest.raises(error, match=f"^conv2d: .*{words}"):
        ts.conv2d(np.ones(x), np.ones(weight), **options)


def test_integers_alone_are_refused():
    with pytest.raises(TypeError, match=r"conv2d: .*floating-point"):
        ts.conv2d(np.ones((4, 4), "u1"), np.ones((3, 3), "i4"))


@pytest.mark.sweep(keep=lambda capability: capability == 90)
@pytest.mark.parametrize(("capability", "shared_memory"), [(80, 163 << 10), (89, 99 << 10), (90, 227 << 10)])
def test_kernels_compile_for_cuda_and_fit_the_card(capability, shared_memory):
    pytest.importorskip("cupy")
    pytest.importorskip("triton")
    device = CompileForCuda(capability)
    for layer in (FEW_CHANNELS[1], LARGE[1], LARGE[2]._replace(pool=False), LARGE[3]):
        layer.run(device, *layer.draw())
    SMALL[-1].run(device, *SMALL[-1].draw(), "small")
    if cuda_tensor.supports(device, np.dtype("f8")):
        UNCOPIED[3].run(device, *UNCOPIED[3].draw())
    assert {"direct_kernel", "small_conv_kernel", "tiled_conv_kernel", "tensor_conv", "stage_input"} <= {
        cubin.name for cubin in device.built
    }
    assert max(cubin.shared_bytes for cubin in device.built) <= shared_memory


@pytest.mark.exhaustive
def test_kernels_compile_for_arm():
    device = CompileForProcessor(Processor("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"))
    for layer in (FEW_CHANNELS[0], MANY_CHANNELS[1], WIDE):
        layer.run(device, *layer.draw())
    assert len(device.built) >= 4
    assert all(code.startswith(b"\x7fELF") for code in device.built)


@pytest.mark.exhaustive
def test_triton_s_kernels_convolve_in_the_interpreter():
    pytest.importorskip("triton")
    program = f"""
        import runpy
        from support.offline import Interpreted
        from tensight.ops.conv.kernels import gpu_tiled
        suite, device = runpy.run_path({__file__!r}), Interpreted(90)
        gpu_tiled.run = lambda *arguments: None  # it needs workgroups, and would hide a fault by redoing the work
        for layer in (*suite["MANY_CHANNELS"][1:3], *suite["UNCOPIED"], suite["Layer"]((5, 20, 3, 7), 16)):
            layer.check(device, "tensor")
        suite["check_chain"](device, "tensor")
        print(device.interpreted)
    """
    assert int(processes.run(program, TRITON_INTERPRET="1")) > 2


@pytest.mark.exhaustive
def test_consecutive_layers_on_tensor_cores_may_change_dtype():
    pytest.importorskip("triton")
    program = f"""
        import runpy
        from support.offline import Interpreted
        from tensight.ops.conv.kernels import gpu_tiled
        check_chain, device = runpy.run_path({__file__!r})["check_chain"], Interpreted(90)
        gpu_tiled.run = lambda *arguments: None  # it needs workgroups
        check_chain(device, "tensor", "f2", last_dtype="f4")
        check_chain(device, "tensor", "f4", last_dtype="f8")
        print(device.interpreted)
    """
    assert int(processes.run(program, TRITON_INTERPRET="1")) > 2
