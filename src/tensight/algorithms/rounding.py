"""Rounding sizes, in plans and in kernels."""

from typing import Any


def ceil_div(count: Any, size: Any) -> Any:
    return (count + (size - 1)) // size


def round_up(count: Any, size: Any) -> Any:
    return ceil_div(count, size) * size


def power_of_two(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()
