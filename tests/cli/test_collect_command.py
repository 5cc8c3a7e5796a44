import inspect
import json
import sys

import pytest

import tensight as ts
from support import albums
from tensight.cli import commands, main


@pytest.fixture
def command(tmp_path):
    photos = albums.album(tmp_path / "photos")
    (photos / "[red]\x1b.jpg").touch()
    albums.view(12).save(photos / "far.png")
    return ["collect", str(photos), "-o", str(tmp_path / "out"), "--device", "cpu"]


def test_plain_lines_and_a_summary(command, capsys):
    assert main(command) == 0
    out, err = capsys.readouterr()
    assert "Pairs     10, of which 6 verified; 10 matched now" in out
    assert "Skipped   '[red]\\x1b.jpg': not a readable" in out
    assert "No match  far.png" in out
    assert [line.split(",")[0] for line in err.splitlines()] == [
        "extract: 0/6 photos",
        "extract: 6/6 photos",
        "match: 0/10 pairs",
        "match: 10/10 pairs",
    ]
    assert err.endswith(" a second, 0:00:00 left\n")


def test_odd_metadata_gives_no_warning(command, tmp_path, recwarn):
    albums.view(0).save(tmp_path / "photos" / "odd.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\xff\xff" + b"\1" * 30)
    assert main(command) == 0
    assert not recwarn.list


def test_a_terminal_gets_bars(command, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert main([*command, "--json"]) == 0
    out, err = capsys.readouterr()
    assert "━" in err
    assert "10/10 pairs" in err
    summary = json.loads(out)
    assert (summary["photos"], summary["unmatched"], summary["skipped"][0]["name"]) == (
        5,
        ["far.png"],
        "[red]\x1b.jpg",
    )


def test_an_unknown_name_stops_the_run_before_any_work(command, tmp_path, capsys):
    (tmp_path / "pairs.txt").write_text("0.png 1.png\n0.png 9.png\n")
    assert main([*command, "--pairs", str(tmp_path / "pairs.txt")]) == 1
    assert capsys.readouterr().err.endswith("pairs.txt, line 2: the folder has no photo '9.png'\n")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "wrong", [["--extractor", "alike"], ["--workers", "2", "--scheduler", "x"], ["--max-size", "0"]]
)
def test_a_wrong_command_line_is_refused(command, wrong):
    assert main([*command, *wrong]) == 2


def test_the_command_has_the_function_s_defaults():
    options = commands.collect.make_context("collect", ["photos", "-o", "out"]).params
    arguments = inspect.signature(ts.collect).parameters
    assert options.keys() ^ arguments.keys() == {"as_json", "progress", "map", "maps", "mapper"}
    optional = (options.keys() & arguments.keys()) - {"folder", "output"}
    assert all(options[name] == arguments[name].default for name in optional)
