"""What `tensight collect` prints at the end."""

import json
from collections.abc import Sequence

from tensight.cli.report import as_table, duration, section
from tensight.collection import Summary
from tensight.collection.folder import MAP_OUTPUTS

_LISTED = 10


def as_text(summary: Summary) -> str:
    by_reason: dict[str, list[str]] = {}
    for name, reason in summary.skipped:
        by_reason.setdefault(reason, []).append(name)
    stages = ", ".join(f"{stage} {duration(seconds)}" for stage, seconds in summary.seconds.items())
    outputs = MAP_OUTPUTS if summary.reconstruction else ()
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
        *_reconstruction(summary),
        *section("Notes", summary.notes),
        ("Time", stages or "There was nothing new to do."),
        *section(
            "Saved", [str(summary.database), *(str(summary.database.with_name(name)) for name in outputs)]
        ),
    ]
    return as_table(rows)


def as_json(summary: Summary) -> str:
    plain = summary._asdict() | {"skipped": [each._asdict() for each in summary.skipped]}
    plain |= {"reconstruction": summary.reconstruction._asdict()} if summary.reconstruction else {}
    return json.dumps(plain, indent=2, default=str)


def _reconstruction(summary: Summary) -> list[tuple[str, str]]:
    if (model := summary.reconstruction) is None:
        return []
    text = f"{model.registered:,} of {summary.photos:,} photos, {model.points:,} points, error {model.error:.2f} px"
    others = [f"It is the largest of {model.models} that could not be joined"] * (model.models > 1)
    return [
        *section("Model", [text, *others]),
        *section("Left out", [_some(model.unregistered)] * bool(model.unregistered)),
    ]


def _some(names: Sequence[str]) -> str:
    # A name could hold a terminal's control codes.
    shown = ", ".join(name if name.isprintable() else repr(name) for name in names[:_LISTED])
    return shown if len(names) <= _LISTED else f"{shown} and {len(names) - _LISTED:,} more (--json lists all)"
