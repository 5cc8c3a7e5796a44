"""What a finished job prints, for people and for programs."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tensight.cli.job import Job


class _PhotoSummary(NamedTuple):
    path: str
    width: int
    height: int
    keypoints: int


def as_text(job: Job, plot: Path | None, output: Path | None, accuracy: Sequence[str] = ()) -> str:
    rows = [("Device", f"{job.device} ({job.device.description})")]
    for label, photo in zip("AB", _summarise_photos(job), strict=True):
        noun = "keypoint" if photo.keypoints == 1 else "keypoints"
        rows.append(
            (f"Photo {label}", f"{photo.path}, {photo.width}x{photo.height}, {photo.keypoints:,} {noun}")
        )
    rows.append(("Matches", _describe_matches(job)))
    rows += section("Geometry", _describe_geometry(job)) + section("Accuracy", accuracy)
    steps = ", ".join(f"{step} {duration(seconds)}" for step, seconds in job.seconds.items())
    rows.append(("Time", f"{duration(sum(job.seconds.values()))}: {steps}"))
    rows.append(("", "The first run on a device includes compiling its kernels."))
    rows += [("Saved", str(path)) for path in (output, plot) if path is not None]
    return as_table(rows)


def as_table(rows: Sequence[tuple[str, str]]) -> str:
    return "\n".join(f"{label:<10}{text}" for label, text in rows)


def as_json(job: Job, plot: Path | None, output: Path | None) -> str:
    seconds = {**job.seconds, "total": sum(job.seconds.values())}
    summary = {
        "device": str(job.device),
        "device_description": job.device.description,
        "images": [photo._asdict() for photo in _summarise_photos(job)],
        "matches": len(job.matches.points0),
        "geometry": job.geometry,
        "threshold": job.threshold,
        "inliers": None if job.geometry is None else int(job.matches.inliers.sum()),
        "model": None if job.matches.model is None else job.matches.model.tolist(),
        "seconds": {step: round(value, 6) for step, value in seconds.items()},
        "output": None if output is None else str(output),
        "plot": None if plot is None else str(plot),
    }
    return json.dumps(summary, indent=2)


def _summarise_photos(job: Job) -> list[_PhotoSummary]:
    keypoints = job.matches.keypoints0, job.matches.keypoints1
    return [
        _PhotoSummary(photo.name, photo.pixels.shape[1], photo.pixels.shape[0], len(found))
        for photo, found in zip(job.photos, keypoints, strict=True)
    ]


def _describe_matches(job: Job) -> str:
    if count := len(job.matches.points0):
        return (
            f"{count:,}" if job.geometry else f"{count:,} (by appearance alone: not checked against geometry)"
        )
    if bare := [photo.path for photo in _summarise_photos(job) if photo.keypoints == 0]:
        return f"No matches: found no keypoints in {' or '.join(dict.fromkeys(bare))}"
    return "No matches: no keypoint of one photo clearly resembles one of the other"


def _describe_geometry(job: Job) -> list[str]:
    inliers, model = job.matches.inliers, job.matches.model
    if job.geometry is None or not len(inliers):
        return []
    name = "fundamental matrix" if job.geometry == "fundamental" else job.geometry
    if model is None:
        return [
            f"No model: too few matches agree with any {name} to rule out chance.",
            "The photos may be unrelated, or overlap too little.",
        ]
    summary = f"{inliers.sum():,} inliers ({inliers.mean():.1%}) within {job.threshold:g} px of this {name}:"
    return [summary, *(" ".join(f"{entry:14.6e}" for entry in row) for row in model)]


def section(label: str, lines: Sequence[str]) -> list[tuple[str, str]]:
    return [("" if number else label, line) for number, line in enumerate(lines)]


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1000:.{0 if seconds >= 0.01 else 1}f} ms"
