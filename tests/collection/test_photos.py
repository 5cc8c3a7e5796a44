"""Photos as cameras, drones and editors write them."""

import shutil
from importlib.util import find_spec
from unittest import mock

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageDraw
from PIL.TiffImagePlugin import IFDRational
from skimage import data

import tensight as ts
from support import albums, processes
from support.albums import query, view, with_gps
from tensight.backends import get_device
from tensight.collection import extraction, runners
from tensight.collection.cameras import guess_camera
from tensight.collection.folder import PhotoBytes
from tensight.collection.pictures import decoding_bytes
from tensight.collection.settings import Settings

Tag = ExifTags.Base
SETTINGS = Settings("sift", None, False, 3200, 8192, 0.8, 4.0, 0)


def collect(*args, **options):
    return ts.collect(*args, device="cpu", **options)


@pytest.mark.parametrize(("gain", "offset", "dtype"), [(16, 0, "u2"), (4, 29000, "u2"), (0.01, 280, "f4")])
def test_deep_photos_with_hot_pixels_match_as_well_as_plain_ones(tmp_path, out, gain, offset, dtype):
    (photos := tmp_path / "photos").mkdir()
    for number in (0, 1):
        (grey := view(number).convert("L")).save(photos / f"plain{number}.png")
        deep = (np.asarray(grey, np.float64) * gain + offset).astype(dtype)
        deep[number::50, ::70] = 65535
        tifffile.imwrite(photos / f"deep{number}.tif", deep)
    collect(photos, out)
    found = albums.pairs(out)
    assert len(found["deep0.tif", "deep1.tif"]) > 0.85 * len(found["plain0.png", "plain1.png"])
    matches = ts.vision.match_images(photos / "deep0.tif", photos / "deep1.tif", device="cpu")
    assert matches.inliers.sum() > 0.8 * len(found["plain0.png", "plain1.png"])


def test_a_dark_photo_matches_as_well_as_a_bright_one(photos, out):
    view(1).point(lambda level: round(level / 10)).save(photos / "dark.png")
    collect(photos, out)
    found = albums.pairs(out)
    assert len(found["0.png", "dark.png"]) > 0.7 * len(found["0.png", "1.png"])


def test_less_usual_formats_are_collected(photos, out):
    view(0).save(photos / "a.mpo", save_all=True, append_images=[view(9)])
    view(0).convert("1", dither=None).save(photos / "b.pbm"), view(0).save(photos / "c.avif")
    pytest.importorskip("pillow_heif").from_pillow(view(0)).save(photos / "d.HEIC")
    summary = collect(photos, out)
    assert (summary.photos, summary.skipped) == (8, [])
    assert set(summary.unmatched) <= {"b.pbm"}


def test_gps_becomes_priors_and_chooses_pairs(tmp_path, out):
    (photos := tmp_path / "photos").mkdir()
    for number, seconds in enumerate((0, 36, 1, 37)):
        with_gps(photos / f"{number}.jpg", number, seconds)
    view(4).save(photos / "4.jpg")
    summary = collect(photos, out, pairs="spatial", neighbours=1, max_keypoints=50)
    assert set(albums.pairs(out)) == {("0.jpg", "2.jpg"), ("1.jpg", "3.jpg"), ("3.jpg", "4.jpg")}
    assert summary.notes == ["Photos without a position, which were paired by name: 1"]
    rows = query(out, "SELECT image_id, position, coordinate_system FROM pose_priors")
    assert (len(rows), rows[1][::2]) == (4, (2, 0))
    np.testing.assert_allclose(np.frombuffer(rows[1][1]), [-33.51, -70.25, -12.5])
    with pytest.raises(ValueError, match="spatial pairs need positions, but 0"):
        collect(albums.album(tmp_path / "plain", 2), tmp_path / "other", pairs="spatial", max_keypoints=50)


def test_a_database_of_format_1_gains_its_photos_positions(tmp_path, out):
    (photos := tmp_path / "photos").mkdir()
    with_gps(photos / "a.jpg", 0, 5)
    collect(photos, out, max_keypoints=50)
    expected = albums.contents(out)
    for change in (
        "DELETE FROM pose_priors",
        "DROP TABLE tensight_shelved_pose_priors",
        "UPDATE tensight SET format = 1",
    ):
        query(out, change)
    for ratio in (0.5, None):  # the first takes its features from the old one
        assert collect(photos, out, max_keypoints=50, ratio=ratio).extracted == 0
        assert albums.contents(out)["pose_priors"] == expected["pose_priors"]
    assert albums.contents(out) == expected


@pytest.mark.parametrize(
    ("width", "recorded", "per_inch", "edited", "focal"),
    [
        (4000, 4000, 16467, False, 4603), (400, 4000, 16467, True, 460), (400, 400, 16467, False, None),
        (2000, 2000, 6470, False, None), (3000, 3000, 16467, True, None), (6000, 6000, 6470, False, 1809),
    ],
)  # fmt: skip
def test_a_sensor_s_resolution_counts_only_with_the_size_as_taken(width, recorded, per_inch, edited, focal):
    tags = {Tag.FocalLength: 7.1, Tag.FocalPlaneXResolution: per_inch, Tag.ExifImageWidth: recorded}
    tags |= {Tag.DateTimeOriginal: "2020", Tag.DateTime: "2021" if edited else "2020"}
    guess = guess_camera(tags, width, width * 3 // 4, SETTINGS)
    assert (round(guess.focal) if guess.is_known else None) == focal
    del tags[Tag.DateTimeOriginal], tags[Tag.DateTime]  # and then nothing shows that it was not edited
    assert guess_camera(tags, width, width * 3 // 4, SETTINGS).is_known == (recorded != width)


@pytest.mark.skipif(find_spec("pycolmap") is None, reason="pycolmap is not installed")
def test_a_known_sensor_gives_a_prior(tmp_path, out):
    (photos := tmp_path / "photos").mkdir()
    for name, model in (("a", "Canon PowerShot S45"), ("b", "Nonesuch")):
        exif = Image.Exif()
        exif.update({Tag.Make: "Canon", Tag.Model: model})
        exif.get_ifd(ExifTags.IFD.Exif)[Tag.FocalLength] = IFDRational(71, 10)
        view(0).save(photos / f"{name}.jpg", exif=exif)
    collect(photos, out, max_keypoints=50)
    (known, params), (other, _) = query(out, "SELECT prior_focal_length, params FROM cameras")
    assert (known, other, np.frombuffer(params)[0]) == (1, 0, pytest.approx(240, 0.03))


def captioned(photo):
    pen = ImageDraw.Draw(photo := photo.convert("RGB"))
    for place, text, anchor in (
        ((8, 8), "Gate 7, north", "la"),
        (np.add(photo.size, -8), "2021-03-04 15:26:07", "rd"),
    ):
        pen.rectangle(pen.textbbox(tuple(place), text, anchor=anchor, font_size=18), "black")
        pen.text(tuple(place), text, "white", anchor=anchor, font_size=18)
    return photo


@pytest.mark.sweep("webgpu")
@pytest.mark.slow_in_software
def test_overlays_verify_no_pair_and_spoil_none(device, tmp_path, out):
    (photos := tmp_path / "photos").mkdir()
    scene, still = data.astronaut(), data.coffee()
    changed = (still * 0.6).astype("u1")
    changed[100:300, 150:400] = data.chelsea()[:200, :250]
    given = {
        "a0": scene[:400, :450],
        "a1": scene[30:430, 50:500],
        "b0": still,
        "b1": changed,
        "c": data.camera()[:400, :450],
    }
    for name, pixels in given.items():
        captioned(Image.fromarray(pixels)).save(photos / f"{name}.png")
    (exif := Image.Exif())[Tag.Orientation] = 6
    sideways = captioned(Image.fromarray(data.brick()[:450, :400])).transpose(Image.Transpose.ROTATE_90)
    sideways.save(photos / "d.png", exif=exif)
    ts.collect(photos, out, device=device)
    collection = ts.collection.open(out)
    assert set(collection.pairs()) == {("a0.png", "a1.png"), ("b0.png", "b1.png")}
    for other in ("b0.png", "c.png", "d.png"):  # of another size, of the same, and stored on its side
        assert len(collection.matches("a0.png", other).inliers) > 40
    moved = collection.matches("a0.png", "a1.png")
    assert (np.linalg.norm(moved.points0 - moved.points1, axis=1)[moved.inliers] > 2).all()


def test_decoding_ahead_has_a_budget(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", shape=(4000, 6000, 3), dtype="u2", photometric="rgb")
    source, submitted = PhotoBytes("a.tif", (path.read_bytes()[:4096],)), []
    assert decoding_bytes(source, 3200, True) > 4000 * 6000 * 6

    def submit(item):
        submitted.append(item)
        return type("Future", (), {"result": lambda _: item})()

    for done in runners.prefetched(submit, range(9), 16, lambda _: decoding_bytes(source, 3200, True)):
        assert len(submitted) - done <= 2
    program = """
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        from tensight.collection.runners import thread_count
        print(thread_count())
    """
    assert not shutil.which("taskset") or processes.run(program) == "1"


def test_a_photo_that_does_not_fit_in_memory_is_skipped_by_name(photos, out, monkeypatch):
    def decode(source, *options, real=extraction.decode):
        return np.empty(1 << 60, "u1") if source.name == "1.png" else real(source, *options)

    monkeypatch.setattr(extraction, "decode", decode)
    summary = collect(photos, out, max_keypoints=50)
    assert (summary.photos, summary.skipped) == (3, [("1.png", "there is not enough memory to read it")])


def test_a_photo_too_large_for_the_device_is_reduced_first(photos, out, tmp_path, monkeypatch):
    for number in range(4):
        view(number).resize((600, 450)).save(photos / f"{number}.png")
    collect(photos, out, max_size=200)
    monkeypatch.setattr(get_device("cpu"), "binding_limit", 1_000_000)
    monkeypatch.setattr(extraction, "from_reduced", on_host := mock.Mock(wraps=extraction.from_reduced))
    collect(photos, tmp_path / "other", max_size=200)
    assert on_host.called
    for name, keypoints in albums.keypoints(out).items():
        found = albums.keypoints(tmp_path / "other")[name]  # in another order, since SIFT now works in tiles
        assert found.shape == keypoints.shape
        assert abs(found[:, None] - keypoints).max(2).min(0).max() <= 1e-3
