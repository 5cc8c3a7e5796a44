"""Calling a user's kernel: arrays, grids, numbers, the plan cache, aliasing, `compile`, and checked bounds."""

import copy
import inspect
import pickle
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import tensight as ts
from examples import median_filter as example
from support.counting import counting
from support.planning import survey
from tensight import kernel as k
from tensight import language as tl
from tensight.backends import builds

GAIN = 2.0
IMAGE = np.arange(7 * 37, dtype=np.float32).reshape(7, 37)


@tl.kernel
def affine(out, x, scale=1.0, shift=0):
    out[tl.index()] = x[tl.index()] * scale + shift


@tl.kernel
def mirror(out, image):
    y, x = tl.index()
    out[y, x] = image[y, image.shape[1] - 1 - x]


@tl.kernel(outputs=2)
def split(low, high, image):
    at = tl.index()
    with tl.if_(image[at] < 100):
        low[at] = image[at]
    with tl.else_():
        high[at] += image[at]


@tl.kernel
def amplify(out, x):
    out[tl.index()] = x[tl.index()] * GAIN


def same(found, expected):
    np.testing.assert_array_equal(np.asarray(found), expected, strict=True)


def traces():
    return mock.patch.object(k.Kernel, "trace", autospec=True, side_effect=k.Kernel.trace)


def test_the_median_filter_agrees_with_scipy(device, tmp_path):
    photo = np.random.default_rng(0).integers(0, 256, (21, 50, 3), np.uint8)
    Image.fromarray(photo).save(tmp_path / "in.png")
    found = example.main([str(tmp_path / "in.png"), str(tmp_path / "out.png"), "--device", str(device)])
    same(found, ndimage.median_filter(ts.vision.read_image(tmp_path / "in.png"), (3, 3, 1), mode="nearest"))
    grey = photo[..., 0].copy()
    found = example.median_filter(tl.Output(), ts.asarray(grey, device=device))
    same(found, ndimage.median_filter(grey, 3, mode="nearest"))


def test_views_are_read_and_written_through_their_strides(device):
    x, whole = ts.asarray(IMAGE, device=device), ts.zeros((37, 14), "float32", device=device)
    out = whole[::-1, 1::2]
    assert affine(out, x.T[:, ::-1], 2.0, shift=3) is out
    expected = np.zeros((37, 14), np.float32)
    expected[::-1, 1::2] = IMAGE.T[:, ::-1] * 2 + 3
    same(whole, expected)


@pytest.mark.parametrize("shape", [(), (2, 3, 5, 2), (0, 9)])
def test_the_grid_has_any_number_of_axes(device, shape):
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    same(affine(tl.Output(), ts.asarray(x, device=device), 2.0, 1), np.asarray(x * 2 + 1))


def test_a_given_grid_leaves_the_rest_of_the_output(device):
    expected = np.full_like(IMAGE, -1)
    expected[:3, :20] = IMAGE[:3, :20]
    same(affine(tl.Output(fill=-1), ts.asarray(IMAGE, device=device), grid=(3, 20)), expected)


def test_host_arrays_are_written_and_returned_under_on(device):
    out = np.zeros_like(IMAGE)
    with ts.on(device):
        assert affine(out, IMAGE, 2.0) is out
        assert type(affine(tl.Output(), IMAGE)) is np.ndarray
    same(out, IMAGE * 2)


def test_tensors_come_back_as_tensors(torch):
    x = torch.from_numpy(IMAGE)
    assert torch.equal(affine(tl.Output(x.shape, x.dtype), x, 2.0), x * 2)
    assert torch.equal(affine(torch.empty_like(x), x, 3.0), x * 3)


def test_new_sizes_and_numbers_compile_nothing_and_soon_plan_nothing(device):
    arrays = [ts.asarray(np.ones((n, n + 9), np.float32), device=device) for n in range(5, 45)]
    affine(tl.Output(), arrays[0], 0.5, 0)
    with traces() as traced, counting() as counts:
        for n, x in enumerate(arrays):
            same(affine(tl.Output(), x, n + 0.5, n), np.full(x.shape, 2 * n + 0.5, np.float32))
    assert not traced.called
    assert counts.plans <= 4


def test_sizes_stay_symbolic_on_cuda():
    found = survey(
        "cuda",
        lambda device, n: affine(tl.Output(), device.array(n, n + 7, 3), 2.0, n),
        [(n,) for n in range(5, 300, 9)],
    )
    assert found.variants == {"affine": 1}
    assert found.traces <= 2


def test_a_kernel_can_be_pickled_and_copied():
    assert pickle.loads(pickle.dumps(affine)) is affine
    same(copy.deepcopy(tl.kernel(affine.function))(tl.Output(), IMAGE), IMAGE)


def test_options_that_are_equal_but_differ_are_told_apart():
    @tl.kernel
    def constant(out, *, value):
        out[tl.index()] = tl.copysign(1.0, value)

    assert [constant(tl.Output(1), value=value).item() for value in (0.0, -0.0)] == [1, -1]


def test_a_changed_global_is_seen_also_under_compile(monkeypatch):
    compiled = ts.compile(lambda x: amplify(tl.Output(), x))
    for gain in (2.0, 3.0):
        monkeypatch.setitem(globals(), "GAIN", gain)
        same(compiled(IMAGE), IMAGE * gain)
        same(amplify(tl.Output(), IMAGE), IMAGE * gain)


def test_a_users_kernel_has_no_fingerprint():
    found, real = [], builds.fingerprint
    with (
        mock.patch("tensight.kernel.fingerprint._installation", return_value="files"),
        mock.patch.object(builds, "fingerprint", lambda *parts: found.append(real(*parts))),
    ):
        tl.kernel(affine.function)(tl.Output(), IMAGE)
    assert found == [None]


@pytest.mark.parametrize("wrap", [lambda function: function, ts.compile], ids=["eager", "compiled"])
def test_an_input_that_overlaps_an_output_is_read_as_it_was(device, wrap):
    function = wrap(lambda out, image: mirror(out, image))
    x = ts.asarray(IMAGE.copy(), device=device)
    function(x.copy(), x)
    function(x, x)
    same(x, IMAGE[:, ::-1])


@pytest.mark.parametrize("wrap", [lambda function: function, ts.compile], ids=["eager", "compiled"])
def test_several_outputs_are_written_in_place_or_allocated(device, wrap):
    x = ts.asarray(IMAGE, device=device)
    low, high = np.where(IMAGE < 100, IMAGE, 1), np.where(IMAGE < 100, 1, IMAGE + 1)
    both = ts.ones((7, 74), "float32", device=device)
    wrap(lambda a, b, image: split(a, b, image) and None)(both[:, :37], both[:, 37:], x)
    same(both, np.hstack([low, high]))

    def inside(image):
        ones = ts.ones(image.shape, "float32", device=image.device)
        before = ones * 2
        a, b = split(ones, tl.Output(fill=1), image)
        return a + before, b

    for found, expected in zip(wrap(inside)(x), (low + 2, high), strict=True):
        same(found, expected)


def test_a_compiled_function_takes_new_numbers_and_sizes(device):
    seen = []

    def function(x, scale):
        seen.append(None)
        return affine(tl.Output(), x, scale, x.shape[0])

    compiled = ts.compile(function, dynamic=True)
    for n in (4, 5, 6):
        same(compiled(ts.asarray(IMAGE[:n], device=device), n / 2), IMAGE[:n] * (n / 2) + n)
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: split(x[:, :20], x[:, 19:39], IMAGE), ValueError, "low and high overlap"),
        (lambda x: affine(np.broadcast_to(x, x.shape), x), ValueError, "output out is read-only"),
        (lambda x: affine([0.0], x), TypeError, "out must be an array or an Output"),
        (lambda x: affine(x, x, "2"), TypeError, "scale must be an array, a number"),
        (lambda x: affine(x, x, 1.0, 0, gain=2), TypeError, "affine: .*gain"),
        (lambda x: affine(x, x, grid=(-1, 2)), ValueError, "grid cannot have shape"),
        (lambda x: affine(tl.Output(), 1.0), TypeError, "needs a shape"),
        (lambda x: example.median_filter(x, x, radius=x), TypeError, "cannot be a keyword-only option"),
        (lambda x: ts.compile(lambda y: affine(IMAGE, y))(x), ValueError, "takes as a constant"),
        (lambda x: ts.compile(lambda y: shifted(y, y, 0))(x), RuntimeError, "without ts.compile"),
    ],
)
def test_a_bad_call_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call(IMAGE.copy())


@tl.kernel(check_bounds=True)
def shifted(out, image, step):
    y, x = tl.index()
    value = image[y, x + step]
    out[y, x] = value + 1


def test_checked_bounds_name_the_line_and_touch_nothing(device):
    x, line = ts.asarray(IMAGE, device=device), inspect.getsourcelines(shifted.function)[1] + 3
    same(shifted(tl.Output(), x, 0), IMAGE + 1)
    for step, index in ((2, 38), (-3, -3), (10**9, 10**9 + 36)):
        message = (
            rf"shifted: index {index} .* axis 1 of image, of shape \(7, 37\), .*_kernels.py., line {line}$"
        )
        with pytest.raises(IndexError, match=message):
            shifted(tl.Output(), x, step)
    whole = ts.zeros((7, 37), "float32", device=device)
    with pytest.raises(IndexError, match=rf"index 6 .* axis 0 of out, of shape \(2, 37\).* line {line + 1}$"):
        shifted(whole[:2], x, 0, grid=(7, 37))
    same(whole, np.where(np.arange(7)[:, None] < 2, IMAGE + 1, 0))


def test_a_0_d_array_as_a_number_says_how_to_read_it():
    @tl.kernel
    def scaled(out, x, scale):
        out[tl.index()] = x[tl.index()] * scale[()]

    out, scale = np.zeros_like(IMAGE), ts.asarray(IMAGE).max()
    with pytest.raises(TypeError, match=r"0-d array as x\[\(\)\]"):
        affine(out, IMAGE, scale)
    scaled(out, IMAGE, scale)
    np.testing.assert_array_equal(out, IMAGE * IMAGE.max())
