"""What `tensight match` and `tensight demo` print: text for people, or JSON."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tensight.cli.matching import TimedMatch


class _PhotoSummary(NamedTuple):
    path: str
    width: int
    height: int
    keypoints: int


def as_text(
    result: TimedMatch,
    plot: Path | None,
    output: Path | None,
    accuracy: Sequence[str] = (),
    pose: Sequence[str] = (),
) -> str:
    rows = [("Device", f"{result.device} ({result.device.description})")]
    for label, photo in zip("AB", _summarise_photos(result), strict=True):
        noun = "keypoint" if photo.keypoints == 1 else "keypoints"
        rows.append(
            (f"Photo {label}", f"{photo.path}, {photo.width}x{photo.height}, {photo.keypoints:,} {noun}")
        )
    if turns := result.matches.quarter_turns:
        rows.append(("Turned", f"B matched once it was turned {90 * turns} degrees anticlockwise"))
    rows.append(("Matches", _describe_matches(result)))
    rows += section("Geometry", _describe_geometry(result)) + section("Accuracy", accuracy)
    rows += section("Pose", pose)
    steps = ", ".join(f"{step} {duration(seconds)}" for step, seconds in result.seconds.items())
    rows.append(("Time", f"{duration(sum(result.seconds.values()))}: {steps}"))
    rows += [("Saved", str(path)) for path in (output, plot) if path is not None]
    return as_table(rows)


def as_table(rows: Sequence[tuple[str, str]]) -> str:
    return "\n".join(f"{label:<10}{text}" for label, text in rows)


def as_json(result: TimedMatch, plot: Path | None, output: Path | None, pose: object = None) -> str:
    seconds = {**result.seconds, "total": sum(result.seconds.values())}
    summary = {
        "device": str(result.device),
        "device_description": result.device.description,
        "images": [photo._asdict() for photo in _summarise_photos(result)],
        "matches": len(result.matches.points0),
        "quarter_turns": result.matches.quarter_turns,
        "geometry": result.geometry,
        "threshold": result.threshold,
        "inliers": None if result.geometry is None else int(result.matches.inliers.sum()),
        "model": None if result.matches.model is None else result.matches.model.tolist(),
        "pose": pose,
        "seconds": {step: round(value, 6) for step, value in seconds.items()},
        "output": None if output is None else str(output),
        "plot": None if plot is None else str(plot),
    }
    return json.dumps(summary, indent=2)


def _summarise_photos(result: TimedMatch) -> list[_PhotoSummary]:
    keypoints = result.matches.keypoints0, result.matches.keypoints1
    return [
        _PhotoSummary(photo.name, photo.pixels.shape[1], photo.pixels.shape[0], len(found))
        for photo, found in zip(result.photos, keypoints, strict=True)
    ]


def _describe_matches(result: TimedMatch) -> str:
    if count := len(result.matches.points0):
        return (
            f"{count:,}"
            if result.geometry
            else f"{count:,} (by appearance alone: not checked against geometry)"
        )
    if bare := [photo.path for photo in _summarise_photos(result) if photo.keypoints == 0]:
        return f"No matches: found no keypoints in {' or '.join(dict.fromkeys(bare))}"
    return "No matches: no keypoint of one photo clearly resembles one of the other"


def _describe_geometry(result: TimedMatch) -> list[str]:
    inliers, model = result.matches.inliers, result.matches.model
    if result.geometry is None or not len(inliers):
        return []
    name = "fundamental matrix" if result.geometry == "fundamental" else result.geometry
    if model is None:
        return [
            f"No model: too few matches agree with any {name} to rule out chance.",
            "The photos may be unrelated, or overlap too little.",
        ]
    summary = (
        f"{inliers.sum():,} inliers ({inliers.mean():.1%}) within {result.threshold:g} px of this {name}:"
    )
    return [summary, *(" ".join(f"{entry:14.6e}" for entry in row) for row in model)]


def section(label: str, lines: Sequence[str]) -> list[tuple[str, str]]:
    return [("" if number else label, line) for number, line in enumerate(lines)]


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1000:.{0 if seconds >= 0.01 else 1}f} ms"
