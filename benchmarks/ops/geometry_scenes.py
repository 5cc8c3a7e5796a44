"""Made-up matches whose geometry is known, and the errors of a matrix on matches, in float64."""

from typing import NamedTuple

import numpy as np

_CAMERA = np.array([[900, 0, 800], [0, 900, 540], [0, 0, 1.0]])


class Scene(NamedTuple):
    points0: np.ndarray
    points1: np.ndarray
    right: np.ndarray
    """Which matches are views of one point."""
    flat: np.ndarray
    """Which are on the plane."""
    exact0: np.ndarray
    """The points' true views, without noise or wrong matches."""
    exact1: np.ndarray

    def error(self, geometry: str, matrix: np.ndarray | None, among: np.ndarray | None = None) -> float:
        """A matrix's mean error on the true views of the right matches."""
        among = self.right if among is None else among
        if matrix is None:
            return np.inf
        return float(ERRORS[geometry](np.asarray(matrix), self.exact0[among], self.exact1[among]).mean())


def scene(
    geometry: str, count: int, share: float, seed: int = 0, *, noise: float = 0.3, flat: float = 0.0
) -> Scene:
    """Two views of random points. `share` of the matches are right; `flat` of those, or all, are on a plane."""
    rng = np.random.default_rng(seed)
    rank = rng.permutation(count)
    right = rank < round(share * count)
    on_plane = right if geometry == "homography" else rank < round(flat * share * count)
    world = rng.uniform((-3, -2, 4), (3, 2, 10), (count, 3))
    world[on_plane, 2] = 6 + 0.3 * world[on_plane, 0]
    skew, shift = np.cross(np.eye(3), rng.normal(0, 0.07, 3)), rng.normal(size=3)
    turn = np.linalg.solve(np.eye(3) - skew, np.eye(3) + skew)
    views = world, world @ turn.T + shift / np.linalg.norm(shift)
    exact = [(view @ _CAMERA.T)[:, :2] / view[:, 2:] for view in views]
    points0, points1 = (points + rng.normal(0, noise, (count, 2)) for points in exact)
    points1[~right] = rng.uniform(exact[1].min(axis=0), exact[1].max(axis=0), (count, 2))[~right]
    return Scene(points0.astype(np.float32), points1.astype(np.float32), right, on_plane, *exact)


def _homogeneous(points: np.ndarray) -> np.ndarray:
    return np.column_stack([points, np.ones(len(points))])


def mapped(homography: np.ndarray, points: np.ndarray) -> np.ndarray:
    moved = _homogeneous(points) @ homography.T
    return moved[:, :2] / moved[:, 2:]


def transfer_errors(homography: np.ndarray, points0: np.ndarray, points1: np.ndarray) -> np.ndarray:
    return np.linalg.norm(mapped(homography, points0) - points1, axis=1)


def sampson_errors(fundamental: np.ndarray, points0: np.ndarray, points1: np.ndarray) -> np.ndarray:
    p, q = _homogeneous(points0), _homogeneous(points1)
    in_second, in_first = p @ fundamental.T, q @ fundamental
    slope = np.linalg.norm(np.hstack([in_first[:, :2], in_second[:, :2]]), axis=1)
    return np.abs((in_second * q).sum(axis=1)) / slope


ERRORS = {"homography": transfer_errors, "fundamental": sampson_errors}
