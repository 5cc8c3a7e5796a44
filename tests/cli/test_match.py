import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from skimage import data

from tensight.backends import DeviceError
from tensight.cli import main, matching
from tensight.vision.matching import match_images

MATCH = ["match", "a.png", "b.png", "--device", "cpu"]


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photo = data.camera()
    Image.fromarray(photo[60:220, 160:360]).save("a.png")
    Image.fromarray(photo[68:228, 176:376]).save("b.png")


@pytest.fixture
def succeed(capfd):
    def run(*args):
        status = main(args)
        out, err = capfd.readouterr()
        assert (status, err) == (0, "")
        return out

    return run


@pytest.fixture
def fail(capfd):
    """Runs a command that must fail with one line on stderr and nothing else, and returns the line."""

    def run(*args):
        status = main(args)
        out, err = capfd.readouterr()
        assert status != 0
        assert out == ""
        (line,) = err.splitlines()
        return line

    return run


@pytest.fixture
def no_device_work(monkeypatch):
    monkeypatch.setattr(matching, "get_device", lambda name: pytest.fail("reached the device"))


def test_the_report_gives_the_device_counts_and_times(succeed):
    expected = match_images("a.png", "b.png", device="cpu")
    report = succeed(*MATCH)
    assert "Device    cpu (" in report
    assert f"a.png, 200x160, {len(expected.keypoints0)} keypoints" in report
    assert f"Matches   {len(expected.points0)}\n" in report
    assert f"Geometry  {expected.inliers.sum()} inliers" in report
    assert f"{expected.model[2, 2]:.6e}" in report
    assert all(word in report for word in ("read", "extract", "match", "verify"))


def test_json_is_all_that_is_printed(succeed):
    summary = json.loads(succeed(*MATCH, "--json", "--max-keypoints", "20", "--plot", "out.png"))
    assert summary["device"] == "cpu"
    assert summary["images"][1] == {"path": "b.png", "width": 200, "height": 160, "keypoints": 20}
    assert 0 < summary["matches"] <= 20
    assert list(summary["seconds"]) == ["read", "device", "extract", "match", "verify", "total"]
    assert (summary["plot"], summary["output"]) == ("out.png", None)


@pytest.mark.parametrize("name", ["out.npz", "out", "out.dat"])
def test_the_output_has_exactly_its_name_and_holds_what_the_library_finds(succeed, name):
    succeed(*MATCH, "-o", name, "--ratio", "0.3")
    assert {path.name for path in Path().iterdir()} == {"a.png", "b.png", name}
    found = match_images("a.png", "b.png", device="cpu", ratio=0.3)
    expected = found._asdict() | {"indices": found.indices}
    with np.load(name) as saved:
        assert set(saved) == set(expected)
        for field in saved:
            assert_array_equal(saved[field], expected[field], strict=True)


@pytest.mark.parametrize(
    ("name", "kind"), [("out.png", "PNG"), ("out.JPG", "JPEG"), ("out.webp", "WEBP"), ("out.tif", "TIFF")]
)
def test_the_plot_is_in_the_format_that_its_name_says(succeed, name, kind):
    assert name in succeed(*MATCH, "--plot", name)
    with Image.open(name) as picture:
        assert picture.format == kind


@pytest.mark.parametrize("size", [(64, 64), (1, 1)], ids=["blank", "1x1"])
def test_no_matches_is_said_plainly_and_is_no_failure(succeed, size):
    Image.new("L", size, 200).save("b.png")
    assert "No matches: found no keypoints in b.png" in succeed(*MATCH, "--plot", "out.png", "-o", "out.npz")
    with np.load("out.npz") as saved:
        assert saved["points0"].shape == (0, 2)


@pytest.mark.parametrize("geometry", ["fundamental", "homography"])
def test_unrelated_photos_are_said_to_have_no_model(succeed, geometry):
    Image.fromarray(data.gravel()[:160, :200]).save("b.png")
    command = [*MATCH, "--ratio", "1", "--geometry", geometry]
    assert "No model" in succeed(*command, "--plot", "out.png", "-o", "out.npz")
    with np.load("out.npz") as saved:
        assert "model" not in saved
        assert len(saved["inliers"]) > 20
        assert not saved["inliers"].any()
    summary = json.loads(succeed(*command, "--json"))
    assert (summary["inliers"], summary["model"]) == (0, None)
    assert "No matches: no keypoint of one photo" in succeed(*MATCH, "--ratio", "0.1")


def test_the_homography_of_two_crops_is_their_shift(succeed):
    summary = json.loads(succeed(*MATCH, "--geometry", "homography", "--seed", "7", "--json"))
    assert (summary["geometry"], summary["threshold"]) == ("homography", 3)
    assert summary["inliers"] > 0.9 * summary["matches"]
    assert_allclose(summary["model"], [[1, 0, -16], [0, 1, -8], [0, 0, 1]], atol=0.05)


def test_the_threshold_decides_the_inliers(succeed):
    command = [*MATCH, "--geometry", "homography", "--json", "--threshold"]
    strict, loose = (json.loads(succeed(*command, pixels)) for pixels in ("0.001", "2"))
    assert loose["threshold"] == 2
    assert strict["inliers"] < loose["inliers"]


def test_unverified_matches_are_not_passed_off_as_inliers(succeed):
    report = succeed(*MATCH, "--geometry", "none")
    assert "not checked against geometry" in report
    assert "inliers" not in report
    summary = json.loads(succeed(*MATCH, "--geometry", "none", "--json"))
    assert [summary[key] for key in ("geometry", "threshold", "inliers", "model")] == [None] * 4


def test_the_plot_shows_inliers_apart_from_outliers(succeed):
    succeed(*MATCH, "--geometry", "homography", "--ratio", "1", "--plot", "out.png")
    with Image.open("out.png") as picture:
        redness = np.asarray(picture, dtype=int) @ [1, -1, 0]
    assert 0 < (redness > 150).sum() < (redness < -150).sum()


def test_file_names_are_not_read_as_markup(succeed, fail):
    shutil.copy("a.png", "[bold]a.png")
    assert "[bold]a.png" in succeed("match", "[bold]a.png", "b.png", "--device", "cpu")
    assert "[/red].png" in fail("match", "[/red].png", "b.png")


@pytest.mark.usefixtures("no_device_work")
@pytest.mark.parametrize("name", ["absent.png", "folder", "text.png", "cut.png", "cut.tif", "huge.pgm"])
def test_a_bad_photo_gets_one_line_naming_it(fail, name):
    Path("folder").mkdir()
    Path("text.png").write_text("Dear reader,")
    Path("huge.pgm").write_bytes(b"P5 20000 20000 255\n")
    Path("cut.png").write_bytes(Path("a.png").read_bytes()[:5000])
    # A compressed TIFF with its header first: libtiff starts to decode it, and complains on its own.
    with tifffile.TiffWriter("cut.tif") as writer:
        writer.write(data.camera(), compression="zlib")
    os.truncate("cut.tif", 5000)
    assert name in fail("match", "a.png", name, "--json", "-o", "out.npz")
    assert not Path("out.npz").exists()


@pytest.mark.usefixtures("no_device_work")
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["-o", "absent/out.npz"], "no folder absent"),
        (["--plot", "absent/out.png"], "no folder absent"),
        (["-o", "."], "it is a folder"),
        (["-o", "x" * 300], "x" * 300),
        (["--plot", "out.txt"], "must end in"),
        (["--plot", "out.png", "-o", "./out.png"], "the same file"),
        (["--ratio", "0"], "--ratio"),
        (["--ratio", "nan"], "--ratio"),
        (["--ratio", "high"], "--ratio"),
        (["--max-keypoints", "0"], "--max-keypoints"),
        (["--geometry", "affine"], "--geometry"),
        (["--threshold", "0"], "--threshold"),
        (["--threshold", "nan"], "--threshold"),
        (["--seed", "-1"], "--seed"),
        (["--colour"], "--colour"),
    ],
)
def test_a_bad_option_gets_one_line_before_the_work(fail, options, cause):
    assert cause in fail(*MATCH, *options)


@pytest.mark.parametrize("option", ["-o", "--plot"])
@pytest.mark.parametrize("name", ["a.png", "./b.png", "soft.png", "hard.png"])
def test_an_output_never_overwrites_a_photo(fail, option, name):
    Path("soft.png").symlink_to("a.png")
    Path("hard.png").hardlink_to("b.png")
    before = Path(name).read_bytes()
    assert "one of the photos" in fail(*MATCH, option, name)
    assert Path(name).read_bytes() == before


@pytest.mark.parametrize("option", ["--weights", "--matcher-weights"])
@pytest.mark.parametrize("source", ["w.pth", "."])
def test_an_output_never_overwrites_weights(fail, option, source):
    Path("w.pth").write_text("weights")
    flags = "--extractor=aliked", "--matcher=lightglue", option, source
    assert "holds the weights" in fail(*MATCH, *flags, "-o", "w.pth")
    assert Path("w.pth").read_text() == "weights"


def test_an_earlier_output_survives_a_failed_run(fail):
    Path("out.npz").write_text("earlier")
    fail("match", "a.png", "absent.png", "-o", "out.npz")
    assert Path("out.npz").read_text() == "earlier"


def test_an_unknown_device_is_named(fail):
    assert "abacus" in fail("match", "a.png", "b.png", "--device", "abacus")


@pytest.mark.parametrize(
    ("error", "line"),
    [
        (DeviceError("no CUDA.\n  Install CuPy."), "tensight: no CUDA. Install CuPy."),
        (MemoryError(), "tensight: out of memory; try smaller photos or another --device"),
    ],
)
def test_a_failure_on_the_device_gets_one_line(fail, monkeypatch, error, line):
    def extract(*args, **options):
        raise error

    monkeypatch.setattr(matching.PairPipeline, "_extracted", extract)
    assert fail(*MATCH) == line
