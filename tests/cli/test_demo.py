import re
import sys

import numpy as np
from PIL import Image

from tensight.cli import main, stereo


def test_most_of_the_demos_matches_have_the_true_disparity(capsys, tmp_path):
    assert main(["demo", "--device", "cpu", "--plot", str(tmp_path / "demo.png")]) == 0
    out = capsys.readouterr().out
    (share, known), (inlier_share, _) = re.findall(r"([\d.]+)% within 1 px .* of the ([\d,]+)", out)
    assert 80 < float(share) < float(inlier_share)
    assert int(known.replace(",", "")) > 700
    with Image.open(tmp_path / "demo.png") as picture:
        assert picture.width > 2 * picture.height


def test_the_score_counts_only_known_disparities():
    disparity = np.float32([[5, 5, 5, np.inf, np.nan]])
    left = np.float32([[-0.6, 0], [1, 0], [2, 0], [3, 0], [4.6, 0]])
    right = left - np.float32([[5.9, 0], [6.1, 0], [-5, 0], [5, 0], [5, 0]])
    assert stereo.score(left, right, disparity).correct.tolist() == [True, False, False]
    assert stereo.score(left[:0], right[:0], disparity).describe() == "No match has a known disparity"


def test_without_scikit_image_the_demo_says_what_to_install(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "skimage.data", None)
    assert main(["demo"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "install tensight's `demo` extra" in line
