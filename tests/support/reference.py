"""What the image and network operations mean, in float64 NumPy. Images are (batch, channels, *spatial).

`tests/test_references.py` checks each of these against PyTorch.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * special.ndtr(x),
    "sigmoid": special.expit,
    "silu": lambda x: x * special.expit(x),
    "tanh": np.tanh,
}


def exact(x):
    return np.asarray(x).astype(np.float64)


def softmax(x, axis=-1):
    return special.softmax(exact(x), axis)


def normalize(x, axis=-1):
    return exact(x) / np.linalg.norm(exact(x), axis=axis, keepdims=True)


def layer_norm(x, axis=-1, eps=1e-5):
    x = exact(x)
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + eps)


def batch_norm(x, mean, variance, weight, bias, eps=1e-5):
    mean, variance, weight, bias = (exact(a)[:, None, None] for a in (mean, variance, weight, bias))
    return (exact(x) - mean) / np.sqrt(variance + eps) * weight + bias


def linear(x, weight, bias=None):
    return exact(x) @ exact(weight).T + (0 if bias is None else exact(bias))


def windows(x, size, stride=1, padding=0, dilation=1, ceil_mode=False, fill=0.0, beyond=0.0):
    """Every window, as (batch, channels, *outputs, *size).

    `padding` is a number, or a number or a (before, after) pair for each axis, and it holds `fill`. What a last
    window reaches past the padding under `ceil_mode` holds `beyond`.
    """
    x, count = exact(x), len(size)
    stride, dilation = (np.broadcast_to(a, count) for a in (stride, dilation))
    padding = [np.broadcast_to(pad, 2) for pad in ([padding] * count if np.isscalar(padding) else padding)]
    spans, (before, after) = (np.array(size) - 1) * dilation + 1, np.transpose(padding)
    room = before + x.shape[2:] + after - spans
    last = room // stride * stride  # where the last window starts
    if ceil_mode:  # one more, if that leaves some over, but none that starts past x
        last = np.minimum(-(-room // stride), (before + x.shape[2:] - 1) // stride) * stride
    x = np.pad(x, [(0, 0), (0, 0), *padding], constant_values=fill)
    x = np.pad(x, [(0, 0), (0, 0), *((0, max(0, over)) for over in last - room)], constant_values=beyond)
    x = x[(..., *map(slice, last + spans))]
    every = sliding_window_view(x, spans, range(2, 2 + count))
    return every[(..., *(slice(None, None, step) for step in (*stride, *dilation)))]


def conv2d(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    """A sum over the filter's taps, each of which mixes the channels of a group."""
    weight = exact(weight)
    patches = windows(x, weight.shape[2:], stride, padding, dilation)
    batch, _, height, width = patches.shape[:4]
    filters = weight.reshape(groups, len(weight) // groups, *weight.shape[1:])
    with np.errstate(invalid="ignore"):  # infinities may cancel
        out = sum(
            filters[..., i, j].copy() @ patches[..., i, j].reshape(batch, groups, -1, height * width).copy()
            for i, j in np.ndindex(weight.shape[2:])
        )
    return out.reshape(batch, -1, height, width) + (0 if bias is None else exact(bias)[:, None, None])


def max_pool(x, size, stride=None, padding=0, dilation=1, ceil_mode=False, return_indices=False):
    """An index counts through the spatial axes, and is that of the first maximum in its window."""
    window = (size, stride or size, padding, dilation, ceil_mode)
    values = windows(x, *window, -np.inf, -np.inf)
    largest = values.max(tuple(range(-len(size), 0)))
    if not return_indices:
        return largest
    places = windows(np.arange(np.prod(x.shape[2:])).reshape(1, 1, *x.shape[2:]), *window)
    values, places = (a.reshape(*a.shape[: x.ndim], -1) for a in (values, places))
    return largest, np.take_along_axis(places, values.argmax(-1, keepdims=True), -1)[..., 0].astype(int)


def avg_pool(x, size, stride=None, padding=0, dilation=1, ceil_mode=False, count_include_pad=False):
    window, taps = (size, stride or size, padding, dilation, ceil_mode), tuple(range(-len(size), 0))
    counted = windows(np.ones((1, 1, *x.shape[2:])), *window, fill=float(count_include_pad))
    return windows(x, *window).sum(taps) / counted.sum(taps)


def _cubic(distance, a=-0.75):
    """Keys' cubic convolution kernel, up to a distance of 2."""
    near = (a + 2) * distance**3 - (a + 3) * distance**2 + 1
    return np.where(distance <= 1, near, a * (distance**3 - 5 * distance**2 + 8 * distance - 4))


def _interpolation(at, length, mode, padding_mode, align_corners):
    """The weight of each of an axis's pixels for each position, as (*at.shape, length)."""
    at = at[..., None]
    if mode == "nearest":
        taps, weights = np.rint(at), np.ones_like(at)
    elif mode == "bilinear":
        taps = np.floor(at) + np.arange(2)
        weights = 1 - abs(at - taps)
    else:
        taps = np.floor(at) + np.arange(-1, 3)
        weights = _cubic(abs(at - taps))
    reach = int(abs(taps).max()) + 1
    outside = {
        "zeros": {"mode": "constant", "constant_values": -1},
        "border": {"mode": "edge"},
        "reflection": {"mode": "reflect" if align_corners else "symmetric"},
    }
    pixels = np.pad(np.arange(length), reach, **outside[padding_mode])[taps.astype(int) + reach]
    return (weights[..., None] * (pixels[..., None] == np.arange(length))).sum(-2)


def resize(x, size, mode="bilinear", align_corners=False):
    def along(old, new):
        at = np.linspace(0, old - 1, new) if align_corners else (np.arange(new) + 0.5) * old / new - 0.5
        at = np.floor(at + 0.5) if mode == "nearest" else at  # a tie goes up, not to the even pixel
        return _interpolation(at, old, mode, "border", align_corners)

    rows, columns = map(along, x.shape[2:], size)
    return rows @ exact(x) @ columns.T


def grid_sample(x, grid, mode="bilinear", padding_mode="zeros", align_corners=False):
    def along(unit, length):
        at = (unit + 1) / 2 * (length - 1) if align_corners else (unit + 1) / 2 * length - 0.5
        return _interpolation(at, length, mode, padding_mode, align_corners)

    columns, rows = map(along, np.moveaxis(exact(grid), -1, 0), x.shape[:1:-1])
    return np.einsum("ncyx,nhwy,nhwx->nchw", exact(x), rows, columns)
