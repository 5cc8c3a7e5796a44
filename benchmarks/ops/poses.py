"""Rows for relative and absolute pose, beside PoseLib with its defaults, on the same SIFT matches.

Relative poses are of photos up to four apart. For an absolute pose, a photo's keypoints are matched to the points that
the two photos before it triangulate under their true cameras.
"""

import json
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

import tensight as ts
from benchmarks.ops.pose_scenes import auc, pose_error, rotation_error
from benchmarks.ops.quality import data_folder
from benchmarks.row import Contest, Contestant, Device, Row, Target, require

TARGETS = {"cpu": Target(4, 15), "cuda": Target(200, 1000)}
AUC_TARGETS = {
    ("castle", 1): (0.385, 0.5), ("castle", 5): (0.692, 0.8),
    ("fountain", 1): (0.922, 0.95), ("fountain", 5): (0.976, 0.99),
}  # fmt: skip
ABSOLUTE_COPIES = 16  # of the 17 problems, in a batch


class Problem(NamedTuple):
    points: tuple[np.ndarray, np.ndarray]
    matrices: tuple[np.ndarray, ...]
    """Each camera's K."""
    rotation: np.ndarray
    translation: np.ndarray


def rows(device: Device) -> Iterator[Row]:
    name, target = str(device), TARGETS.get(device.kind)
    for kind in "relative", "absolute":
        for is_batch in False, True:
            yield Row(
                f"{kind} pose, castle, {'in a batch' if is_batch else 'in turn'}",
                partial(_timed, kind, is_batch, name),
                target=target if is_batch == (device.kind != "cpu") else None,
            )
    for (scene, limit), (must, goal) in AUC_TARGETS.items():
        yield Row(
            f"relative pose, {scene}: AUC at {limit} degrees",
            partial(_accuracy, scene, limit, name),
            target=Target(must, goal, absolute=True),
            unit="fraction",
        )


def true_cameras(scene: str) -> dict[Any, tuple[np.ndarray, ...]]:
    """Each photo's path, in order, with its K, R and t."""
    cameras = json.loads(((folder := data_folder(scene)) / "cameras.json").read_text())
    keys = "K", "R_cam_from_world", "t"
    return {
        folder / "images" / name: tuple(np.array(cameras[name][key]) for key in keys)
        for name in sorted(cameras)
    }


@cache
def _features(scene: str) -> list[Any]:
    return [ts.vision.extract(path, device="cpu") for path in true_cameras(scene)]


def _matched(scene: str, *photos: int) -> np.ndarray:
    first, second = (_features(scene)[n].descriptors for n in photos)
    return np.asarray(ts.match(first, second, ratio=0.8, mutual=True).indices).T


def _keypoints(scene: str, photo: int) -> np.ndarray:
    return np.asarray(_features(scene)[photo].keypoints)


@cache
def relative_problems(scene: str) -> list[Problem]:
    cameras, problems = list(true_cameras(scene).values()), []
    for a, (k0, r0, t0) in enumerate(cameras):
        for b, (k1, r1, t1) in list(enumerate(cameras))[a + 1 : a + 5]:
            first, second = _matched(scene, a, b)
            points = _keypoints(scene, a)[first], _keypoints(scene, b)[second]
            problems.append(Problem(points, (k0, k1), r1 @ r0.T, t1 - r1 @ r0.T @ t0))
    return problems


@cache
def absolute_problems(scene: str) -> list[Problem]:
    cameras, problems = list(true_cameras(scene).values()), []
    for query, (matrix, rotation, translation) in list(enumerate(cameras))[2:]:
        a, b = query - 2, query - 1
        first, second = _matched(scene, a, b)
        matrices, rotations, translations = zip(cameras[a], cameras[b], strict=True)
        pixels = _keypoints(scene, a)[first], _keypoints(scene, b)[second]
        found = ts.vision.triangulate(pixels, rotations, translations, matrices)
        world = np.full((len(_keypoints(scene, b)), 3), np.nan)
        world[second] = np.where((found.in_front & (found.errors < 2))[:, None], found.points, np.nan)
        known, seen = _matched(scene, b, query)
        has_point = np.isfinite(world[known, 0])
        points = _keypoints(scene, query)[seen[has_point]], world[known[has_point]]
        problems.append(Problem(points, (matrix,), rotation, translation))
    return problems


def poselib_solver(problems: list[Problem]) -> Callable[[], list[tuple]]:
    import poselib

    def camera(matrix: np.ndarray) -> dict[str, Any]:
        return {
            "model": "PINHOLE",
            "width": 1024,
            "height": 682,
            "params": matrix.ravel()[[0, 4, 2, 5]].tolist(),
        }

    is_relative = len(problems[0].matrices) == 2
    solve = poselib.estimate_relative_pose if is_relative else poselib.estimate_absolute_pose
    options = {"max_epipolar_error": 1.0, "max_reproj_error": 4.0}
    inputs = [(*(np.float64(x) for x in each.points), *map(camera, each.matrices)) for each in problems]
    return lambda: [(pose.R, pose.t) for pose, _ in (solve(*args, options, {}) for args in inputs)]


def our_solver(problems: list[Problem], device: str, is_batch: bool = False) -> Callable[[], list[tuple]]:
    """NumPy's arrays go in and come out, so a GPU's time includes the copies."""
    name = f"find_{'relative' if len(problems[0].matrices) == 2 else 'absolute'}_pose"
    counts = np.int32([len(each.points[0]) for each in problems])
    padded = [
        np.stack(
            [np.pad(each.points[n], [(0, counts.max() - len(each.points[n])), (0, 0)]) for each in problems]
        )
        for n in range(2)
    ]
    matrices = np.swapaxes([each.matrices for each in problems], 0, 1)

    def solve() -> list[tuple]:
        with ts.on(device):
            if is_batch:
                return list(
                    zip(*getattr(ts.vision, f"{name}_padded")(*padded, *matrices, counts)[:2], strict=True)
                )
            return [getattr(ts.vision, name)(*each.points, *each.matrices) for each in problems]

    return solve


def errors(problems: list[Problem], poses: list[tuple]) -> np.ndarray:
    return np.array([pose_error(pose, *each[2:]) for each, pose in zip(problems, poses, strict=True)])


def _check(problems: list[Problem], poses: list[tuple]) -> str:
    if len(problems[0].matrices) == 2:
        areas = [auc(errors(problems, poses), limit) for limit in (1, 5)]
        require(areas[1] > 0.65, summary := f"AUC {areas[0]:.3f} at 1 degree, {areas[1]:.3f} at 5")
        return summary
    require(all(pose[0] is not None for pose in poses), "a photo has no pose")
    both = list(zip(problems, poses, strict=True))
    metres = np.median(
        [np.linalg.norm(pose[0].T @ pose[1] - each.rotation.T @ each.translation) for each, pose in both]
    )
    degrees = np.median([rotation_error(pose[0], each.rotation) for each, pose in both])
    require(metres < 0.2, summary := f"median error {1000 * metres:.0f} mm, {degrees:.3f} degrees")
    return summary


def _timed(kind: str, is_batch: bool, device: str) -> Contest:
    if kind == "relative":
        problems = relative_problems("castle")
    else:
        problems = absolute_problems("castle") * (ABSOLUTE_COPIES if is_batch else 1)
    check = partial(_check, problems)
    peers = {"PoseLib": lambda: Contestant(poselib_solver(problems), check)}
    return Contest(Contestant(our_solver(problems, device, is_batch), check), peers)


def _accuracy(scene: str, limit: float, device: str) -> Contest:
    problems = relative_problems(scene)

    def contestant(solve: Callable[[], list[tuple]]) -> Contestant:
        return Contestant(lambda: auc(errors(problems, solve()), limit))

    return Contest(
        contestant(our_solver(problems, device)), {"PoseLib": lambda: contestant(poselib_solver(problems))}
    )
