"""SuperPoint, ALIKE and ALIKED in float64 NumPy, and seeded weights for each.

Each extractor takes its tensors and an RGB uint8 photo, and gives keypoints, scores and descriptors.
"""

import numpy as np
from scipy import ndimage

from support.reference import (
    ACTIVATIONS,
    avg_pool,
    batch_norm,
    conv2d,
    max_pool,
    normalize,
    resize,
    softmax,
    windows,
)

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


def alike_weights(width=64):
    """With the sizes of ALIKE-t, or for a `width` of 128 those of ALIKE-n."""
    rng, sizes = np.random.default_rng(0), [3, width // 8, width // 4, width // 2, width]
    tensors = {"convhead2.weight": _filters(rng, width + 1, width, 1, 1) / 4}  # or the scores would saturate
    for n in range(1, 5):
        inputs, outputs = sizes[n - 1 : n + 1]
        tensors[f"conv{n}.weight"] = _filters(rng, width // 4, outputs, 1, 1)
        if n > 1:
            tensors[f"block{n}.downsample.weight"] = _filters(rng, outputs, inputs, 1, 1) / 2
            tensors[f"block{n}.downsample.bias"] = np.float32(rng.normal(0, 0.1, outputs))
        for half in 1, 2:
            tensors[f"block{n}.conv{half}.weight"] = _filters(rng, outputs, sizes[n + half - 2], 3, 3)
            for part, centre in zip(STATISTICS, (0, 1, 1, 0), strict=True):
                tensors[f"block{n}.bn{half}.{part}"] = np.float32(rng.normal(centre, 0.1, outputs))
    return tensors


def aliked_weights(width=128, samples=16):
    """With the sizes of ALIKED-n16, whose kernels other tests compile too. t16's `width` is 64."""
    rng, tensors = np.random.default_rng(1), alike_weights(width)
    del tensors["convhead2.weight"]
    biased = {
        "desc_head.offset_conv.0": (2 * samples, width, 3, 3),
        "desc_head.offset_conv.2": (2 * samples, 2 * samples, 1, 1),
    }
    for name in ("block3.conv1", "block3.conv2", "block4.conv1", "block4.conv2"):
        tensors[f"{name}.regular_conv.weight"] = filters = tensors.pop(f"{name}.weight") / 2
        biased[f"{name}.offset_conv"] = 18, filters.shape[1], 3, 3
    for name, shape in biased.items():
        tensors[f"{name}.weight"], tensors[f"{name}.bias"] = (
            _filters(rng, *shape) / 2,
            np.float32(rng.normal(0, 1.5, shape[0])),
        )
    for number, shape in enumerate([(8, width, 1, 1), (4, 8, 3, 3), (4, 4, 3, 3), (1, 4, 3, 3)]):
        tensors[f"score_head.{2 * number}.weight"] = _filters(rng, *shape) / 2
    tensors["desc_head.sf_conv.weight"] = _filters(rng, width, width, 1, 1)
    return tensors | {"desc_head.agg_weights": _filters(rng, samples, width, width)}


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
    """Bilinear with zeros outside, as (points, planes)."""
    return np.stack(
        [ndimage.map_coordinates(plane, points.T[::-1], order=1, mode="grid-constant") for plane in planes], 1
    )


def _refined(scores, peaks):
    """Each peak moves to the mean position of its 5 x 5 patch, weighted by a softmax of the scores."""
    patches = windows(scores[None, None], (5, 5), padding=2)[0, 0, *peaks.T[::-1]].reshape(-1, 25)
    return peaks + softmax(patches / 0.1) @ (np.argwhere(np.ones((5, 5)))[:, ::-1] - 2)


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
    points = _refined(scores, _peaks(scores, 2, 0.2, 3, 2))
    return points, _sample([scores], points)[:, 0], normalize(_sample(normalize(head[:-1], 0), points))


def _selu(x):
    return 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(np.minimum(x, 0)))


def _deformable(tensors, name, x):
    size = x.shape[2:]
    moves = _layer(tensors, f"{name}.offset_conv", x).clip(-max(size) / 4, max(size) / 4).reshape(9, 2, *size)
    rows_and_columns = moves + np.indices(size) + np.argwhere(np.ones((3, 3)))[..., None, None] - 1
    taps = _sample(x[0], rows_and_columns.transpose(0, 2, 3, 1).reshape(-1, 2)[:, ::-1]).reshape(
        3, 3, *size, -1
    )
    return np.einsum("ijyxc,ocij->oyx", taps, tensors[f"{name}.regular_conv.weight"])[None]


def aliked(tensors, photo):
    def normed(n, half, x):
        statistics = (tensors[f"block{n}.bn{half}.{part}"] for part in STATISTICS)
        return batch_norm((_deformable if n > 2 else _layer)(tensors, f"block{n}.conv{half}", x), *statistics)

    size = np.array(photo.shape[:2])
    before = -size % 32 // 2
    x = np.pad(photo / 255, [*zip(before, -size % 32 - before, strict=True), (0, 0)], "edge").transpose(
        2, 0, 1
    )[None]
    padded, crop, levels = x.shape[2:], tuple(map(slice, before, before + size)), []
    for n, pool in enumerate([1, 2, 4, 4], 1):
        x = avg_pool(x, (pool, pool))
        shortcut = _layer(tensors, f"block{n}.downsample", x) if n > 1 else 0
        x = _selu(normed(n, 2, _selu(normed(n, 1, x))) + shortcut)
        levels.append(resize(_selu(_layer(tensors, f"conv{n}", x)), padded, align_corners=True))
    x = features = np.concatenate(levels, 1)
    for n in 0, 2, 4:
        x = _selu(_layer(tensors, f"score_head.{n}", x))
    scores = ACTIVATIONS["sigmoid"](_layer(tensors, "score_head.6", x))[0, 0, *crop]
    rivals = ndimage.maximum_filter(scores, footprint=np.arange(25).reshape(5, 5) != 12)
    points = _refined(scores, np.argwhere((scores > np.maximum(rivals, 0.2))[2:-2, 2:-2])[:, ::-1] + 2)

    features, corners = normalize(features[0, :, *crop], 0), (points.astype(int) - 1).clip(0, size[::-1] - 4)
    hidden = _layer(tensors, "desc_head.offset_conv.0", features[None])[
        ..., corners[:, 1] + 1, corners[:, 0] + 1
    ]
    moves = _layer(tensors, "desc_head.offset_conv.2", _selu(hidden[..., None])).clip(
        -size.max() / 4, size.max() / 4
    )
    positions = moves.reshape(2, -1, len(points)).T + points[:, None]
    samples = _selu(
        _sample(features, positions.reshape(-1, 2)) @ tensors["desc_head.sf_conv.weight"][..., 0, 0].T
    )
    descriptors = samples.reshape(len(points), -1) @ np.concatenate(tensors["desc_head.agg_weights"])
    return points, _sample([scores], points)[:, 0], normalize(descriptors)
