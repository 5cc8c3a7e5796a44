import json

import click
import numpy as np
import pytest
from skimage import data

from benchmarks.ops.photos import sample_path
from tensight.cli import main, pose
from tensight.cli.matching import Photo, Stopwatch, match_photos
from tensight.vision import Camera

LEFT, RIGHT, _ = data.stereo_motorcycle()


def estimated(first, second, *cameras):
    result = match_photos((Photo("a", first), Photo("b", second)), "cpu", Stopwatch())
    return pose.estimate(result, pose.parse(cameras), 0)


def test_a_stereo_pair_s_pose_is_a_step_to_the_side():
    found = estimated(LEFT, RIGHT, "995,311.2,254.9", "995,342.3,254.9")
    summary = json.loads(json.dumps(pose.summary(found)))
    np.testing.assert_allclose(summary["rotation"], np.eye(3), atol=0.005)
    np.testing.assert_allclose(summary["translation"], [-1, 0, 0], atol=0.03)
    heading, *rows = pose.describe(found)
    assert heading.startswith(f"{summary['inliers']:,} inliers; B is turned 0.")
    np.testing.assert_allclose(np.loadtxt(rows), np.column_stack(found[:2]), atol=1e-6)


def test_it_says_when_the_camera_did_not_move_and_when_there_is_no_pose():
    assert "only turned" in pose.describe(estimated(LEFT[:200], LEFT[:200], "995"))[-1]
    found = estimated(LEFT[:200], data.camera(), "995")
    assert (pose.summary(found), pose.describe(found)[0][:7]) == (None, "No pose")


@pytest.mark.parametrize(
    ("text", "model", "params"),
    [
        ("500", "SIMPLE_PINHOLE", [500, 319.5, 239.5]),
        ("500,510,320,240", "PINHOLE", [500, 510, 320, 240]),
        ("simple_radial:500,320,240,-0.1", "SIMPLE_RADIAL", [500, 320, 240, -0.1]),
    ],
)
def test_one_camera_serves_both_photos(text, model, params):
    assert [each.camera(640, 480) for each in pose.parse([text])] == [Camera(model, 640, 480, params)] * 2


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["500,320"], "expected F, or"),
        (["wide"], "expected F, or"),
        (["-500"], "focal length must be positive"),
        (["RADIAL:500,320,240"], "RADIAL has 5 params"),
        (["500"] * 3, "once for both photos"),
    ],
)
def test_bad_intrinsics_are_named(texts, message):
    with pytest.raises(click.BadParameter, match=message):
        pose.parse(texts)


@pytest.mark.parametrize(
    ("text", "message"), [("35", "not millimetres"), ("995,2000,100", "outside photo B, which is 741 x 200")]
)
def test_intrinsics_that_cannot_be_the_photo_s_are_refused(text, message):
    with pytest.raises(click.BadParameter, match=message):
        estimated(LEFT[:200], LEFT[:200], "995", text)


def test_the_match_command_prints_and_saves_the_pose(capsys, tmp_path):
    photos = [str(sample_path(f"motorcycle_{side}.png")) for side in ("left", "right")]
    command = [
        "match",
        *photos,
        "--device",
        "cpu",
        "--camera",
        "995,311.2,254.9",
        "--camera",
        "995,342.3,254.9",
    ]
    assert main([*command, "--json", f"-o{tmp_path}/out.npz"]) == 0
    printed = json.loads(capsys.readouterr().out)["pose"]
    assert printed["translation"][0] < -0.99
    with np.load(tmp_path / "out.npz") as saved:
        for name in "rotation", "translation":
            assert (saved[name].tolist(), saved[name].dtype) == (printed[name], np.float64)
        assert saved["pose_inliers"].sum() == printed["inliers"]
    assert main(command) == 0
    assert "\nPose  " in capsys.readouterr().out
