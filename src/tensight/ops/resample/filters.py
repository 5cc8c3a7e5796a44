"""The interpolation filters. Each works on NumPy arrays and on a kernel's values alike."""

from typing import Any, Literal, TypeAlias

Interpolation: TypeAlias = Literal["nearest", "bilinear", "bicubic"]

TAPS = {"nearest": 1, "bilinear": 2, "bicubic": 4}
"""The pixels that an output reads along each axis, without antialiasing."""
SHARP_CUBIC = -0.75
"""The parameter of PyTorch's and OpenCV's cubic filter: its slope at a distance of 1."""
SMOOTH_CUBIC = -0.5
"""The parameter of Pillow's cubic filter, which PyTorch too uses when it antialiases."""


def cubic_near(distance: Any, slope: float) -> Any:
    """Keys's cubic, for distances up to 1."""
    return ((slope + 2) * distance - (slope + 3)) * distance * distance + 1


def cubic_far(distance: Any, slope: float) -> Any:
    """Keys's cubic, for distances from 1 to 2."""
    return slope * (distance - 1) * (distance - 2) * (distance - 2)


def weights(mode: Interpolation, fraction: Any) -> list[Any]:
    """The weights of the 2 or 4 pixels around a point that is `fraction` past the centre of one of them."""
    if mode == "bilinear":
        return [1 - fraction, fraction]
    near, far = (fraction, 1 - fraction), (1 + fraction, 2 - fraction)
    first, last = (cubic_far(distance, SHARP_CUBIC) for distance in far)
    return [first, *(cubic_near(distance, SHARP_CUBIC) for distance in near), last]
