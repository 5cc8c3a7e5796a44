"""SuperPoint and ALIKE in float64 NumPy, and seeded weights for both.

Each extractor takes its tensors and an RGB uint8 photo, and gives keypoints, scores and descriptors.
"""

import numpy as np
from scipy import ndimage

from support.reference import ACTIVATIONS, batch_norm, conv2d, max_pool, normalize, resize, softmax, windows

relu = ACTIVATIONS["relu"]
STATISTICS = ("running_mean", "running_var", "weight", "bias")


def _filters(rng, *shape):
    return np.float32(rng.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape))


def superpoint_weights():
    sizes = [1, 64, 64, 128, 128]
    shapes = {
        f"encoder.conv_blocks.{block}.conv_{half}": (sizes[block + 1], sizes[block + (half == "b")], 3, 3)
        for block in range(4)
        for half in "ab"
    }
    for name, outputs in (("keypoint_decoder.conv_score", 65), ("descriptor_decoder.conv_descriptor", 256)):
        shapes |= {f"{name}_a": (256, 128, 3, 3), f"{name}_b": (outputs, 256, 1, 1)}
    rng, tensors = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        tensors[f"{name}.weight"] = _filters(rng, *shape)
        tensors[f"{name}.bias"] = np.float32(rng.normal(0, 0.02, shape[0]))
    return tensors


def alike_weights():
    """With the sizes of ALIKE-t."""
    rng, sizes = np.random.default_rng(0), [3, 8, 16, 32, 64]
    tensors = {"convhead2.weight": _filters(rng, 65, 64, 1, 1) / 4}  # or the scores would saturate
    for n in range(1, 5):
        inputs, outputs = sizes[n - 1 : n + 1]
        tensors[f"conv{n}.weight"] = _filters(rng, 16, outputs, 1, 1)
        if n > 1:
            tensors[f"block{n}.downsample.weight"] = _filters(rng, outputs, inputs, 1, 1) / 2
            tensors[f"block{n}.downsample.bias"] = np.float32(rng.normal(0, 0.1, outputs))
        for half in 1, 2:
            tensors[f"block{n}.conv{half}.weight"] = _filters(rng, outputs, sizes[n + half - 2], 3, 3)
            for part, centre in zip(STATISTICS, (0, 1, 1, 0), strict=True):
                tensors[f"block{n}.bn{half}.{part}"] = np.float32(rng.normal(centre, 0.1, outputs))
    return tensors


def _layer(tensors, name, x):
    weight = tensors[f"{name}.weight"]
    return conv2d(x, weight, tensors.get(f"{name}.bias"), padding=weight.shape[-1] // 2)


def _peaks(scores, radius, threshold, before, after):
    """The x and y of local maxima. Twice more, those are added that are maxima of what no peak is near."""

    def around(values):
        return ndimage.maximum_filter(values, 2 * radius + 1)

    kept = scores == around(scores)
    for _ in range(2):
        rest = np.where(around(kept), 0, scores)
        kept |= (rest == around(rest)) & ~around(kept)
    inside = (kept & (scores > threshold))[before:-after, before:-after]
    return np.argwhere(inside)[:, ::-1] + before


def _sample(planes, points):
    """Bilinear, as (points, planes)."""
    return np.stack([ndimage.map_coordinates(plane, points.T[::-1], order=1) for plane in planes], 1)


def superpoint(tensors, photo):
    x = (photo @ [0.299, 0.587, 0.114] / 255)[None, None]
    for block in range(4):
        x = max_pool(x, (2, 2)) if block else x
        for half in "ab":
            x = relu(_layer(tensors, f"encoder.conv_blocks.{block}.conv_{half}", x))
    logits, descriptors = (
        _layer(tensors, f"{name}_b", relu(_layer(tensors, f"{name}_a", x)))[0]
        for name in ("keypoint_decoder.conv_score", "descriptor_decoder.conv_descriptor")
    )
    rows, columns = logits.shape[1:]
    scores = softmax(logits, 0)[:64].reshape(8, 8, rows, columns).transpose(2, 0, 3, 1).reshape(8 * rows, -1)
    points, cells = _peaks(scores, 4, 0.005, 4, 4), np.array([columns, rows])
    in_cells = (points - 3.5) / (8 * cells - 4.5) * (cells - 1)
    return points, scores[*points.T[::-1]], normalize(_sample(normalize(descriptors, 0), in_cells))


def alike(tensors, photo):
    def normed(block, half, x):
        statistics = (tensors[f"{block}.bn{half}.{part}"] for part in STATISTICS)
        return batch_norm(_layer(tensors, f"{block}.conv{half}", x), *statistics)

    height, width = photo.shape[:2]
    x = np.pad(photo / 255, [(0, -height % 32), (0, -width % 32), (0, 0)]).transpose(2, 0, 1)[None]
    size, levels = x.shape[2:], []
    for n, pool in enumerate([1, 2, 4, 4], 1):
        x, block = max_pool(x, (pool, pool)), f"block{n}"
        shortcut = _layer(tensors, f"{block}.downsample", x) if n > 1 else 0
        x = relu(normed(block, 2, relu(normed(block, 1, x))) + shortcut)
        levels.append(resize(relu(_layer(tensors, f"conv{n}", x)), size, align_corners=True))
    head = _layer(tensors, "convhead2", np.concatenate(levels, 1))[0, :, :height, :width]
    scores = ACTIVATIONS["sigmoid"](head[-1])
    peaks = _peaks(scores, 2, 0.2, 3, 2)
    # Each peak moves to the mean position of its 5 x 5 patch, weighted by a softmax of the scores.
    patches = windows(scores[None, None], (5, 5), padding=2)[0, 0, *peaks.T[::-1]].reshape(-1, 25)
    points = peaks + softmax(patches / 0.1) @ (np.argwhere(np.ones((5, 5)))[:, ::-1] - 2)
    return points, _sample([scores], points)[:, 0], normalize(_sample(normalize(head[:-1], 0), points))
