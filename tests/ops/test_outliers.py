"""An output is accurate whatever lies outside its window, and ordinary data stays on the fast paths.

Elevation and depth maps mark their holes with numbers such as -9999 and 1e20.
"""

import numpy as np
import pytest

import tensight as ts
from support import processes, reference
from support.dtypes import bf16
from tensight import kernel as k
from tensight import nn
from tensight.algorithms.windows import check_window
from tensight.array import empty, from_host
from tensight.backends import get_device
from tensight.ops.conv import choice
from tensight.ops.conv.kernels import cuda_tensor
from tensight.ops.conv.lower import Convolution, convolve, pack
from tensight.ops.conv.problem import ConvEpilogue
from tensight.vision import read_image
from tensight.vision.sift.blur import blur_into, gaussian

HOLES = (1e3, 1e4, 1e5, 1e7, 1e9, 1e20, -9999, np.nan, np.inf)
SIZE = 22, 27
NO_EPILOGUE = ConvEpilogue()


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    """Otherwise a GPU would give every layer here to its method for small ones."""
    monkeypatch.setattr(choice, "_FEW_PRODUCTS", 0)


def with_holes(channels, holes=HOLES, size=SIZE):
    """Images in [0, 1]: one for each value of a hole, each pattern of holes, and one channel or all."""
    rng, (rows, columns) = np.random.default_rng(0), np.indices(size)
    patterns = [
        (rows == 9) & (columns == 14),
        rng.random(size) < 0.02,
        rng.random(size) < 0.3,
        (rows < 10) & (columns > 12),
        abs(rows - 10) + abs(columns - 13) > 4,
        rows >= 0,
    ]
    cases = [(hole, where, some) for hole in holes for where in patterns for some in (1, channels)]
    x = rng.random((len(cases), channels, *size), np.float32)
    for image, (hole, where, some) in zip(x, cases, strict=True):
        image[:some, where] = hole
    return x


def filters(kind, channels=16, outputs=16):
    rng = np.random.default_rng(1)
    weight = rng.standard_normal((outputs, channels, 3, 3), np.float32) / np.float32(3 * channels**0.5)
    if kind == "equal":
        return np.full_like(weight, 1 / (9 * channels))
    kept = {
        "dense": 1,
        "pruned": rng.random(weight.shape) < 0.3,
        "cross": [[0, 1, 0], [1, 0, 1], [0, 1, 0]],
        "corner": [[1, 0, 0], [0, 0, 0], [0, 0, 0]],
        "most skip channel 0": (np.arange(channels) + (np.arange(outputs) == 0)[:, None] > 0)[
            ..., None, None
        ],
    }
    return weight * np.float32(kept[kind])


KINDS = ("dense", "equal", "pruned", "cross", "corner", "most skip channel 0")


def assert_within_bound(found, expected, terms, rounding=0.0):
    """Within 1e-4 of the sum of an output's terms' magnitudes, or 1e-5 of its image's median output."""
    found, finite = reference.exact(found), np.isfinite(expected)
    np.testing.assert_array_equal(found[~finite], expected[~finite])
    for number, (image, wanted, own, kept) in enumerate(zip(found, expected, terms, finite, strict=True)):
        if kept.any():
            image, wanted = image[kept], wanted[kept]
            allowed = np.maximum(1e-4 * own[kept], 1e-5 * np.median(abs(wanted))) + rounding * abs(wanted)
            excess = abs(image - wanted) - allowed
            assert (excess <= 0).all(), (
                f"image {number}: {(excess > 0).sum()} off, by up to {excess.max():.3g}"
            )


def convolved(x, weight, bias=None, **options):
    """The float64 result, and the sum of each output's terms' magnitudes."""
    sizes = (None if a is None else abs(reference.exact(a)) for a in (x, weight, bias))
    return reference.conv2d(x, weight, bias, **options), reference.conv2d(*sizes, **options)


def check_conv2d(device, x, weight, rounding=0.0, last=False, **options):
    given = np.ascontiguousarray(x.transpose(0, 2, 3, 1)) if last else x
    arrays = (ts.asarray(a, device=device) for a in (given, weight))
    found = np.asarray(ts.conv2d(*arrays, layout="channels_last" if last else "channels_first", **options))
    found = found.transpose(0, 3, 1, 2) if last else found
    assert_within_bound(found, *convolved(x, weight, **options), rounding)


@pytest.mark.parametrize("kind", KINDS)
def test_holes_leave_other_outputs_of_a_3x3_layer_accurate(every_path, kind):
    check_conv2d(every_path, with_holes(16), filters(kind), padding=1)


@pytest.mark.parametrize(("channels", "groups", "padding"), [(6, 1, 0), (70, 1, 2), (18, 2, 4)])
def test_holes_with_other_channels_groups_and_padding(device, channels, groups, padding):
    x = with_holes(channels, (300, 1e4, 1e20), (17, 19))
    for kind in ("dense", "equal", "corner"):
        check_conv2d(device, x, filters(kind, channels // groups), last=True, padding=padding, groups=groups)


def test_a_corner_output_whose_one_pixel_is_a_hole_under_a_small_weight(device):
    x, weight = with_holes(16, (1e7,))[6:7, :, :, ::-1], filters("dense")
    weight[:, 0, 2, 2] = 1e-9
    check_conv2d(device, x, weight, padding=2)


def test_holes_in_bfloat16_cost_no_more_than_its_rounding(device):
    x, weight = with_holes(16, (-9999, 1e20)).astype(bf16), filters("dense").astype(bf16)
    check_conv2d(device, x, weight, 2.0**-8, padding=1)


@pytest.mark.parametrize(("channels", "outputs", "size"), [(1, 1, 7), (16, 16, 1), (16, 16, 5)])
def test_holes_under_filters_of_other_sizes_with_zeros(device, channels, outputs, size):
    rng = np.random.default_rng(2)
    weight = rng.standard_normal(shape := (outputs, channels, size, size), np.float32) * (
        rng.random(shape) < 0.5
    )
    check_conv2d(device, with_holes(channels, (1e5, 1e20, np.nan)), weight, padding=size // 2)


def impulse_and_tiny_weights(size):
    x, weight = np.zeros((1, 16, *size), np.float32), filters("dense")
    x[0, :, 9, 14], weight[:, :, 0] = 1e20, weight[:, :, 0] * 1e-12
    return x, weight


def test_tiny_weights_count_where_they_meet_an_outlier(device):
    check_conv2d(device, *impulse_and_tiny_weights(SIZE), padding=1)


def two_layers(x, first, second):
    """Convolution, ReLU, pooling and convolution. The first layer's allowed error is among the second's terms."""
    hidden, terms = convolved(x, first, padding=1)
    hidden, terms = (reference.max_pool(np.maximum(a, 0), (2, 2)) for a in (hidden, terms))
    return reference.conv2d(hidden, second, padding=1), reference.conv2d(terms, abs(second), padding=1)


def lopsided_layers():
    """The first makes one channel huge, and most filters of the second skip it."""
    first = filters("dense")
    first[0] *= 1e12
    return first, filters("most skip channel 0")


@pytest.mark.parametrize("lopsided", [False, True])
def test_holes_through_chained_layers_with_relu_and_pooling(device, lopsided):
    x = with_holes(16, (1, 1e5, 1e9, 1e20), (32, 36))
    first, second = lopsided_layers() if lopsided else [filters("dense")] * 2
    network = nn.Sequential(
        nn.Conv2d(first, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(second, padding=1)
    )
    assert_within_bound(network(ts.asarray(x, device=device)), *two_layers(x, first, second))


def fast_path_only(device, method, x, *layers):
    """Layers of (weight, epilogue) whose fallback has weights of NaN, which marks all that it computes."""
    planned = []
    for weight, epilogue in layers:
        packed = pack(ts.asarray(weight, device=device), None, method, k.f32, 1)
        weights, at = list(packed.weights), 1 if method == "winograd" else -1
        weights[at] = ts.asarray(np.full(weights[at].shape, np.nan, np.float32), device=device)
        window = check_window("conv2d", 2, 3, 1, 1)
        planned.append(Convolution(packed._replace(weights=tuple(weights)), window, epilogue))
    return np.asarray(convolve(ts.asarray(x, device=device), "channels_first", *planned))


def ordinary(channels, size):
    """Noise, noise after a ReLU, shading that falls to near black, large and small numbers, and zeros."""
    rng = np.random.default_rng(3)
    noise = rng.standard_normal((channels, *size))
    shading = np.rint(np.geomspace(255, 2, size[1]) * rng.uniform(0.5, 1, noise.shape)) / 255
    return np.float32([noise, np.maximum(noise, 0), shading, noise * 1e20, noise * 1e-20, 0 * noise])


@pytest.mark.parametrize(("channels", "most"), [(8, 0.01), (16, 0), (64, 0)])
def test_winograd_recomputes_next_to_no_ordinary_tile(channels, most):
    found = fast_path_only(
        "cpu", "winograd", ordinary(channels, (61, 83)), (filters("dense", channels), NO_EPILOGUE)
    )
    assert np.isnan(found).mean() <= most


@pytest.mark.parametrize("hole", [-9999, 1e20])
def test_winograd_recomputes_only_the_tiles_that_touch_a_hole_s_edge(hole):
    x = np.random.default_rng(4).random((1, 16, 40, 40), np.float32)
    x[0, 3, 5, 6] = x[0, :, 18:34, 18:34] = hole
    expected = np.zeros((10, 10), bool)
    expected[1, 1] = expected[4:9, 4:9] = True
    expected[5:8, 5:8] = False
    found = fast_path_only("cpu", "winograd", x, (filters("dense"), NO_EPILOGUE))
    np.testing.assert_array_equal(np.isnan(found[0, 0]), expected.repeat(4, 0).repeat(4, 1))


def test_winograd_recomputes_next_to_no_tile_of_a_photograph_s_features(shared_data):
    photo = read_image(shared_data / "homography/graf/img1.png")[:200, :240]
    x = np.broadcast_to(photo.T, (1, 3, 240, 200))
    features = np.maximum(reference.conv2d(x, filters("dense", 3), padding=1), 0).astype(np.float32)
    assert (
        np.isnan(fast_path_only("cpu", "winograd", features, (filters("dense"), NO_EPILOGUE))).mean() < 0.001
    )


def check_tensor_cores_keep_ordinary_images(device, size):
    x, weight = ordinary(16, size), filters("dense")
    black_border, holes = x[1].copy(), x[1].copy()
    black_border[:, :, :9], holes[:, 3, 4] = 0, -9999
    x = np.concatenate([x, [black_border, holes]])
    assert_within_bound(
        fast_path_only(device, "tensor", x, (weight, NO_EPILOGUE)), *convolved(x, weight, padding=1)
    )
    x[0, 2, 5, 6] = np.nan
    found = fast_path_only(device, "tensor", x[:1], (weight, NO_EPILOGUE))
    assert np.isnan(found).sum() == np.isnan(found[..., 4:7, 5:8]).sum() == 9 * len(weight)
    assert_within_bound(*(np.nan_to_num(a) for a in (found, *convolved(x[:1], weight, padding=1))))
    x[0, 2, 5, 6] = 0
    x = x[:-1]  # a chained result has a looser scale, which leaves no room for the holes
    found = fast_path_only(device, "tensor", x, (weight, ConvEpilogue("relu", True)), (weight, NO_EPILOGUE))
    assert_within_bound(found, *two_layers(x, weight, weight))


def test_tensor_cores_redo_no_ordinary_image(cupy):
    if not cuda_tensor.supports(get_device("cuda"), k.f32):
        pytest.skip("no tensor cores")
    check_tensor_cores_keep_ordinary_images("cuda", (120, 160))


def check_tensor_cores_keep_only_accurate_images(device, x, *weights):
    epilogues = [ConvEpilogue("relu", True), NO_EPILOGUE][-len(weights) :]
    found = fast_path_only(device, "tensor", x, *zip(weights, epilogues, strict=True))
    expected, terms = convolved(x, *weights, padding=1) if len(weights) == 1 else two_layers(x, *weights)
    kept = ~np.isnan(found).all((1, 2, 3))
    assert_within_bound(found[kept], expected[kept], terms[kept])


def check_interpreted(device, thorough):
    x = with_holes(16, (1e5, 1e7, 1e20) if thorough else (1e9,), (12, 16))[:: 1 if thorough else 2]
    for kind in ("most skip channel 0", "corner")[: 1 + thorough]:
        check_tensor_cores_keep_only_accurate_images(device, x, filters(kind))
    check_tensor_cores_keep_only_accurate_images(device, *impulse_and_tiny_weights((12, 16)))
    small = np.random.default_rng(5).random((3, 16, 4, 4), np.float32)  # several share a program
    small[1, :, 0, 0] = 1e12
    check_tensor_cores_keep_only_accurate_images(device, small, filters("dense"))
    check_tensor_cores_keep_only_accurate_images(device, ordinary(16, (8, 16))[:1], *lopsided_layers())
    check_tensor_cores_keep_ordinary_images(device, (24, 32) if thorough else (8, 16))


@pytest.mark.parametrize("thorough", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_the_tensor_cores_error_bound_in_triton_s_interpreter(thorough):
    pytest.importorskip("triton")
    program = f"""
        import runpy
        import tensight as ts
        from support.offline import Interpreted
        from tensight.ops.conv.kernels import gpu_tiled
        from tensight.algorithms.copy import copy_into

        def mark(problem, weights, statuses):  # the real fallback needs workgroups
            copy_into(problem.out, ts.where(statuses[:, None, None, None] == 1, problem.out, float("nan")))

        gpu_tiled.run, device = mark, Interpreted(90)
        runpy.run_path({__file__!r})["check_interpreted"](device, {thorough})
        print(device.interpreted)
    """
    assert int(processes.run(program, TRITON_INTERPRET="1")) > 2


@pytest.mark.parametrize(("size", "stride"), [((5, 5), 1), ((7, 9), 6), ((2, 3, 3), 1)])
def test_holes_leave_other_averages_accurate(device, size, stride):
    x, pool = with_holes(3), ts.avg_pool2d
    if len(size) == 3:
        x, pool = x[:, None], ts.avg_pool3d
    expected, terms = (reference.avg_pool(a, size, stride, 1) for a in (x, abs(x)))
    assert_within_bound(pool(ts.asarray(x, device=device), size, stride, 1), expected, terms)


def assert_holes_stay_in_their_windows(function, x, reached):
    """Outputs that are not `reached` by a hole are the same, bit for bit, whatever the holes hold."""
    assert 0 < reached.mean() < 1
    expected = np.asarray(function(np.nan_to_num(x)))[~reached]
    for hole in (-9999, 1e20, np.inf, np.nan):
        found = np.asarray(function(np.where(np.isnan(x), np.float32(hole), x)))
        np.testing.assert_array_equal(found[~reached], expected)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("align_corners", [False, True])
def test_antialiasing_gives_no_weight_to_a_hole_at_the_filter_s_zeros(device, mode, align_corners):
    length, outputs = 13, 11
    x = np.random.default_rng(6).random((length, 1, length, length), np.float32)
    x[range(length), 0, :, range(length)] = np.nan  # image n lacks column n
    pixel, output = np.ogrid[:length, :outputs]
    if align_corners:
        apart, width = abs(pixel * (outputs - 1) - output * (length - 1)), length - 1
    else:
        apart, width = abs((2 * pixel + 1) * outputs - (2 * output + 1) * length), 2 * length
    reached = (apart < width * (2 if mode == "bicubic" else 1)) & (apart != width)

    def resize(x):
        options = {"mode": mode, "align_corners": align_corners, "antialias": True}
        return ts.resize(ts.asarray(x, device=device), outputs, **options)

    assert_holes_stay_in_their_windows(resize, x, np.tile(reached[:, None, None], (1, 1, outputs, 1)))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_sampling_at_a_pixel_s_centre_ignores_the_holes_around_it(device, mode):
    rng = np.random.default_rng(7)
    x = np.where(rng.random((1, 1, 16, 16)) < 0.3, np.nan, rng.random((16, 16))).astype(np.float32)
    grid = np.float32(np.stack(np.meshgrid(*[(np.arange(16) + 0.5) / 8 - 1] * 2), -1)[None])
    with ts.on(device):
        assert_holes_stay_in_their_windows(lambda x: ts.grid_sample(x, grid, mode=mode), x, np.isnan(x))
        assert_holes_stay_in_their_windows(lambda x: ts.resize(x, 16, mode=mode), x, np.isnan(x))


@pytest.mark.parametrize("scale", [1, 2])
def test_a_hole_reaches_no_farther_than_a_blur_s_radius(device, scale):
    sigmas, x = (0, 0.9, 1.25), np.random.default_rng(8).random((32, 32), np.float32)
    x[15, 15] = np.nan
    apart = abs(np.indices((32 * scale,) * 2) - (15.5 * scale - 0.5)).max(0)
    reached = np.stack([apart <= round(3.3 * sigma) + 1.5 * (scale - 1) for sigma in sigmas])

    def blur(x):
        layers = empty(reached.shape, k.f32, get_device(device))
        kernels = tuple(gaussian(sigma, enlarge=scale == 2) for sigma in sigmas)
        blur_into(layers, from_host(x, layers.device), kernels, 0, 0)
        return layers

    assert_holes_stay_in_their_windows(blur, x, reached)
