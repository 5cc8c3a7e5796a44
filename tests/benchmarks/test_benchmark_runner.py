"""The runner's bookkeeping, on made-up rows with the clock replaced."""

import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks import __main__ as command
from benchmarks import figures, page, runner
from benchmarks.headlines import Headline
from benchmarks.limits import Limits
from benchmarks.results import Result, load
from benchmarks.row import CannotRunError, Contest, Contestant, Row, Target, Work, require


class FakeDevice:
    kind, description, software = "cpu", "", False

    def __str__(self) -> str:
        return "cpu"

    def synchronize(self) -> None:
        pass


@pytest.fixture(autouse=True)
def no_clock(monkeypatch: pytest.MonkeyPatch) -> None:
    """A call "takes" the number of seconds that it returns."""
    monkeypatch.setattr(runner, "median_seconds", lambda call, synchronize: call())
    monkeypatch.setattr(runner, "measure_limits", lambda native, dtype: Limits(10, 100, dtype))


def taking(seconds: float, right: bool = True) -> Contestant:
    return Contestant(lambda: seconds, lambda answer: require(right, "it differs"))


def row(name: str, ours: Contestant, **peers: Callable[[], Contestant]) -> Row:
    return Row(name, lambda: Contest(ours, peers), Work(operations=100, bytes=5), Target(2, 4))


def run(*rows: Row, folder: Path | None = None) -> list[Result]:
    return runner.run("match", rows, FakeDevice(), peers=True, folder=folder)


@pytest.mark.parametrize(("arguments", "status"), [([], 1), (["--rows", "good"], 0), (["--rows", "typo"], 1)])
def test_a_wrong_result_or_an_empty_selection_fails_the_run(
    monkeypatch: pytest.MonkeyPatch, arguments: list[str], status: int
) -> None:
    rows = [row("bad", taking(1, right=False)), row("good", taking(1))]
    monkeypatch.setitem(sys.modules, "benchmarks.ops.match", SimpleNamespace(rows=lambda device: rows))
    monkeypatch.setattr(command, "find_devices", lambda names: [FakeDevice()])
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    assert command.main(["--op", "match", *arguments]) == status


def test_the_ratio_is_to_the_best_peer_and_the_share_to_the_tighter_limit() -> None:
    (result,) = run(row("a", taking(2), slow=lambda: taking(20), fast=lambda: taking(6)))
    assert (result.ratio, result.share_of_limit) == (3, 0.5)
    assert result.reaches(2)
    assert not result.reaches(4)


def test_more_is_better_for_counts() -> None:
    contest = Contest(Contestant(lambda: 30), {"peer": lambda: Contestant(lambda: 20)})
    (result,) = run(Row("a", lambda: contest, target=Target(25, 40, absolute=True), unit="count"))
    assert result.ratio == 1.5
    assert result.reaches(25)
    assert not result.reaches(40)


def test_broken_and_inexact_peers_are_reported(capsys: pytest.CaptureFixture[str]) -> None:
    (result,) = run(row("a", taking(1), broken=lambda: taking(1 / 0), rough=lambda: taking(3, right=False)))
    printed = capsys.readouterr().out
    assert "broken failed: ZeroDivisionError" in printed
    assert "rough 3 s (inexact: it differs)" in printed
    assert result.ratio == 3


def test_a_row_without_its_data_is_skipped_with_the_reason(capsys: pytest.CaptureFixture[str]) -> None:
    def build() -> Contest:
        raise CannotRunError("no photos")

    assert run(Row("a", build)) == []
    assert "skipped: no photos" in capsys.readouterr().out


def test_saving_replaces_only_the_rows_that_ran(tmp_path: Path) -> None:
    _, kept = run(row("a", taking(1)), row("b", taking(2), peer=lambda: taking(3)), folder=tmp_path)
    (updated,) = run(row("a", taking(5)), folder=tmp_path)
    assert load(tmp_path / "cpu.json") == [updated, kept]


def test_the_page_shows_a_headline_s_best_peer_or_the_mean_of_its_rows(tmp_path: Path, monkeypatch) -> None:
    peers = {"slow": lambda: taking(9), "quick": lambda: taking(6)}
    rows = row("a of 7", taking(2), **peers), row("b1", taking(3), **peers), row("b2", taking(12), **peers)
    op = run(*rows, folder=tmp_path)[0].op
    headlines = [
        Headline("A", op, r"a of (\d)", is_charted=True),
        Headline("B", op, "b"),
        Headline("C", op, "c", "cuda"),
    ]
    monkeypatch.setattr(figures, "HEADLINES", headlines)
    found = figures.condensed(tmp_path / "cpu.json")
    text = page.rewritten(f"Before\n{page.START}\nstale\n{page.END}\nAfter\n", {"cpu": found})
    assert text.startswith(f"Before\n{page.START}\n\n### CPU")
    table = "| A | 7 | 2 s | quick 6 s | 3x |\n| B | mean of 2 |  | quick | 1x (0.5x to 2x) |"
    assert text.endswith(f"{table}\n\n{page.END}\nAfter\n")
    assert found["chart"] == {"A": 3}
    headlines.append(Headline("D", op, "d"))
    with pytest.raises(SystemExit, match="lacks a figure for D"):
        figures.condensed(tmp_path / "cpu.json")


def test_a_page_without_markers_is_refused() -> None:
    with pytest.raises(SystemExit, match="results:start"):
        page.rewritten("Prose", {})
