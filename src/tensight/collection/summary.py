"""What a run reports."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeAlias

Progress: TypeAlias = Callable[[str, int, int], object]
"""(stage, done, total), for the work that this run has to do."""


class Skipped(NamedTuple):
    """A file that was not used, by its path from the photo folder."""

    name: str
    reason: str


class Summary(NamedTuple):
    """What the database holds, and what this run did."""

    database: Path
    device: str
    """Where the work ran."""
    photos: int
    keypoints: int
    pairs: int
    verified: int
    """Pairs that have a geometry."""
    extracted: int
    """Photos that were new or had changed."""
    matched: int
    """Pairs that this run matched."""
    skipped: list[Skipped]
    unmatched: list[str]
    """Photos in no verified pair."""
    notes: list[str]
    """What had changed since the last run."""
    seconds: dict[str, float]
    """For each stage that had work."""
