from itertools import combinations

import numpy as np
import pytest
from PIL import Image
from skimage import data

import tensight as ts
from support import albums, vit
from support.hub import published
from tensight.collection import pairs
from tensight.collection.pairs_file import read_pairs

NAMES = ["a.jpg", "sub dir/b c.jpg", "café #2.jpg", "#3.jpg"]
CLEAN = "a.jpg sub dir/b c.jpg\ncafé #2.jpg a.jpg\n#3.jpg a.jpg\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace(".jpg ", ".jpg \t ").strip().encode(),
        ("# first second\n\n" + CLEAN.replace("\n", "  # why\n \t\n")).encode(),
        (CLEAN + "# a.jpg #3.jpg\n#a.jpg a.jpg").encode(),
        CLEAN.replace("é", "e\u0301").replace("/", "\\").encode(),
        CLEAN.replace("sub dir/b c.jpg", '"sub dir/b c.jpg"').replace("a.jpg", "./a.jpg").encode(),
        CLEAN.replace("\n", '\t0.93 -1e-3 "7" NaN # a score\n').encode(),
    ],
    ids=["clean", "bom", "cr", "utf-16", "tabs", "comments", "commented", "other-system", "quotes", "scores"],
)
def test_a_pairs_file_reads_the_same_however_it_was_saved(tmp_path, content):
    (path := tmp_path / "pairs.txt").write_bytes(content)
    assert read_pairs(path, NAMES) == [(NAMES[0], NAMES[1]), (NAMES[2], NAMES[0]), (NAMES[3], NAMES[0])]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\r\n# x\r\na.jpg z z.jpg # y", "line 3: the folder has no photo 'z z.jpg'"),
        (b"z.jpg sub dir/b c.jpg", "line 1: the folder has no photo 'z.jpg'"),
        (b"a.jpg 0001.jpg 0.5", "line 1: the folder has no photo '0001.jpg'"),
        (b"\na.jpg", "line 2: expected two names"),
        (b"\ncaf\xe9", "line 2: this is not UTF-8"),
        (b"x y z", "line 1: the line can be read in several ways"),
        (b"x " * 10**6, "line 1: the line has over"),
        (b"# nothing\n", "names no pairs"),
    ],
    ids=range(8),
)
def test_a_bad_line_is_reported_by_number(tmp_path, content, message):
    (path := tmp_path / "pairs.txt").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_pairs(path, [*NAMES, "x", "x y", "y z", "z"])


def test_a_misspelt_choice_of_pairs_lists_them_all(photos, out):
    with pytest.raises(FileNotFoundError, match="exhaustive, sequential, retrieval, spatial or a file"):
        ts.collect(photos, out, pairs="spacial", device="cpu")


def test_a_pairs_file_gives_its_pairs_once_each(photos, out, tmp_path):
    (photos / "bad.png").touch()
    (path := tmp_path / "pairs.txt").write_text(
        "3.png 1.png\n1.png 3.png\n2.png 2.png\n0.png bad.png\n0.png 1.png"
    )
    assert ts.collect(photos, out, pairs=path, device="cpu").unmatched == ["2.png"]
    assert albums.pairs(out).keys() == {("0.png", "1.png"), ("1.png", "3.png")}


def test_sequential_pairs_follow_the_numbers_in_the_names(tmp_path, out):
    photos = albums.album(tmp_path / "photos", 12)
    ts.collect(photos, out, pairs="sequential", neighbours=2, max_keypoints=50, device="cpu")
    numbers = {frozenset(int(name[:-4]) for name in pair) for pair in albums.pairs(out)}
    assert numbers == {frozenset((a, b)) for a, b in combinations(range(12), 2) if b - a <= 2}


@pytest.mark.parametrize(("photos", "side"), [(1, 3), (2, 1), (50, 7), (64, 32)])
def test_blocks_hold_each_pair_once_and_few_photos(photos, side):
    some = pairs.distinct(np.random.default_rng(0).integers(0, photos, (3 * photos, 2)))
    for blocks, expected in (
        (pairs.all_blocks(photos, side), combinations(range(photos), 2)),
        (pairs.blocks_of(some, photos, side), some),
    ):
        blocks = list(blocks)
        assert np.array(sorted(np.concatenate(blocks).tolist())).tolist() == np.array(list(expected)).tolist()
        assert max(len(np.unique(block)) for block in blocks) <= 2 * side


def test_blocks_reuse_photos_whose_names_say_nothing():
    shuffled = pairs.distinct(np.random.default_rng(0).permutation(2000)[pairs.sequential(2000, 10)])
    assert sum(len(np.unique(block)) for block in pairs.blocks_of(shuffled, 2000, 32)) < 2 * 2000


@pytest.mark.exhaustive
def test_retrieval_with_the_published_model_pairs_photos_of_one_scene(tmp_path, out):
    published("facebook/dinov2-small")
    (photos := tmp_path / "photos").mkdir()
    for number, scene in enumerate([data.astronaut(), data.coffee(), data.chelsea()]):
        Image.fromarray(scene[:-40, :-60]).save(photos / f"a{number}.jpg")
        Image.fromarray(scene[40:, 60:]).save(photos / f"b{number}.jpg")
    summary = ts.collect(photos, out, pairs="retrieval", neighbours=1, max_keypoints=500, device="cpu")
    assert albums.pairs(out).keys() == {(f"a{number}.jpg", f"b{number}.jpg") for number in range(3)}
    assert summary.verified == 3
    again = ts.collect(photos, out, pairs="retrieval", neighbours=9, max_keypoints=500, device="cpu")
    assert (list(again.seconds), again.matched) == (["match"], 12)


@pytest.mark.sweep("webgpu")
@pytest.mark.slow_in_software
def test_retrieval_runs_on_each_device(device, photos, out, tmp_path):
    (model := tmp_path / "model").mkdir()
    vit.save(model)
    for number in range(4):
        albums.view(number).save(photos / f"{number}-copy.png")
    ts.collect(photos, out, pairs="retrieval", neighbours=1, retrieval_model=model, device=device)
    assert albums.pairs(out).keys() == {(f"{number}-copy.png", f"{number}.png") for number in range(4)}
