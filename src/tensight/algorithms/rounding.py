"""Rounding sizes, in plans and in kernels."""

from collections.abc import Iterator
from typing import Any


def ceil_div(count: Any, size: Any) -> Any:
    return (count + (size - 1)) // size


def round_up(count: Any, size: Any) -> Any:
    return ceil_div(count, size) * size


def power_of_two(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


def round_up_coarsely(count: int) -> int:
    """The least of 1, 2, 3, 4, 6, 8, 12 and so on that is at least `count`. Compiled in, it gives few variants."""
    whole = power_of_two(count)
    return whole - whole // 4 if 4 * count <= 3 * whole else whole


def runs(count: int, most: int) -> Iterator[tuple[int, int]]:
    """The start and the length of each run of at most `most`, out of `count`. Only the number of runs is guarded."""
    start = 0
    while count - start > most:
        yield start, most
        start += most
    if count:
        yield start, count - start
