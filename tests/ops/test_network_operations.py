"""The operations that networks need, against PyTorch or a plain loop. ONNX's cases cover more of their options."""

import math

import numpy as np
import pytest

import tensight as ts
from support.arrays import need

_rng = np.random.default_rng(0)
IMAGES, VOLUMES = _rng.standard_normal((2, 4, 6, 10)), _rng.standard_normal((2, 4, 5, 6, 4))
VECTOR, FILTERS = _rng.standard_normal(4), _rng.standard_normal((4, 2, 2, 3, 1))
WINDOW = {"stride": 2, "padding": 1, "dilation": 2, "groups": 2}


@pytest.mark.parametrize(
    ("name", "args", "options"),
    [
        ("conv1d", (IMAGES[:, :, 0], FILTERS[..., 0, 0], VECTOR), WINDOW),
        ("conv3d", (VOLUMES, FILTERS, VECTOR), WINDOW),
        ("conv_transpose2d", (IMAGES, VOLUMES[0, :, :2, :2, :3], VECTOR[:2]), {"stride": (2, 3)}),
        ("group_norm", (IMAGES, 2, VECTOR, VECTOR[::-1].copy()), {"eps": 0.1}),
        ("pixel_shuffle", (IMAGES, 2), {}),
        ("pixel_unshuffle", (IMAGES, 2), {}),
        ("interpolate", (IMAGES, (9, 7)), {}),
        ("interpolate", (IMAGES, None, (1.7, 0.45)), {"mode": "bilinear"}),
        ("interpolate", (IMAGES, None, 0.45), {"mode": "bicubic", "antialias": True}),
        *[
            ("interpolate", (IMAGES, None, (1.05, 2.05)), {"mode": mode, "antialias": antialias})
            for mode, antialias in [("nearest", False), ("bilinear", False), ("bicubic", True)]
        ],
        ("interpolate", (VOLUMES, None, 1.5), {"mode": "trilinear", "align_corners": True}),
    ],
)
def test_both_layouts_agree_with_pytorch(torch, name, args, options):
    tensors = [torch.from_numpy(x) if isinstance(x, np.ndarray) else x for x in args]
    expected, function = getattr(torch.nn.functional, name)(*tensors, **options).numpy(), getattr(ts, name)
    np.testing.assert_allclose(function(*args, **options), expected, 1e-12, 1e-12, strict=True)
    last = function(np.moveaxis(args[0], 1, -1).copy(), *args[1:], layout="channels_last", **options)
    np.testing.assert_allclose(np.moveaxis(last, -1, 1), expected, 1e-12, 1e-12, strict=True)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_takes_pytorch_s_pixel_at_a_tie(torch, device, mode):
    sizes = [(26, 22), (14, 46), (6, 74), (39, 33), (6, 246)]
    for length, *target in [*sizes, (90, None, 0.3), (26, None, 2.3), (10, None, 1.05)]:
        x = np.arange(length, dtype="f4")[None, None]
        expected = torch.nn.functional.interpolate(torch.from_numpy(x), *target, mode=mode)
        assert ts.interpolate(ts.asarray(x, device=device), *target, mode=mode).tolist() == expected.tolist()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_erf_is_accurate_everywhere(dtype):
    x = np.concatenate(
        [np.linspace(-7, 7, 2001), np.logspace(-30, 0, 200), [np.inf, -np.inf, np.nan]]
    ).astype(dtype)
    np.testing.assert_allclose(ts.erf(x), np.vectorize(math.erf)(x.astype("f8")), 4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("name", ["erf", "hardsigmoid", "hardswish"])
def test_a_new_rule_s_gradient_is_its_slope(name):
    x, function = np.float64([-4, -2.5, 0.1, 2.9, 3.5]), getattr(ts, name)
    slope = (function(x + 1e-6) - function(x - 1e-6)) / 2e-6
    np.testing.assert_allclose(ts.grad(lambda x: function(x).sum())(x), slope, atol=1e-8)


def test_rms_norm_holds_where_squares_overflow():
    np.testing.assert_allclose(ts.rms_norm(np.float32([[3e30, -3e30], [0, 0]])), [[1, -1], [0, 0]], 1e-6)


def suppressed_in_a_loop(boxes, scores, threshold, labels):
    kept, areas = [], (boxes[:, 2:] - boxes[:, :2]).prod(1)
    for number in np.argsort(-scores, kind="stable"):
        sides = np.minimum(boxes[kept, 2:], boxes[number, 2:]) - np.maximum(
            boxes[kept, :2], boxes[number, :2]
        )
        common = np.maximum(sides, 0).prod(1)
        if not (
            (common / (areas[kept] + areas[number] - common) > threshold) & (labels[kept] == labels[number])
        ).any():
            kept.append(number)
    return kept


@pytest.mark.slow_in_software
def test_nms_agrees_with_a_loop_across_blocks_labels_and_ties(device):
    rng = np.random.default_rng(0)
    corners, scores, labels = (
        rng.integers(1, 40, (1500, 4)),
        rng.integers(0, 99, 1500),
        rng.integers(0, 2, 1500),
    )
    boxes, labels = (
        np.float32(np.hstack([corners[:, :2], corners[:, :2] + corners[:, 2:]])),
        labels.astype("i4"),
    )
    expected, scores = suppressed_in_a_loop(boxes, scores, 0.4321, labels), scores.astype("f4")
    with ts.on(device):
        assert ts.nms(boxes, scores, 0.4321, labels=labels).tolist() == expected
        assert ts.nms(boxes, scores, 0.4321, labels=labels, limit=5).tolist() == expected[:5]
        assert ts.nms(boxes[:0], scores[:0], 0.5).shape == (0,)


@pytest.mark.parametrize("count", [1, 33, 1024, 2100])
def test_nms_follows_a_chain_in_which_each_box_overlaps_only_its_neighbours(every_path, count):
    boxes, scores = (ts.asarray(x, device=every_path) for x in chained_boxes(count))
    every_other = list(range(0, count, 2))
    assert ts.nms(boxes, scores, 0.3).tolist() == every_other
    for limit in 0, 700:
        assert ts.nms(boxes, scores, 0.3, limit=limit).tolist() == every_other[:limit]


def chained_boxes(count):
    """Each overlaps only its neighbours, and scores less than the one before."""
    left = np.arange(count, dtype="f4")
    return np.stack([left, left * 0, left + 2, left * 0 + 1]).T, -left


@pytest.mark.parametrize("count", [5, 1100])
def test_nms_chooses_under_grad_and_says_why_it_cannot_be_compiled(device, count):
    boxes, scores = (ts.asarray(x, device=device) for x in chained_boxes(count))
    gradient = ts.grad(lambda scores, boxes: ts.sum(scores[ts.nms(boxes + 0 * scores[0], scores, 0.3)]))(
        scores, boxes
    )
    np.testing.assert_array_equal(gradient, np.arange(count) % 2 == 0)
    with pytest.raises(Exception, match="cannot be read on the host"):
        ts.compile(lambda *x: ts.nms(*x, 0.3))(boxes, scores)


def test_nms_takes_tensors_that_require_a_gradient(torch):
    for count in 5, 1100:
        boxes, scores = (torch.tensor(x, requires_grad=True) for x in chained_boxes(count))
        assert ts.nms(boxes, scores, 0.3).tolist() == list(range(0, count, 2))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_nms_keeps_boxes_that_are_empty_or_lost_or_overlap_by_just_the_threshold(device, dtype):
    need(device, dtype)
    boxes = np.array(
        [[0, 0, np.nan, 2], [0, 0, 2, 2], [0, 0, 2, 1], [1, 1, 1, 1], [1, 1, 1, 1], [0, 0, 2, 2]], dtype
    )
    with ts.on(device):
        assert ts.nms(boxes, np.zeros(6, dtype), 0.5).tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_roi_align_of_a_few_boxes_reads_any_view_in_place(device, layout):
    x = ts.asarray(np.random.default_rng(0).standard_normal((2, 45, 50, 61), "f4"), device=device)
    boxes = np.float32([[1, 3.5, 2, 40, 30.2], [0, -4, 9, 12, 70]])
    for view in x, x[::-1, 1:, ::-1, ::2]:
        few, many = (ts.roi_align(view, np.tile(boxes, (n, 1)), 2, 1, 2, layout=layout) for n in (1, 40))
        np.testing.assert_allclose(few, many[:2], atol=1e-6)


def test_roi_align_takes_boxes_that_are_huge_or_lost(device):
    """A box far larger than the image samples each pixel once, and counts the samples outside as zeros."""
    x = np.zeros((1, 2, 6, 8), "f4")
    x[:, :, 2:4, 3:6] = 1
    boxes = np.float32(
        [[0, -4000, -4000, 4000, 4000], [1, 0, 0, 4, 4], [0, np.nan, 0, 4, 4], [0, 2, 2, 2, 2]]
    )
    with ts.on(device):
        found = ts.roi_align(x, boxes, 1, aligned=True)[:, 0, 0, 0]
    np.testing.assert_allclose(found, [6 / 8000**2, np.nan, np.nan, 0], 1e-5)


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_resizing_and_pooling_take_a_plane(layout):
    plane = IMAGES[0, 0]
    for function in (ts.resize, ts.max_pool2d, ts.avg_pool2d):
        np.testing.assert_allclose(
            function(plane, 2, layout=layout), function(plane[None], 2)[0], strict=True
        )
    indices = ts.max_pool2d(plane, 2, return_indices=True, layout=layout)[1]
    np.testing.assert_array_equal(plane.ravel()[indices], ts.max_pool2d(plane, 2), strict=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ts.conv3d(VOLUMES, FILTERS), "conv3d: weight must have shape"),
        (lambda: ts.group_norm(IMAGES, 3), "3 groups do not divide the 4 channels"),
        (lambda: ts.rms_norm(IMAGES, VECTOR), r"must have shape \(10,\)"),
        (lambda: ts.pixel_shuffle(IMAGES, 3), "does not divide the 4 channels"),
        (lambda: ts.interpolate(IMAGES), "either size or scale_factor"),
        (lambda: ts.interpolate(IMAGES, 4, align_corners=True), "neither align_corners"),
        (lambda: ts.affine_grid(IMAGES[0], (4, 1, 2, 2)), "theta must have shape"),
        (lambda: ts.nms(IMAGES[0, 0], VECTOR, 0.5), r"shape \(n, 4\)"),
        (lambda: ts.roi_align(IMAGES, IMAGES[0, 0], 2), r"shape of \(n, 5\)"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("size", [1, 2])
def test_a_transposed_convolution_rounds_only_after_its_bias(device, size):
    """Each product is 90,000, which a float16 cannot hold. A filter of size 1 reaches only some outputs."""
    x, weight = (ts.full((1, 1, side, side), 300, "f2", device=device) for side in (5, size))
    found = np.asarray(ts.conv_transpose2d(x, weight, np.float16([-60_000]), stride=2))[0, 0]
    assert (found[::2, ::2] == 30_000).all()
    assert (found[1::2] == (30_000 if size == 2 else -60_000)).all()
