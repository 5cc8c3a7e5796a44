"""Poses on photographs whose cameras are known."""

from pathlib import Path

import numpy as np
import pytest

import tensight as ts
from benchmarks.ops import poses
from benchmarks.ops.pose_scenes import auc
from examples import visual_odometry

pytestmark = pytest.mark.usefixtures("shared_data")


@pytest.mark.parametrize("scene", ["fountain", pytest.param("castle", marks=pytest.mark.exhaustive)])
def test_relative_poses_are_as_accurate_as_poselib_s(scene):
    problems = poses.relative_problems(scene)
    errors = poses.errors(problems, poses.our_solver(problems, "cpu")())
    for limit in 1, 5:
        assert auc(errors, limit) >= poses.AUC_TARGETS[scene, limit][0]


def test_the_visual_odometry_follows_the_fountain_s_path_to_a_centimetre():
    cameras = poses.true_cameras("fountain")
    matrices, rotations, translations = zip(*cameras.values(), strict=True)
    found = visual_odometry.odometry(cameras, matrices[0], device="cpu")
    path, truth = (
        np.array([-r.T @ t for r, t in each]) for each in (found, zip(rotations, translations, strict=True))
    )
    fit = ts.vision.find_rigid(path, truth, threshold=0.2, scale=True)
    assert np.linalg.norm(fit.scale * path @ fit.rotation.T + fit.translation - truth, axis=1).max() < 0.01
    assert len(Path(visual_odometry.__file__).read_text("utf-8").splitlines()) < 80
