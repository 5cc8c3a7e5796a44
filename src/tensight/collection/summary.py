"""What a run reports."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeAlias

from tensight.geometry.results import WithAttributes

Progress: TypeAlias = Callable[[str, int, int], object]
"""(stage, done, total), for the work that this run has to do."""


class Skipped(NamedTuple):
    """A file that was not used, by its path from the photo folder."""

    name: str
    reason: str


class MapSummary(NamedTuple):
    """The reconstruction's largest model."""

    folder: Path
    registered: int
    """How many photos it has."""
    points: int
    error: float
    """The points' mean reprojection error, in pixels."""
    unregistered: list[str]
    models: int
    """More than 1 if the photos fall into groups that could not be joined."""


class _SummaryFields(NamedTuple):
    database: Path
    """The COLMAP database's file."""
    device: str
    """Where the work ran."""
    photos: int
    """Photos in the database, from this run and earlier ones."""
    keypoints: int
    """The total over those photos."""
    pairs: int
    """Pairs that have been matched, whether or not they were verified."""
    verified: int
    """Pairs that have a geometry."""
    extracted: int
    """Photos that were new or had changed."""
    matched: int
    """Pairs that this run matched."""
    skipped: list[Skipped]
    """Files that were not used, each with its reason."""
    unmatched: list[str]
    """Photos in no verified pair."""
    notes: list[str]
    """What had changed since the last run."""
    seconds: dict[str, float]
    """For each stage that had work."""


class Summary(WithAttributes, _SummaryFields):
    """What the database holds, and what this run did: a named tuple, with one attribute besides."""

    reconstruction: MapSummary | None = None
    """With `map`."""
