"""More calls for compute-sanitizer: paths that only CUDA has, and programs that take long to compile."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from safetensors.numpy import save_file
from skimage import data

import tensight as ts
from support import extractors, lightglue
from support.periodic import draw
from support.tour import on


def _products(device, spoil=lambda x: x):
    a, x, tokens = (spoil(on(device, *shape)) for shape in ((1031, 517), (3, 67, 29, 31), (2, 261, 64)))
    a @ a.T, ts.attention(tokens, tokens, tokens), ts.conv2d(x, on(device, 65, 67, 3, 3), padding=1)
    for outputs in 121, 91:
        ts.conv2d(spoil(on(device, 9, 200, 33, 35)), on(device, outputs, 200, 1, 1))
    for depth in 509, 1101, 4101:
        left, right = (spoil(on(device, *shape)) for shape in ((1031, depth), (depth, 1033)))
        left @ right, left.astype("f2") @ right.astype("f2")


def fast_products(device):
    with ts.precision("fast"):
        _products(device)


def products_of_outliers(device):
    """Which are computed again in part."""
    _products(device, lambda x: ts.where(x > 4, np.inf, ts.exp(8 * x)))


def padded_attention(device):
    for dtype in "f2", "f4":
        x = on(device, 3, 2, 261, 64, dtype=dtype)
        counts = ts.asarray([7, 261, 130], device=device)[:, None, None, None]
        ts.attention(x, x, x, mask=ts.arange(261, device=device) < counts)
        for keys in 261, 136:  # with 136, a mask's rows are aligned
            ts.attention(x, x[:, :, :keys], x[:, :, :keys], mask=on(device, 261, keys, dtype=dtype))


def network(device):
    def forward(x, first, second):
        x = ts.conv2d(x, first, padding=1, activation="relu")
        joined = ts.concatenate([ts.resize(ts.max_pool2d(x, 2), x.shape[2:]), x * 2], 1)
        return ts.conv2d(ts.conv2d(joined, second), first[:, :1], padding=1, groups=32)

    compiled = ts.compile(forward, dynamic=True)
    for size in (61, 75), (77, 59):
        compiled(on(device, 2, 3, *size), on(device, 32, 3, 3, 3), on(device, 32, 64, 1, 1))


def small_layers(device):
    """Their sums are shared among programs."""
    first, second = draw((68, 76, 3, 3), "f4"), draw((68, 68, 3, 3), "f4")

    def forward(x):
        x = ts.conv2d(x, first, first[:, 0, 0, 0], padding=1, activation="relu", layout="channels_last")
        return ts.conv2d(x, second, padding=1, layout="channels_last") + x

    for mode in "exact", "fast":
        with ts.precision(mode):
            ts.compile(forward)(on(device, 1, 29, 31, 76))


def uncommon_shapes(device):
    on(device, 301, 3, 75, dtype="i4") @ on(device, 301, 5, 75, dtype="i4").mT
    on(device, 1031, 5, dtype="i4") @ on(device, 5, 37, dtype="i4")
    ts.attention(*[on(device, 2, 61, 24, dtype="f8")] * 3)
    ts.conv2d(on(device, 5, 3, 301, 303), on(device, 33, 3, 3, 3))
    x = on(device, 70_001)
    ts.top_k(x, 9001), ts.unique(x, return_inverse=True), ts.cumprod(x), ts.prod(x)
    ts.add.at(x, (abs(x[:99]) * 9000).astype("i4"), 1)


def refined_matches(device):
    photo = data.astronaut()
    ts.vision.match_images(photo[60:235, 170:377], photo[63:240, 165:370], refine=True, device=device)


def _gradient(function, *args):
    ts.grad(lambda *args: (function(*args) ** 2).sum(), tuple(range(len(args))))(*args)


def convolution_gradients(device):
    x = on(device, 5, 67, 29, 31)
    _gradient(lambda x, w: ts.conv2d(x, w, padding=1), x, on(device, 65, 67, 3, 3))
    _gradient(lambda x, w: ts.conv2d(x, w, stride=2, groups=67), x, on(device, 67, 1, 3, 3))


def attention_gradients(device):
    x = on(device, 2, 261, 24)
    _gradient(ts.attention, x, x, x)
    _gradient(lambda x: ts.attention(x, x, x, causal=True), x.astype("f2"))


def sampling_gradients(device):
    x = on(device, 2, 3, 29, 31)
    _gradient(ts.grid_sample, x, on(device, 2, 9, 11, 2))
    _gradient(lambda x: ts.resize(x, (13, 47)), x)
    _gradient(lambda a: ts.linalg.polar(a)[0], on(device, 37, 3, 3))


def detection(device):
    x, corners = on(device, 1, 4, 29, 31), abs(on(device, 1301, 2)) * 9
    boxes = ts.concatenate([corners, corners + 7], 1)
    ts.nms(boxes, corners[:, 0], 0.5), ts.roi_align(x, ts.pad(boxes[:301], ((0, 0), (1, 0))), 3)
    ts.deform_conv2d(x, on(device, 1, 18, 27, 29) * 9, on(device, 5, 4, 3, 3))
    ts.conv_transpose2d(x, on(device, 4, 5, 3, 3), stride=2)


def counting(device):
    x = ts.random.default_rng(0, device=device).normal(size=70_001)
    labels = (abs(x) * 9000).astype("i4")
    (
        ts.bincount(labels),
        ts.bincount(labels % 37, x),
        ts.histogram(x, 37),
        ts.unique(labels, return_inverse=True),
    )
    ts.nonzero(x[1:].reshape(-1, 7) > 1), ts.median(x), ts.any(x > 9)


def aliked(device):
    with TemporaryDirectory() as folder:
        save_file(extractors.aliked_weights(), weights := Path(folder, "aliked.safetensors"))
        ts.vision.extract(data.astronaut()[60:135, 170:277], "aliked", weights=weights, device=device)


def matcher(device):
    first, second = (lightglue.as_features(photo, device) for photo in lightglue.pair((70, 53), 3))
    with TemporaryDirectory() as folder:
        save_file(lightglue.weights(), weights := Path(folder, "lightglue.safetensors"))
        ts.vision.match_features(first, second, matcher="lightglue", matcher_weights=weights)


LONG_STOPS = {
    stop.__name__: stop
    for stop in (
        fast_products,
        products_of_outliers,
        padded_attention,
        network,
        small_layers,
        uncommon_shapes,
        refined_matches,
        convolution_gradients,
        attention_gradients,
        sampling_gradients,
        detection,
        counting,
        aliked,
        matcher,
    )
}
