"""The interpolation filters. They work on a kernel's values."""

from typing import Any, Literal, TypeAlias

from tensight import kernel as k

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


def weight_at(mode: Interpolation, distance: k.Value, unit: k.Value, slope: float, dtype: k.DType) -> k.Value:
    """The filter at `distance / unit`, which are integers.

    It is factored at its roots, and the distances to them are exact. So a small weight keeps its relative accuracy, and
    a zero is exactly so: 1e-16 of a pixel of 1e20 would ruin an output.
    """

    def from_root(root: int) -> k.Value:
        return (distance - root * unit).to(dtype) / unit.to(dtype)

    if mode == "bilinear":
        return k.where(distance == 0, 1, k.maximum(-from_root(1), 0))
    near = from_root(1) * (((slope + 2) * from_root(0) - 1) * from_root(0) - 1)
    far = k.where(distance < 2 * unit, slope * from_root(1) * from_root(2) * from_root(2), 0)
    return k.where(distance == 0, 1, k.where(distance < unit, near, far))


def weights(mode: Interpolation, fraction: Any) -> list[Any]:
    """The weights of the 2 or 4 pixels around a point that is `fraction` past the centre of one of them."""
    if mode == "bilinear":
        return [1 - fraction, fraction]
    near, far = (fraction, 1 - fraction), (1 + fraction, 2 - fraction)
    first, last = (cubic_far(distance, SHARP_CUBIC) for distance in far)
    return [first, *(cubic_near(distance, SHARP_CUBIC) for distance in near), last]
