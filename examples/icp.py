"""Iterative closest point, written as plain NumPy: `python examples/icp.py [--device NAME]`.

Only `main` mentions tensight. For large clouds, `ts.nearest` would find the partners without a matrix of distances.
"""

import argparse
from typing import Any

import numpy as np

import tensight as ts


def rigid_fit(source: Any, target: Any) -> tuple[Any, Any]:
    """The rotation and translation that take points nearest to their partners, by Kabsch's method."""
    source_mean, target_mean = source.mean(axis=0), target.mean(axis=0)
    u, _, vt = np.linalg.svd((source - source_mean).T @ (target - target_mean))
    if np.linalg.det(u @ vt) < 0:
        vt[-1] *= -1
    rotation = vt.T @ u.T
    return rotation, target_mean - rotation @ source_mean


def icp(source: Any, target: Any, steps: int = 50) -> tuple[Any, Any, Any]:
    """The rotation and translation from one cloud to another, and the median distance that is left."""
    rotation, translation = np.eye(3, dtype=source.dtype), np.zeros(3, dtype=source.dtype)
    for _ in range(steps):
        moved = source @ rotation.T + translation
        distances = np.linalg.norm(moved[:, None] - target, axis=2)
        partners, gaps = distances.argmin(axis=1), distances.min(axis=1)
        is_close = gaps <= np.percentile(gaps, 90)
        previous = rotation
        rotation, translation = rigid_fit(source[is_close], target[partners[is_close]])
        if np.allclose(rotation, previous, atol=1e-6):
            break
    return rotation, translation, np.median(gaps)


def scene(count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Two noisy clouds of one surface, and the true rotation and translation."""
    rng = np.random.default_rng(0)
    x, y = rng.uniform(-1, 1, (2, count))
    source = np.column_stack([x, y, np.sin(3 * x) * np.cos(2 * y) / 2])
    cos, sin = np.cos(0.15), np.sin(0.15)
    rotation, translation = np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]]), np.array([0.05, -0.04, 0.1])
    target = rng.permutation(source @ rotation.T + translation + rng.normal(0, 0.001, source.shape))
    return source, target, rotation, translation


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    device = parser.parse_args().device
    source, target, true_rotation, _ = scene(2000)
    rotation, translation, gap = icp(*(ts.asarray(cloud, "float32", device) for cloud in (source, target)))
    print(f"on {rotation.device}: translation {translation}, median distance {gap:.4f}")
    print(f"largest error in the rotation: {np.abs(rotation - true_rotation).max():.1e}")


if __name__ == "__main__":
    main()
