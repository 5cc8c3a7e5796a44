"""Made-up views whose poses are known, and the errors of a pose, in float64."""

from typing import NamedTuple

import numpy as np

CAMERA = np.array([[900, 0, 800], [0, 900, 540], [0, 0, 1.0]])


class PoseScene(NamedTuple):
    points0: np.ndarray
    points1: np.ndarray
    world: np.ndarray
    """In the first camera's frame."""
    right: np.ndarray
    """Which of `points1` are views of their point."""
    rotation: np.ndarray
    translation: np.ndarray


def rotation_about(vector: np.ndarray) -> np.ndarray:
    """About a vector, by twice the arctangent of its length."""
    skew = np.cross(np.eye(3), vector)
    return np.linalg.solve(np.eye(3) - skew, np.eye(3) + skew)


def pinhole(points: np.ndarray) -> np.ndarray:
    return (points @ CAMERA.T)[..., :2] / points[..., 2:]


def pose_scene(
    count: int, share: float, seed: int = 0, *, noise: float = 0.3, flat: float = 0.0, baseline: float = 1.0
) -> PoseScene:
    """Two views of random points, 4 to 10 away. `share` of the matches are right, and `flat` on a plane."""
    rng = np.random.default_rng(seed)
    right, on_plane = (rng.permutation(count) < round(part * count) for part in (share, flat))
    world = rng.uniform((-3, -2, 4), (3, 2, 10), (count, 3))
    world[on_plane, 2] = 6 + 0.3 * world[on_plane, 0]
    rotation, shift = rotation_about(rng.normal(0, 0.07, 3)), rng.normal(size=3)
    translation = baseline * shift / np.linalg.norm(shift)
    views = world, world @ rotation.T + translation
    points0, points1 = (pinhole(view) + rng.normal(0, noise, (count, 2)) for view in views)
    points1[~right] = rng.uniform(0, (1600, 1080), (count, 2))[~right]
    return PoseScene(points0, points1, world, right, rotation, translation)


def rotation_error(found: np.ndarray, true: np.ndarray) -> float:
    """In degrees. The arccosine of the trace alone would lose small angles to rounding."""
    turn = np.asarray(found, np.float64) @ true.T
    return float(np.degrees(np.arctan2(np.linalg.norm(turn - turn.T) / 2**0.5, np.trace(turn) - 1)))


def pose_error(found: tuple, rotation: np.ndarray, translation: np.ndarray) -> float:
    """The larger of the rotation's error and the direction's, in degrees; 180 without a pose."""
    if found[0] is None or not (shift := np.asarray(found[1], np.float64)).any():
        return 180.0
    direction = np.degrees(np.arctan2(np.linalg.norm(np.cross(shift, translation)), shift @ translation))
    return max(rotation_error(found[0], rotation), float(direction))


def auc(errors: np.ndarray, limit: float) -> float:
    return float(np.maximum(0, 1 - np.asarray(errors) / limit).mean())
