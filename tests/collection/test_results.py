"""The stored geometry, and reading a collection from Python."""

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

import tensight as ts
from support import albums
from support.albums import STEP, query
from tensight.collection.blocks import PairBlock
from tensight.collection.colmap import Configuration
from tensight.collection.pair_rows import verified_rows
from tensight.collection.settings import Settings
from tensight.collection.verification import MatchLists
from tensight.vision import Camera

PINHOLE = Camera("SIMPLE_PINHOLE", 1000, 800, [900, 500, 400])
FISHEYE = Camera("OPENCV_FISHEYE", 1000, 800, [300, 300, 500, 400, 0.02, -0.01, 0, 0])
TURN, SHIFT = Rotation.from_rotvec([0.05, -0.2, 0.1]), np.array([0.8, 0, 0.6])
# The camera, whether it is known, the scene's half width and its depth, and how far the camera moves.
SCENES = {
    Configuration.UNCALIBRATED: (PINHOLE, False, 2, 3, 1),
    Configuration.PLANAR_OR_PANORAMIC: (PINHOLE, False, 2, 0, 1),
    Configuration.CALIBRATED: (FISHEYE, True, 12, 3, 1),
    Configuration.PLANAR: (PINHOLE, True, 2, 0, 1),
    Configuration.PANORAMIC: (PINHOLE, True, 2, 3, 0),
}


@pytest.mark.slow_in_software
@pytest.mark.parametrize("is_swapped", [False, True])
def test_each_kind_of_pair_gets_its_geometry(device, is_swapped):
    rng, views, cameras = np.random.default_rng(0), [], []
    for camera, is_known, side, depth, distance in SCENES.values():
        scene = rng.uniform((-side, -side, 5), (side, side, 5 + depth), (300, 3))
        views += [camera.project(scene), camera.project(TURN.apply(scene) + distance * SHIFT)]
        cameras += [camera if is_known else None] * 2
    noisy = [np.float32(x + rng.normal(0, 0.3, x.shape)) for x in views]
    for points in noisy:  # some matches are a little off, and some are wrong
        points[:40] += 2
        points[40:70] = rng.uniform(0, 800, (30, 2))
    noisy[1][:40, 1] += 3
    pairs = np.arange(1, 11).reshape(5, 2)[:, :: -1 if is_swapped else 1]
    block = PairBlock(pairs, np.arange(1, 11), noisy, noisy, [(1000, 800)] * 10, cameras).packed()
    lists = np.tile(np.arange(512, dtype="i4")[:, None], (5, 1, 2)), np.full(5, 300, "i4")
    points, *matches = (ts.asarray(x, device=device) for x in (block.points, *lists))
    (*rows,) = verified_rows(
        block, points, MatchLists(*matches), Settings("sift", None, False, 3200, 512, 0.8, 4.0, 0)
    )
    assert [row.configuration for row in rows] == list(SCENES)
    assert all(225 <= len(row.inliers) // 8 <= 275 for row in rows)
    first, second = (np.c_[x, np.ones(300)] for x in views[:2])
    lines = first @ np.frombuffer(rows[0].fundamental).reshape(3, 3).T
    assert np.median(abs((lines * second).sum(1)) / np.hypot(*lines.T[:2])) < 0.15
    moved = np.c_[views[2], np.ones(300)] @ np.frombuffer(rows[1].homography).reshape(3, 3).T
    np.testing.assert_allclose(moved[:, :2] / moved[:, 2:], views[3], atol=1)
    for row, distance in (rows[2], 1), (rows[4], 0):
        assert (
            Rotation.from_quat(np.frombuffer(row.rotation), scalar_first=True) * TURN.inv()
        ).magnitude() < 0.005
        np.testing.assert_allclose(np.frombuffer(row.translation), distance * SHIFT, atol=0.02)
    expected = np.cross(SHIFT, TURN.as_matrix().T).T
    np.testing.assert_allclose(np.frombuffer(rows[2].essential).reshape(3, 3), expected, atol=0.02)


def test_a_known_camera_is_stored_and_photos_that_are_not_its_own_are_skipped(photos, out):
    Image.new("L", (900, 700)).save(photos / "other.png")
    summary = ts.collect(photos, out, camera_model="pinhole", camera_params="300, 310, 120, 90", device="cpu")
    assert [name for name, reason in summary.skipped if "principal point" in reason] == ["other.png"]
    assert query(out, "SELECT model, prior_focal_length FROM cameras") == [(1, 1)]
    assert ts.collection.open(out).camera("2.png") == Camera("PINHOLE", 240, 180, [300, 310, 119.5, 89.5])
    assert query(out, "SELECT count(E), count(qvec) FROM two_view_geometries") == [(6, 6)]
    assert ts.collect(
        photos, out, camera_model="PINHOLE", camera_params=(300, 310, 120, 90), device="cpu"
    ).seconds.keys() == {"extract"}
    for wrong, message in (
        ({"camera_model": "x"}, "must be one of"),
        ({"camera_params": "1,2"}, "has 4 params"),
    ):
        with pytest.raises(ValueError, match=message):
            ts.collect(photos, out, **wrong)


def test_stored_features_and_matches_have_the_forms_of_vision(photos, out):
    ts.collect(photos, out, device="cpu")
    collection = ts.collection.open(out)
    assert collection.names == ["0.png", "1.png", "2.png", "3.png"]
    stored, fresh = collection.features("0.png", "cpu"), ts.vision.extract(photos / "0.png", device="cpu")
    np.testing.assert_allclose(stored.keypoints, fresh.keypoints, atol=1e-4)
    assert ts.vision.match_features(stored, fresh).inliers.sum() > 0.95 * len(fresh.scores)
    for names, step in (("0.png", "1.png"), STEP), (("1.png", "0.png"), -STEP):
        matches = collection.matches(*names)
        assert matches.inliers.sum() == collection.pairs()["0.png", "1.png"]
        np.testing.assert_allclose(np.median(matches.points0 - matches.points1, 0), [step, 0], atol=0.01)
        np.testing.assert_array_equal(matches.keypoints1[matches.indices[:, 1]], matches.points1)
        lines = np.c_[matches.points0, np.ones(len(matches.inliers))] @ matches.model.T
        assert (
            np.median(abs((lines[:, :2] * matches.points1).sum(1) + lines[:, 2]) / np.hypot(*lines.T[:2]))
            < 0.05
        )
    with pytest.raises(KeyError, match=r"no photo '9\.png'"):
        collection.features("9.png")
    with pytest.raises(FileNotFoundError, match="run collect with --map"):
        collection.reconstruction()
    with pytest.raises(FileNotFoundError, match=r"database\.db"):
        ts.collection.open(photos)


def test_a_function_is_an_extractor_and_a_changed_one_starts_again(photos, out):
    filters = np.random.default_rng(0).standard_normal((16, 3, 7, 7), np.float32)

    def network(image):
        maps = ts.conv2d(image - 0.5, filters, padding=3)
        return abs(maps[0]), maps

    def collect():
        summary = ts.collect(photos, out, extractor=network, device="cpu")
        return summary.extracted, summary.verified

    assert [collect(), collect()] == [(4, 6), (0, 6)]
    stored = ts.collection.open(out).features("0.png", "cpu")
    assert (
        ts.vision.match_features(
            stored, ts.vision.extract(photos / "1.png", network, device="cpu")
        ).inliers.sum()
        > 50
    )
    filters[0] *= 2
    assert collect() == (4, 6)


def test_functions_that_agree_on_the_test_image_each_do_their_own_run(photos, tmp_path):
    def marking(x, y):
        def network(image):
            scores = np.zeros(image.shape[1:], np.float32)
            scores[y, x] = scores.shape == albums.SIZE[::-1]
            return scores, np.ones((4, 1, 1), np.float32)

        return network

    for x, y in (20, 10), (50, 30):
        ts.collect(photos, out := tmp_path / str(x), extractor=marking(x, y), device="cpu")
        assert ts.collection.open(out).features("0.png", "cpu").keypoints.tolist() == [[x, y]]


def test_what_the_user_added_outlives_a_photo_s_absence(photos, out):
    ts.collect(photos, out, max_keypoints=50, cameras="separate", device="cpu")
    for addition in (
        "INSERT INTO pose_priors VALUES (2, zeroblob(24), 1, zeroblob(72))",
        "CREATE TABLE labels (image_id INTEGER REFERENCES images ON DELETE CASCADE, label TEXT)",
        "INSERT INTO labels VALUES (2, 'door')",
        "INSERT INTO cameras VALUES (77, 0, 9, 9, zeroblob(24), 1)",
        "UPDATE cameras SET prior_focal_length = 1 WHERE camera_id = 4",
    ):
        query(out, addition)
    before = albums.contents(out)
    (photos / "1.png").rename(photos.parent / "1.png")
    ts.collect(photos, out, max_keypoints=50, cameras="separate", device="cpu")
    assert query(out, "SELECT * FROM pose_priors") == []
    (photos.parent / "1.png").rename(photos / "1.png")
    ts.collect(photos, out, max_keypoints=50, cameras="single", device="cpu")
    after = albums.contents(out)
    assert all(after[table] == before[table] for table in ("pose_priors", "labels"))
    assert query(out, "SELECT camera_id FROM cameras") == [(1,), (4,), (77,)]


def test_an_open_collection_follows_later_runs(photos, out):
    ts.collect(photos, out, max_keypoints=200, device="cpu")
    collection = ts.collection.open(out)
    albums.view(4).save(photos / "4.png")
    query(out, "DELETE FROM cameras")
    assert ts.collect(photos, out, max_keypoints=200, contrast=0.03, device="cpu").photos == 5
    assert ("3.png", "4.png") in collection.pairs()
    assert collection.camera("0.png").width == 240
    assert [path.name for path in out.glob("*.db")] == ["database.db"]
    with pytest.raises(ValueError, match=r"principal point.*results are kept in"):
        ts.collect(photos, out, camera_params="300,900,900,0", device="cpu")
    ts.collect(photos, out, max_keypoints=100, device="cpu")
    with pytest.raises(ValueError, match="open it again"):
        collection.features("0.png")
