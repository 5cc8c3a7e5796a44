"""The `--camera` option of `tensight match`: reading intrinsics, estimating the pose, and what is printed of it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import click
import numpy as np

from tensight.array import on
from tensight.cli.matching import TimedMatch
from tensight.geometry.camera import Camera
from tensight.geometry.poses import RelativePose, find_relative_pose

_FORMS = (
    "F, or F,CX,CY, or FX,FY,CX,CY, or a COLMAP model with its parameters, such as SIMPLE_RADIAL:F,CX,CY,K"
)
# A side of more focal lengths than this spans over 143 degrees, or for a fisheye about a full turn.
_WIDEST_VIEW = 6


class Intrinsics(NamedTuple):
    """A camera whose photo's size is not known yet."""

    model: str
    params: tuple[float, ...]
    """A lone focal length has the principal point at the photo's centre."""

    def camera(self, width: int, height: int) -> Camera:
        is_centred = self.model == "SIMPLE_PINHOLE" and len(self.params) == 1
        centre = ((width - 1) / 2, (height - 1) / 2) if is_centred else ()
        return Camera(self.model, width, height, (*self.params, *centre))


def parse(texts: Sequence[str]) -> list[Intrinsics]:
    """The intrinsics of photos A and B, from the option's one or two values."""
    if len(texts) > 2:
        raise click.BadParameter("give it once for both photos, or once for each", param_hint="--camera")
    found = []
    for text in texts[0], texts[-1]:
        model, _, numbers = text.rpartition(":")
        try:
            params = tuple(map(float, numbers.split(",")))
        except ValueError:
            params = ()
        if not params or (not model and len(params) not in (1, 3, 4)):
            raise click.BadParameter(f"expected {_FORMS}; not {text!r}", param_hint="--camera")
        found.append(
            Intrinsics(model.upper() or ("PINHOLE" if len(params) == 4 else "SIMPLE_PINHOLE"), params)
        )
        try:
            found[-1].camera(1, 1)
        except ValueError as error:
            raise click.BadParameter(str(error).removeprefix("Camera: "), param_hint="--camera") from None
    return found


def _check(camera: Camera, name: str) -> None:
    """Refuse intrinsics that cannot be this photo's: they would give a wrong pose with many inliers."""
    (fx, _, cx), (_, fy, cy), _ = camera.matrix
    width, height = camera.width, camera.height
    photo = f"photo {name}, which is {width} x {height} pixels"
    if not (-0.5 <= cx <= width and -0.5 <= cy <= height):
        raise click.BadParameter(
            f"the principal point ({cx:g}, {cy:g}) is outside {photo}; were the intrinsics made for another size?",
            param_hint="--camera",
        )
    # A fisheye's circle may fill only the shorter side.
    if (min if "FISHEYE" in camera.model else max)(width / fx, height / fy) > _WIDEST_VIEW:
        raise click.BadParameter(
            f"a focal length of {min(fx, fy):g} is too short for {photo}; give it in pixels, not millimetres: "
            f"the 35 mm equivalent times {max(width, height) / 36:.1f}",
            param_hint="--camera",
        )


def estimate(result: TimedMatch, intrinsics: Sequence[Intrinsics], seed: int) -> RelativePose:
    """From all the matches, since a homography's inliers, or a wrong matrix's, would bias it."""
    first, second = (
        each.camera(photo.pixels.shape[1], photo.pixels.shape[0])
        for each, photo in zip(intrinsics, result.photos, strict=True)
    )
    _check(first, "A")
    _check(second, "B")
    threshold = result.threshold if result.geometry == "fundamental" else None
    points0, points1 = result.matches.points0, result.matches.points1
    with on(result.device):
        return find_relative_pose(points0, points1, first, second, threshold=threshold or 1.0, seed=seed)


def describe(pose: RelativePose) -> list[str]:
    if pose.rotation is None or pose.translation is None:
        return ["No pose: too few matches agree with any to rule out chance."]
    angle = np.degrees(np.arccos(np.clip((np.trace(pose.rotation) - 1) / 2, -1, 1)))
    lines = [
        f"{pose.inliers.sum():,} inliers; B is turned {angle:.2f} degrees. With x_B = R x_A + t, R and t are:"
    ]
    for row, shift in zip(pose.rotation, pose.translation, strict=True):
        lines.append(" ".join(f"{entry:10.6f}" for entry in row) + f"   {shift:10.6f}")
    if pose.rotation_only:
        lines.append("The camera only turned, or moved too little to tell which way.")
    if pose.planar:
        lines.append("The inliers lie on one plane, so a second pose may fit them as well.")
    return lines


def summary(pose: RelativePose) -> dict[str, Any] | None:
    """For JSON. None without a pose."""
    if pose.rotation is None or pose.translation is None:
        return None
    return {
        "rotation": pose.rotation.tolist(),
        "translation": pose.translation.tolist(),
        "inliers": int(pose.inliers.sum()),
        "planar": pose.planar,
        "rotation_only": pose.rotation_only,
    }
