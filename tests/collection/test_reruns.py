"""A second run on one output: after changes, after a failure, or at the same time."""

import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tensight as ts
from support import albums, processes
from support.albums import assert_alike, contents, query, view
from tensight.collection import output


def collect(*args, **options):
    return ts.collect(*args, device="cpu", **options)


def work(summary):
    return summary.extracted, summary.matched


def assert_as_new(photos, out, **options):
    fresh = out.with_name("fresh")
    shutil.rmtree(fresh, ignore_errors=True)
    collect(photos, fresh, **options)
    assert_alike(out, fresh)
    for table in ("cameras", "rigs", "frames", "frame_data", "descriptors"):
        assert len(contents(out)[table]) == len(contents(fresh)[table])


def test_a_rerun_does_nothing_even_if_the_folder_was_copied(photos, out, tmp_path):
    collect(photos, out)
    before = contents(out)
    assert work(collect(photos, out)) == (0, 0)
    assert contents(out) == before
    copy = shutil.copytree(photos, tmp_path / "copy", copy_function=shutil.copy)
    assert work(collect(copy, out)) == (0, 0)
    assert collect(copy, out).seconds == {}


def test_new_photos_cost_only_the_new_work(photos, out):
    collect(photos, out)
    ids = query(out, "SELECT image_id, name FROM images")
    view(4).save(photos / "-early.png")
    assert work(collect(photos, out)) == (1, 4)
    assert set(ids) < set(query(out, "SELECT image_id, name FROM images"))
    assert_as_new(photos, out)
    # Its pairs are stored the other way round, and so must their matrices be.
    points = {name: np.c_[found[:, :2], np.ones(len(found))] for name, found in albums.keypoints(out).items()}
    ((blob,),) = query(out, f"SELECT F FROM two_view_geometries WHERE pair_id = {4 * albums.LIMIT + 5}")
    early, third = albums.pairs(out)["-early.png", "3.png"].T
    lines = points["3.png"][third] @ np.frombuffer(blob).reshape(3, 3).T
    assert np.median(np.abs((lines * points["-early.png"][early]).sum(1)) / np.hypot(*lines.T[:2])) < 0.1


def test_a_changed_photo_is_noticed_even_with_its_old_size_and_time(photos, out):
    view(4).save(path := photos / "4.bmp")
    collect(photos, out)
    collect(photos, out, pairs="sequential", neighbours=1)  # archived pairs must go too
    old = path.stat()
    view(5).save(path)
    os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
    summary = collect(photos, out)
    assert work(summary) == (1, 4)
    assert "had changed" in summary.notes[0]
    assert_as_new(photos, out)
    view(4).save(path)
    assert work(collect(photos, out)) == (0, 0)
    assert_as_new(photos, out)


def test_a_changed_mask_is_noticed(photos, out, tmp_path):
    masks = albums.album(tmp_path / "masks")
    collect(photos, out, masks=masks)
    Image.new("L", albums.SIZE).save(masks / "1.png")
    summary = collect(photos, out, masks=masks)
    assert (work(summary), summary.unmatched) == ((1, 3), ["1.png"])


def test_photos_that_are_gone_or_spoilt_leave_the_database(photos, out):
    collect(photos, out)
    (photos / "0.png").unlink()
    (photos / "2.png").write_bytes(b"spoilt")
    assert work(collect(photos, out)) == (0, 0)
    assert_as_new(photos, out)


@pytest.mark.parametrize("cameras", ["auto", "separate"])
def test_photos_that_were_out_of_reach_come_back_with_their_results(photos, out, tmp_path, cameras):
    (photos / "disk").mkdir()
    for number in (4, 5):
        view(number).save(photos / "disk" / f"{number}.png")
    collect(photos, out, cameras=cameras)
    query(out, "UPDATE cameras SET prior_focal_length = 1")
    ids, content = query(out, "SELECT image_id, name FROM images"), (photos / "1.png").read_bytes()
    (photos / "disk").rename(tmp_path / "away")
    (photos / "1.png").write_bytes(content[:99])
    assert collect(photos, out, cameras=cameras).pairs == 3
    (tmp_path / "away").rename(photos / "disk")
    (photos / "1.png").write_bytes(content)
    assert work(collect(photos, out, cameras=cameras)) == (0, 0)
    assert sorted(query(out, "SELECT image_id, name FROM images")) == sorted(ids)
    assert query(out, "SELECT min(prior_focal_length) FROM cameras") == [(1,)]
    assert_as_new(photos, out, cameras=cameras)


def test_an_archived_photo_keeps_its_id_through_a_change_of_ratio(photos, out):
    collect(photos, out)
    (photos / "3.png").rename(photos / ".3.png")
    collect(photos, out)
    view(4).save(photos / "4.png")
    collect(photos, out, ratio=0.7)
    (photos / ".3.png").rename(photos / "3.png")
    assert work(collect(photos, out, ratio=0.7)) == (0, 4)
    assert_as_new(photos, out, ratio=0.7)


def test_renamed_photos_keep_their_results(photos, out, tmp_path):
    shutil.copy(photos / "3.png", photos / "4.png")
    collect(photos, out)
    for number in range(4, -1, -1):  # each takes another's name
        (photos / f"{number}.png").rename(photos / f"{number + 1}.png")
    assert work(collect(photos, out)) == (0, 0)
    assert_as_new(photos, out)
    (above := tmp_path / "above").mkdir()
    photos.rename(above / "day 1")
    summary = collect(above, out)
    assert (work(summary), summary.notes) == ((0, 0), ["Photos that were renamed: 5"])
    assert_as_new(above, out)


def test_no_deletion_reads_a_whole_table(photos, out):
    collect(photos, out, max_keypoints=20)
    with closing(sqlite3.connect(out / "database.db")) as db:
        db.execute("PRAGMA foreign_keys = ON")
        for table in ("camera", "rig", "frame", "image"):
            plan = db.execute(f"EXPLAIN QUERY PLAN DELETE FROM {table}s WHERE {table}_id = 1")
            assert {step[3] for step in plan if step[3].startswith("SCAN")} <= {"SCAN rig_sensors"}


def test_frames_and_rigs_that_another_program_made_are_not_spoilt(photos, out):
    collect(photos, out)
    for table in ("frames", "frame_data"):
        query(out, f"UPDATE {table} SET frame_id = frame_id + 4")
    (photos / "0.png").rename(photos / "0.txt")
    view(4).save(photos / "4.png")
    collect(photos, out)
    assert_as_new(photos, out)
    assert sorted(query(out, "SELECT data_id FROM frame_data")) == [(2,), (3,), (4,), (5,)]
    query(out, "INSERT INTO rig_sensors SELECT rig_id, 99, 0, NULL FROM rigs")
    before = contents(out)
    assert work(collect(photos, out)) == (0, 0)
    view(5).save(photos / "5.png")
    with pytest.raises(ValueError, match="has a rig"):
        collect(photos, out)
    assert contents(out) == before


def test_a_photo_whose_features_another_program_deleted_is_done_again(photos, out):
    collect(photos, out)
    query(out, "DELETE FROM descriptors WHERE image_id = 2")
    assert work(collect(photos, out)) == (1, 3)
    assert_as_new(photos, out)


@pytest.mark.parametrize(("ratio", "expected"), [(0.8, (0, 0)), (0.6, (0, 6))])
def test_a_stop_just_after_a_database_was_backed_up_loses_nothing(photos, out, monkeypatch, ratio, expected):
    collect(photos, out)
    with monkeypatch.context() as patch:
        patch.setattr("tensight.collection.store.create", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            collect(photos, out, ratio=0.6)
    assert work(collect(photos, out, ratio=ratio)) == expected
    assert_as_new(photos, out, ratio=ratio)


def test_a_database_is_known_for_ours_from_its_first_write(photos, out):
    out.mkdir()
    output._connect(out / "database.db").close()
    assert collect(photos, out).photos == 4


def test_a_linked_database_stays_where_the_link_leads(photos, out, tmp_path):
    out.mkdir()
    (disk := tmp_path / "disk").mkdir()
    (out / "database.db").symlink_to(disk / "scene.db")
    assert [collect(photos, out, ratio=ratio).matched for ratio in (0.8, 0.6, 0.8)] == [6, 6, 0]
    assert [path.is_symlink() for path in out.glob("*.db")] == [True]
    assert len(list(disk.iterdir())) == 2


def test_another_folder_does_not_replace_the_results(photos, out, tmp_path):
    collect(photos, out)
    before = contents(out)
    (other := tmp_path / "other").mkdir()
    view(7).save(other / "7.png")
    with pytest.raises(ValueError, match="none of the photos"):
        collect(other, out)
    assert contents(out) == before


@pytest.mark.parametrize(
    ("change", "extracted"),
    [({"max_keypoints": 200}, 4), ({"max_size": 200}, 4), ({"ratio": 0.6}, 0), ({"threshold": 0.1}, 0)],
)
def test_changed_settings_start_anew_and_the_old_results_come_back(photos, out, change, extracted):
    collect(photos, out)
    before = contents(out)
    summary = collect(photos, out, **change)
    assert work(summary) == (extracted, 6)
    assert next(iter(change)) in summary.notes[0]
    assert_as_new(photos, out, **change)
    assert work(collect(photos, out)) == (0, 0)
    assert contents(out) == before


def test_changed_weights_are_noticed(shared_data, photos, out, tmp_path):
    for name, extracted in (("t", 4), ("t", 0), ("n", 4)):
        shutil.copyfile(
            shared_data.parent / "models" / f"alike-{name}.safetensors", tmp_path / "w.safetensors"
        )
        assert (
            collect(photos, out, extractor="alike", weights=tmp_path / "w.safetensors").extracted == extracted
        )


def test_fewer_pairs_hide_the_others_without_losing_them(photos, out):
    collect(photos, out)
    before = contents(out)
    assert work(collect(photos, out, pairs="sequential", neighbours=1)) == (0, 0)
    assert_as_new(photos, out, pairs="sequential", neighbours=1)
    assert work(collect(photos, out)) == (0, 0)
    assert contents(out) == before


def test_edits_by_other_programs_are_respected(photos, out):
    collect(photos, out)
    query(out, "UPDATE cameras SET prior_focal_length = 1")
    query(out, "DELETE FROM two_view_geometries")
    query(out, "PRAGMA journal_mode = WAL")
    assert work(collect(photos, out)) == (0, 6)
    assert query(out, "SELECT min(prior_focal_length) FROM cameras") == [(1,)]
    query(out, "INSERT INTO images VALUES (NULL, 'theirs.jpg', 1)")
    with pytest.raises(ValueError, match=r"another program added theirs\.jpg"):
        collect(photos, out)


def test_a_later_format_is_refused(photos, out):
    collect(photos, out)
    query(out, "UPDATE tensight SET format = 99")
    with pytest.raises(ValueError, match="format 99"):
        collect(photos, out, ratio=0.5)
    assert [path.name for path in out.glob("database*")] == ["database.db"]


@pytest.mark.parametrize("number", [1, 2])
def test_a_database_of_each_format_opens_with_nothing_to_redo(tmp_path, out, number):
    (photos := tmp_path / "photos").mkdir()
    out.mkdir()
    for n in range(2):
        y, x = np.mgrid[:64, 3 * n : 64 + 3 * n]
        (photos / f"{n}.pgm").write_bytes(
            b"P5 64 64 255\n" + np.uint8((x // 5) ** 2 * (y // 5 + 3) ** 3 % 251).tobytes()
        )
    with closing(sqlite3.connect(out / "database.db")) as db:
        db.executescript(Path(__file__).with_name(f"format_{number}.sql").read_text())
    before = albums.pairs(out)
    assert ts.collection.open(out).features("1.pgm", "cpu").descriptors.shape == (24, 128)
    summary = collect(photos, out, max_keypoints=24)
    assert (work(summary), summary.photos, summary.pairs, summary.notes) == ((0, 0), 2, 1, [])
    np.testing.assert_equal(albums.pairs(out), before)


def test_a_second_run_at_the_same_time_is_refused(photos, out):
    def meanwhile(*_):
        with pytest.raises(RuntimeError, match="another run is writing"):
            collect(photos, out, ratio=0.5)
        with (
            closing(sqlite3.connect(out / "database.db", timeout=0)) as db,
            pytest.raises(sqlite3.Error, match="locked"),
        ):
            db.execute("DELETE FROM images")

    collect(photos, out, progress=meanwhile)
    assert_as_new(photos, out)


def test_a_database_that_another_program_is_writing_is_refused(photos, out, monkeypatch):
    collect(photos, out)
    monkeypatch.setattr("tensight.collection.output._BUSY_TIMEOUT", 0)
    with closing(sqlite3.connect(out / "database.db")) as db:
        db.execute("DELETE FROM matches")
        with pytest.raises(OSError, match="another program has"):
            collect(photos, out)


STOPPED = """
    import os, resource, signal, sys
    from tensight.cli import main, progress
    from tensight.collection import colmap, run, writer
    writer.COMMIT_SECONDS, run._BLOCK_SIDE = 0, 2
    write, calls = colmap.{function}, []
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it

    def write_and_stop(db, *args):
        db.execute("PRAGMA cache_size = 0")  # so that what is not committed reaches the file
        calls.append(write(db, *args))
        if len(calls) == 3:
            {stop}
        return calls[-1]

    colmap.{function} = write_and_stop
    sys.exit(main({arguments}))
"""


@pytest.mark.sweep(keep=lambda function, status: function == "add_pairs" and status != 1)
@pytest.mark.parametrize("function", ["add_image", "add_pairs"])
@pytest.mark.parametrize(
    ("stop", "status", "message"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", -9, ""),
        ("os.kill(os.getpid(), signal.SIGINT)", 130, "run the same command to continue"),
        ("db.execute('PRAGMA max_page_count = 1')", 1, "disk is full. Free some space"),
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))", 1, "Free some space"),
    ],
    ids=["kill", "ctrl-c", "full", "quota"],
)
def test_a_stopped_run_continues_to_the_same_contents(tmp_path, out, function, stop, status, message):
    photos = albums.album(tmp_path / "photos", 12)
    collect(photos, tmp_path / "whole")
    arguments = json.dumps(["collect", str(photos), "-o", str(out), "--device", "cpu"])
    child = processes.start(STOPPED.format(function=function, stop=stop, arguments=arguments))
    _, errors = child.communicate(timeout=240)
    assert child.returncode == status, errors
    assert message in errors
    assert "Traceback" not in errors
    extracted, matched = work(collect(photos, out))
    assert extracted <= 10 if function == "add_image" else extracted == 0 and matched < 66
    assert matched > 0 or status == 130
    assert contents(out) == contents(tmp_path / "whole")
