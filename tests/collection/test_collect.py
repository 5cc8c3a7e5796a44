import os
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

import tensight as ts
from support import albums
from support.albums import SIZE, STEP, query, view
from tensight.collection import run
from tensight.vision.learned.matcher import upright_positions

Tag = ExifTags.Base


def collect(*args, **options):
    return ts.collect(*args, **{"device": "cpu"} | options)


def shifts(out, first, second):
    points, matches = albums.keypoints(out), albums.pairs(out)[first, second]
    return points[first][matches[:, 0], :2] - points[second][matches[:, 1], :2]


@pytest.mark.sweep("webgpu")
def test_overlapping_photos_are_matched_where_they_overlap(device, photos, out):
    view(12).save(photos / "far.png")
    Image.new("L", (1, 1)).save(photos / "dot.png")
    summary = ts.collect(photos, out, device=device)
    assert summary[2:3] + summary[4:8] == (6, 15, 6, 6, 15)
    assert summary.unmatched == ["dot.png", "far.png"]
    assert summary.keypoints == sum(map(len, albums.keypoints(out).values()))
    for other in (1, 2, 3):
        errors = np.abs(shifts(out, "0.png", f"{other}.png") - [STEP * other, 0]).max(1)
        assert len(errors) > 100
        assert (errors < 0.5).mean() > 0.95
    for (first, second), matches in albums.pairs(out, "matches").items():
        a, b = (
            np.frombuffer(blob, np.uint8).reshape(-1, 128)
            for name in (first, second)
            for (blob,) in query(
                out, f"SELECT data FROM descriptors JOIN images USING (image_id) WHERE name = '{name}'"
            )
        )
        np.testing.assert_array_equal(matches, ts.match(a, b, ratio=0.8, mutual=True).indices)


@pytest.mark.sweep("webgpu")
def test_the_contents_do_not_depend_on_the_blocks(device, tmp_path, monkeypatch):
    photos = albums.album(tmp_path / "photos", 7)
    ts.collect(photos, tmp_path / "whole", device=device, max_keypoints=300)
    monkeypatch.setattr(run, "_BLOCK_SIDE", 2)
    ts.collect(photos, tmp_path / "cut", device=device, max_keypoints=300)
    assert albums.contents(tmp_path / "cut") == albums.contents(tmp_path / "whole")


def test_names_are_kept_as_they_are(tmp_path):
    names = ["A.JPG", "sub dir/b c.Jpeg", "sub dir/深/ü'; DROP TABLE images;--.png", "x.TIFF", "y.webp"]
    for number, name in enumerate(names):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        view(number).save(tmp_path / name)
    (tmp_path / "._A.JPG").write_bytes(b"a resource fork")
    (tmp_path / "sub dir" / "loop").symlink_to(tmp_path)
    for output in (tmp_path / "out", tmp_path / "out"):
        summary = collect(tmp_path, output)
        assert query(output, "SELECT name FROM images ORDER BY image_id") == [(name,) for name in names]
        assert (summary.skipped, summary.unmatched) == ([], [])


def test_files_that_cannot_be_used_are_skipped_with_the_reason(photos, out):
    (photos / "cut.png").write_bytes((photos / "0.png").read_bytes()[:9000])
    (photos / "empty.jpg").touch()
    (photos / "phone.CR3").write_bytes(b"x")
    (photos / "broken.jpg").symlink_to("nowhere")
    os.mkfifo(photos / "pipe.jpg")
    view(0).save(photos / os.fsdecode(b"\xe9.png"))
    summary = collect(photos, out)
    reasons = {"cut.png": "truncated", "empty.jpg": "not a readable", "phone.CR3": "not named as"}
    reasons |= {"broken.jpg": "No such file", "pipe.jpg": "regular", "\\udce9.png": "UTF-8"}
    assert dict(summary.skipped).keys() == reasons.keys()
    assert all(reasons[name] in reason for name, reason in summary.skipped)
    assert (summary.photos, summary.verified) == (4, 6)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_keypoints_are_in_the_stored_pixels_whatever_the_orientation(tmp_path, out, suffix):
    (photos := tmp_path / "photos").mkdir()
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[Tag.Orientation] = orientation
        view(0).save(photos / f"{orientation}.{suffix}", exif=exif)
    collect(photos, out, max_keypoints=400)
    assert set(query(out, "SELECT width, height FROM cameras")) == {SIZE}
    points = albums.keypoints(out)
    for orientation in range(2, 9):
        names = f"1.{suffix}", f"{orientation}.{suffix}"
        assert np.median(np.abs(shifts(out, *names))) < 0.05
        first, second = (points[name][albums.pairs(out)[names][:, side]] for side, name in enumerate(names))
        assert np.median(np.cos(first[:, 3] - second[:, 3])) > 0.99


def test_a_tag_that_cannot_be_read_spoils_no_other(photos, out, monkeypatch):
    exif, read = Image.Exif(), Image.Exif.__getitem__
    exif[Tag.Make], exif[Tag.FocalLengthIn35mmFilm] = "Make", 28
    view(0).save(photos / "odd.jpg", exif=exif)
    # Pillow raises KeyError for a tag of some damaged files.
    monkeypatch.setattr(
        Image.Exif, "__getitem__", lambda self, tag: read(self, -1 if tag == Tag.Make else tag)
    )
    assert collect(photos, out, max_keypoints=20).photos == 5
    assert query(out, "SELECT prior_focal_length FROM cameras") == [(0,), (1,)]


@pytest.mark.sweep("webgpu")
@pytest.mark.slow_in_software
def test_a_network_sees_a_rotated_photo_upright(device, shared_data, tmp_path, out):
    (photos := tmp_path / "photos").mkdir()
    view(0).save(photos / "a.png")
    exif = Image.Exif()
    exif[Tag.Orientation] = 6
    view(0).transpose(Image.Transpose.ROTATE_90).save(photos / "b.png", exif=exif)
    assert ImageOps.exif_transpose(Image.open(photos / "b.png")).tobytes() == view(0).tobytes()
    weights = shared_data.parent / "models" / "alike-t.safetensors"
    summary = ts.collect(photos, out, extractor="alike", weights=weights, device=device)
    a, b = (albums.keypoints(out)[name] for name in ("a.png", "b.png"))
    np.testing.assert_allclose(b[:, :2], np.stack([a[:, 1], SIZE[0] - a[:, 0]], 1), atol=1e-4)
    assert len(albums.pairs(out)["a.png", "b.png"]) == summary.keypoints // 2 > 50
    stored = [ts.collection.open(out).features(name, "cpu") for name in ("a.png", "b.png")]
    np.testing.assert_allclose(
        *(upright_positions(np.asarray(x.keypoints), x.image_size, x.quarter_turns) for x in stored),
        atol=1e-5,
    )


@pytest.mark.parametrize(
    ("suffix", "mode"),
    [("jpg", "RGB"), ("jpg", "CMYK"), *(("png", mode) for mode in ("P", "I;16", "RGBA", "LA"))],
)
def test_a_reduced_photo_keeps_its_own_coordinates(tmp_path, out, suffix, mode):
    (photos := tmp_path / "photos").mkdir()
    view(0).save(photos / "a.png")
    large = view(0).resize((1203, 903), Image.Resampling.LANCZOS)
    deep = Image.fromarray(np.asarray(large.convert("L")) * np.uint16(257))
    (deep if mode == "I;16" else large.convert(mode)).save(photos / f"b.{suffix}", quality=95)
    collect(photos, out, max_size=250, threshold=8)
    assert query(out, "SELECT width, height FROM cameras") == [SIZE, (1203, 903)]
    points, matches = albums.keypoints(out), albums.pairs(out)["a.png", f"b.{suffix}"]
    errors = points["a.png"][matches[:, 0], :2] - points[f"b.{suffix}"][matches[:, 1], :2] / [
        1203 / 240,
        903 / 180,
    ]
    assert np.abs(np.median(errors, axis=0)).max() < 0.03


@pytest.mark.parametrize("max_size", [3200, 170])
def test_masks_follow_colmap_s_names_and_leave_out_black(photos, out, max_size):
    (masks := photos / "masks").mkdir()
    mask = np.full(SIZE[::-1], 1, np.uint8)
    mask[:, :100] = 0
    Image.fromarray(mask).save(masks / "0.png.png")
    Image.fromarray(mask[:, ::-1]).save(masks / "1.png")
    Image.fromarray(mask[1:]).save(masks / "2.png.png")
    summary = collect(photos, out, masks=masks, max_size=max_size)
    x = {name: points[:, 0] for name, points in albums.keypoints(out).items()}
    assert 100 <= x["0.png"].min() < 110
    assert 130 < x["1.png"].max() <= 140
    assert [name for name, _ in summary.skipped] == ["2.png", "3.png"]
    assert "differs" in summary.skipped[0].reason
    assert "no mask" in summary.skipped[1].reason


def test_cameras_take_their_focal_length_from_exif(tmp_path, out):
    (photos := tmp_path / "photos").mkdir()
    sensor = {Tag.FocalLength: 10.0, Tag.FocalPlaneXResolution: 2540.0, Tag.ExifImageWidth: 720}
    film = {Tag.FocalLengthIn35mmFilm: 28}
    for name, tags in zip(
        "abcdef", [film, film, sensor, {}, {}, {Tag.FocalLengthIn35mmFilm: 0}], strict=True
    ):
        exif = Image.Exif()
        exif[Tag.Make], exif[Tag.Model] = "Make", "Model"
        exif.get_ifd(ExifTags.IFD.Exif).update(tags)
        view(0).save(photos / f"{name}.jpg", exif=exif)
    collect(photos, out, max_keypoints=20)
    cameras = query(
        out,
        "SELECT camera_id, prior_focal_length, params FROM images JOIN cameras USING (camera_id) ORDER BY name",
    )
    assert [camera[:2] for camera in cameras] == [(1, 1), (1, 1), (3, 1), (4, 0), (4, 0), (4, 0)]
    expected = [[focal, 120, 90, 0] for focal in (28 / 43.27 * 300,) * 2 + (1000 / 3, 288, 288, 288)]
    np.testing.assert_allclose([np.frombuffer(camera[2]) for camera in cameras], expected)


def test_photos_without_a_focal_length_share_a_camera_only_in_a_folder_of_one_size(photos, out):
    def cameras(**options):
        collect(photos, out, max_keypoints=20, **options)
        links = "images JOIN frames ON frame_id = image_id JOIN frame_data USING (frame_id) JOIN rigs USING (rig_id)"
        same = "camera_id = sensor_id AND sensor_id = ref_sensor_id"
        ids = [
            row[0]
            for row in query(
                out,
                f"SELECT camera_id FROM {links} WHERE {same} ORDER BY name",
            )
        ]
        assert (
            len(set(ids)) == len(query(out, "SELECT * FROM cameras")) == len(query(out, "SELECT * FROM rigs"))
        )
        return [ids.index(camera) for camera in ids]

    albums.album(photos / "video", 2)
    assert cameras() == [0, 0, 0, 0, 4, 4]
    view(0).resize((200, 100)).save(photos / "web.png")
    assert cameras() == [0, 1, 2, 3, 4, 4, 6]
    assert cameras(cameras="single") == [0, 0, 0, 0, 0, 0, 6]
    assert cameras(cameras="separate") == list(range(7))


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.sweep("webgpu")
def test_blank_photos_alone_match_nothing(device, tmp_path, out, count):
    for number in range(count):
        Image.new("L", (50, 1 + 30 * number)).save(tmp_path / f"{number}.png")
    summary = ts.collect(tmp_path, out, device=device, pairs="sequential")
    assert (summary.keypoints, summary.verified, len(summary.unmatched)) == (0, 0, count)


def test_progress_counts_each_stage_to_its_total(photos, out):
    calls = []
    collect(photos, out, progress=lambda *call: calls.append(call))
    assert calls == [*(("extract", done, 4) for done in range(5)), ("match", 0, 6), ("match", 6, 6)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_size": 0}, "max_size"),
        ({"max_keypoints": 10**6}, "at most 65,536"),
        ({"cameras": "one"}, "cameras"),
        ({"ratio": 2}, "ratio"),
        ({"threshold": -1}, "threshold"),
        ({"extractor": "surf"}, "unknown extractor"),
        ({"extractor": "alike"}, "weights"),
        ({"pairs": "exhaustiv"}, "no file exhaustiv"),
        ({"masks": "nowhere"}, "no folder nowhere"),
        ({"workers": 2, "scheduler": "tcp://127.0.0.1:1"}, "not both"),
        ({"device": "tpu"}, "unknown device"),
    ],
)
def test_a_bad_argument_is_refused_before_the_output_is_made(photos, out, options, message):
    with pytest.raises((ValueError, OSError), match=message):
        collect(photos, out, **options)
    assert not out.exists()


def test_a_folder_without_photos_is_refused(tmp_path, out):
    with pytest.raises(ValueError, match="no photo"):
        collect(tmp_path, out)
    (tmp_path / "a.jpg").touch()
    with pytest.raises(ValueError, match=r"a\.jpg: not a readable"):
        collect(tmp_path, out)


@pytest.mark.parametrize("kind", ["sqlite", "text"])
def test_a_database_that_we_did_not_write_is_not_touched(photos, out, kind):
    out.mkdir()
    if kind == "text":
        (out / "database.db").write_text("notes")
    else:
        with closing(sqlite3.connect(out / "database.db")) as db:
            db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE images (name)")
    before = (out / "database.db").read_bytes()
    with pytest.raises(FileExistsError, match="not written by tensight"):
        collect(photos, out)
    assert {path.name: path.read_bytes() for path in out.glob("database*")} == {"database.db": before}
