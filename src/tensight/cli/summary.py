"""What `tensight collect` prints at the end."""

import json
from collections.abc import Sequence

from tensight.cli.report import as_table, duration, section
from tensight.collection import Summary

_LISTED = 10


def as_text(summary: Summary) -> str:
    by_reason: dict[str, list[str]] = {}
    for name, reason in summary.skipped:
        by_reason.setdefault(reason, []).append(name)
    stages = ", ".join(f"{stage} {duration(seconds)}" for stage, seconds in summary.seconds.items())
    rows = [
        ("Device", summary.device),
        (
            "Photos",
            f"{summary.photos:,}, with {summary.keypoints:,} keypoints; {summary.extracted:,} extracted now",
        ),
        (
            "Pairs",
            f"{summary.pairs:,}, of which {summary.verified:,} verified; {summary.matched:,} matched now",
        ),
        *section("Skipped", [f"{_some(names)}: {reason}" for reason, names in by_reason.items()]),
        *section("No match", [_some(summary.unmatched)] if summary.unmatched else []),
        *section("Notes", summary.notes),
        ("Time", stages or "There was nothing new to do."),
        ("Saved", str(summary.database)),
    ]
    return as_table(rows)


def as_json(summary: Summary) -> str:
    plain = {"database": str(summary.database), "skipped": [each._asdict() for each in summary.skipped]}
    return json.dumps(summary._asdict() | plain, indent=2)


def _some(names: Sequence[str]) -> str:
    # A name could hold a terminal's control codes.
    shown = ", ".join(name if name.isprintable() else repr(name) for name in names[:_LISTED])
    return shown if len(names) <= _LISTED else f"{shown} and {len(names) - _LISTED:,} more (--json lists all)"
