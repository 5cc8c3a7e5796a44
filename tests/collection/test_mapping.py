"""`map`: from photos to a reconstruction, without replacing anyone's files."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tensight as ts
from examples.localise import localise
from tensight.cli import main
from tensight.collection import mapping, pycolmap_process

needs_pycolmap = pytest.mark.skipif(find_spec("pycolmap") is None, reason="pycolmap is not installed")


@pytest.fixture
def fountain(shared_data, tmp_path):
    """Four photos, as WebP, whose colours COLMAP could not read."""
    (photos := tmp_path / "fountain").mkdir()
    for number in (3, 4, 6, 7):
        Image.open(shared_data / "fountain" / "images" / f"{number:04}.jpg").save(
            photos / f"{number}.webp", method=0
        )
    return photos


def collect(photos, out, **options):
    return ts.collect(photos, out, **{"max_keypoints": 1500, "device": "cpu", "map": True} | options)


@needs_pycolmap
def test_the_command_maps_and_a_new_photo_is_localised(fountain, out, shared_data, capsys):
    Image.effect_noise((99, 99), 50).save(fountain / "noise.png")
    command = [
        "collect",
        str(fountain),
        "-o",
        str(out),
        "--map",
        "--max-keypoints",
        "1500",
        "--device",
        "cpu",
    ]
    assert main(command) == 0
    assert "4 of 5 photos" in capsys.readouterr().out
    assert main([*command, "--json"]) == 0
    again = json.loads(capsys.readouterr().out)
    assert (again["seconds"], again["reconstruction"]["unregistered"]) == ({}, ["noise.png"])

    collection = ts.collection.open(out)
    model = collection.reconstruction()
    photo, keypoints = model.photos["4.webp"], np.asarray(collection.features("4.webp", "cpu").keypoints)
    seen = photo.point_indices[is_seen := photo.point_indices >= 0]
    projected = photo.camera.project(model.points[seen] @ photo.rotation.T + photo.translation)
    assert len(seen) > 200
    assert abs(np.mean(projected - keypoints[is_seen], 0)).max() < 0.05
    x, y = np.rint(keypoints[is_seen]).astype(int).T
    assert (
        np.median(abs(np.asarray(Image.open(fountain / "4.webp"))[y, x] - model.colours[seen].astype(int)))
        < 10
    )
    header, _, vertices = (out / "points.ply").read_bytes().partition(b"end_header\n")
    assert f"element vertex {len(model.points)}\n".encode() in header
    np.testing.assert_array_equal(np.frombuffer(vertices, "u1").reshape(-1, 15)[:, 12:], model.colours)
    assert (np.asarray(Image.open(out / "reconstruction.png")) == (220, 30, 30)).all(-1).sum() > 100

    pose, _ = localise(out, shared_data / "fountain" / "images" / "0005.jpg")
    true = json.loads((shared_data / "fountain" / "cameras.json").read_text())
    centres = [-pose.rotation.T @ pose.translation, *(model.photos[f"{n}.webp"].centre for n in (4, 6))]
    found, expected = (
        np.linalg.norm(np.subtract(a, b)) / np.linalg.norm(np.subtract(b, c))
        for a, b, c in (centres, [true[f"{n:04}.jpg"]["centre"] for n in (5, 4, 6)])
    )
    assert found == pytest.approx(expected, abs=0.01)

    (fountain / "3.webp").replace(fountain / "4.webp")
    collect(fountain, out, map=False)
    with pytest.raises(ValueError, match="have changed since"):
        collection.reconstruction()


@needs_pycolmap
@pytest.mark.exhaustive
def test_a_run_that_stops_while_it_replaces_its_model_continues(fountain, out, monkeypatch):
    collect(fountain, out)
    replace = Path.replace

    def stop_at_the_points(path, target):
        if path.name == "points.ply":
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", stop_at_the_points)
        with pytest.raises(KeyboardInterrupt):
            collect(fountain, out, map="global")
    summary = collect(fountain, out, map="global")
    assert (summary.seconds.keys(), summary.reconstruction.registered) == ({"map"}, 4)
    assert f"vertex {summary.reconstruction.points}\n".encode() in (out / "points.ply").read_bytes()
    (out / "sparse" / "0" / "cameras.bin").write_bytes(b"adjusted by the user")
    with pytest.raises(FileExistsError, match=r"cameras\.bin was not written by tensight, or was changed"):
        collect(fountain, out)
    shutil.rmtree(out / "sparse")
    assert collect(fountain, out).reconstruction.registered == 4


@pytest.mark.parametrize("name", ["sparse/0/images.bin", "points.ply", "reconstruction.png"])
def test_another_s_model_is_refused_before_any_work(photos, out, name, monkeypatch):
    monkeypatch.setattr(pycolmap_process, "is_installed", lambda: True)
    (out / name).parent.mkdir(parents=True), (out / name).write_text("theirs")
    with pytest.raises(FileExistsError, match="was not written by tensight"):
        collect(photos, out)
    assert [path.read_text() for path in out.rglob("*") if path.is_file()] == ["theirs"]


def test_a_missing_extra_is_reported_before_any_work(photos, out, monkeypatch):
    monkeypatch.setattr(mapping.pycolmap_process, "find_spec", lambda name: None)
    with pytest.raises(ModuleNotFoundError, match="`colmap` extra"):
        collect(photos, out)
    assert not out.exists()


@needs_pycolmap
def test_photos_without_depth_give_no_model_and_keep_their_database(photos, out):
    for name in ("1.png", "2.png", "3.png"):
        Image.effect_noise((99, 99), 50).save(photos / name)
    with pytest.raises(RuntimeError, match="found no model"):
        collect(photos, out)
    assert {path.name for path in out.iterdir()} <= {"database.db", ".tensight.lock"}
    assert collect(photos, out, map=False).seconds == {}


@needs_pycolmap
@pytest.mark.exhaustive
def test_photos_from_unknown_cameras_suit_the_global_mapper(shared_data, out):
    """COLMAP's own database gives 1,360 points."""
    assert (
        ts.collect(shared_data / "sacre_coeur", out, map="global", device="cpu").reconstruction.points >= 1360
    )
