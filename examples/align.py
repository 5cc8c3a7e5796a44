"""Aligns two photos by descending on their difference: `python examples/align.py [DEVICE]`.

The second photo is the first one, turned, scaled and moved. The gradient of the difference with respect to an affine
map comes from `ts.value_and_grad`, through `grid_sample`.
"""

import sys

import numpy as np
from skimage import data

import tensight as ts


def warped(photo: ts.Array, affine: ts.Array) -> ts.Array:
    """`photo` has shape (channels, height, width), and `affine` (2, 3) acts on coordinates from -1 to 1."""
    y, x = ((ts.arange(n, dtype="float32") + 0.5) * (2 / n) - 1 for n in photo.shape[1:])
    grid = x[:, None] * affine[:, 0] + y[:, None, None] * affine[:, 1] + affine[:, 2]
    return ts.grid_sample(photo, grid, padding_mode="border")


@ts.value_and_grad
def difference(affine: ts.Array, moving: ts.Array, fixed: ts.Array) -> ts.Array:
    return ts.mean((warped(moving, affine) - fixed) ** 2)


def align(moving: ts.Array, fixed: ts.Array, sides: tuple[int, ...] = (16, 48, 128)) -> ts.Array:
    """The affine map under which `moving` looks like `fixed`. Small copies come first, as they see large motions."""
    affine = ts.eye(2, 3, dtype="float32", device=fixed.device)
    for side in sides:
        pair, velocity = [ts.resize(photo, side, antialias=True) for photo in (moving, fixed)], 0.0
        for _ in range(150):
            _, gradient = difference(affine, *pair)
            velocity = 0.9 * velocity - 4 / side * gradient
            affine = affine + velocity
    return affine


def scene(device: str) -> tuple[ts.Array, ts.Array, np.ndarray]:
    """Two photos, and the map between them."""
    truth = np.float32([[0.9, -0.12, 0.05], [0.12, 0.9, -0.04]])
    photo = ts.asarray(data.astronaut(), "float32", device).transpose(2, 0, 1) / 255
    with ts.on(device):
        return photo, warped(photo, ts.asarray(truth, device=device)), truth


if __name__ == "__main__":
    moving, fixed, truth = scene(sys.argv[1] if sys.argv[1:] else "auto")
    found = np.asarray(align(moving, fixed))
    print(f"{found.round(4)}\nlargest error {np.abs(found - truth).max():.1e}")
