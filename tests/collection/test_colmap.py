"""What COLMAP makes of our databases. It runs in another process, since its zlib clashes with Pillow's."""

import json
import shutil
import subprocess
import sys
import textwrap
from importlib.util import find_spec

import numpy as np
import pytest
from PIL import ExifTags, Image

import tensight as ts
from support import albums, processes
from tensight.collection.colmap import PAIR_TABLES, PHOTO_TABLES

pytestmark = pytest.mark.skipif(find_spec("pycolmap") is None, reason="pycolmap is not installed")

MAPPER = """
    import json, pycolmap
    options = pycolmap.IncrementalPipelineOptions(random_seed=0, num_threads=1)
    model = pycolmap.incremental_mapping({out!r} + "/database.db", {photos!r}, {out!r}, options)[0]
    centres = {{image.name: image.projection_center().tolist() for image in model.images.values()}}
    print(json.dumps([centres, model.num_points3D(), model.compute_mean_reprojection_error()]))
"""


def centre_error(found, true):
    """The mean, after the best similarity."""
    found, true = found - found.mean(0), true - true.mean(0)
    u, s, vh = np.linalg.svd(true.T @ found)
    assert np.linalg.det(u @ vh) > 0
    return np.linalg.norm(found @ (u @ vh).T * s.sum() / (found**2).sum() - true, axis=1).mean()


@pytest.mark.exhaustive
def test_the_mapper_reconstructs_the_fountain_with_some_photos_turned(shared_data, tmp_path, out):
    photos = shutil.copytree(
        shared_data / "fountain" / "images", tmp_path / "photos", copy_function=shutil.copyfile
    )
    for number, orientation, turn in ((1, 6, 90), (4, 8, 270), (5, 3, 180), (9, 6, 90)):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        path = photos / f"{number:04}.jpg"
        Image.open(path).rotate(turn, expand=True).save(path, exif=exif, quality=100, subsampling=0)
    ts.collect(photos, out, max_keypoints=8949, device="cpu")
    centres, points, error = json.loads(processes.run(MAPPER.format(out=str(out), photos=str(photos))))
    true = json.loads((shared_data / "fountain" / "cameras.json").read_text())
    assert centres.keys() == true.keys()
    metres = centre_error(
        np.array(list(centres.values())), np.array([true[name]["centre"] for name in centres])
    )
    print(f"{points} points, {error:.3f} px, {metres * 1000:.2f} mm")
    assert points >= 9000
    assert error < 0.35
    assert metres < 0.007
    assert ts.collect(photos, out, max_keypoints=8949, device="cpu").seconds == {}


def test_colmap_has_our_tables_and_reads_our_rows(photos, out, tmp_path):
    ts.collect(photos, out, device="cpu")
    program = f"""
        import json, pycolmap
        pycolmap.Database.open({str(tmp_path / "database.db")!r}).close()
        with pycolmap.Database.open({str(out / "database.db")!r}) as db:
            pair = db.read_two_view_geometry(1, 2)
            print(json.dumps([int(pair.config), pair.F.tolist(), pair.inlier_matches.tolist(), db.num_frames()]))
    """
    config, matrix, inliers, frames = json.loads(processes.run(program))
    for table in PHOTO_TABLES | PAIR_TABLES:
        sql = f"SELECT name, type, [notnull], pk FROM pragma_table_info('{table}')"
        assert albums.query(out, sql) == albums.query(tmp_path, sql)
    assert (config, inliers, frames) == (6, albums.pairs(out)["0.png", "1.png"].tolist(), 4)
    stored = albums.query(out, "SELECT F FROM two_view_geometries ORDER BY pair_id")[0][0]
    assert np.frombuffer(stored).reshape(3, 3).tolist() == matrix


READ_PRIOR = """
    import pycolmap
    opened = pycolmap.Database if pycolmap.__version__ < "3.13" else pycolmap.Database.open
    db = opened({database!r})
    prior = db.read_pose_prior(1) if pycolmap.__version__ < "4" else db.read_all_pose_priors()[0]
    print(prior.position.tolist(), len(db.read_two_view_geometry(1, 2).inlier_matches) > 100)
    db.close()
"""


@pytest.mark.parametrize(
    "version", [None, *(pytest.param(v, marks=pytest.mark.exhaustive) for v in ("3.11.1", "3.13.0"))]
)
def test_each_version_reads_the_database_and_a_later_run_continues(version, photos, out, tmp_path):
    """COLMAP 4 converts the table of priors as it opens the database."""
    (photos / "0.png").unlink(), albums.with_gps(photos / "0.jpg", 0, 36)
    ts.collect(photos, out, device="cpu")
    program = textwrap.dedent(READ_PRIOR.format(database=str(out / "database.db")))
    if version and sys.version_info >= (3, 13):
        pytest.skip("the old releases of pycolmap have no wheels for this Python")
    if version:
        pip = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-deps",
            "--no-compile",
            "--target",
            tmp_path,
        ]
        subprocess.run([*pip, f"pycolmap=={version}"], check=True)
        program = f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n{program}"
    assert processes.run(program) == "[-33.51, -70.25, -12.5] True"
    before = albums.query(out, "SELECT position, coordinate_system, position_covariance FROM pose_priors")
    (photos / "0.jpg").rename(tmp_path / "0.jpg"), albums.with_gps(photos / "9.jpg", 2, 0)
    assert ts.collect(photos, out, device="cpu").extracted == 1
    (tmp_path / "0.jpg").rename(photos / "0.jpg")
    for ratio in (None, 0.7):
        assert ts.collect(photos, out, ratio=ratio, device="cpu").extracted == 0
        after = albums.query(out, "SELECT position, coordinate_system, position_covariance FROM pose_priors")
        assert len(after) == 2
        assert before[0] in after
