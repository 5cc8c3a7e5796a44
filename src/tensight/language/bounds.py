"""Checking indices on the device, and reporting one that was out of bounds.

Each place in the source that indexes an axis has two words in a report: the greatest index that was too high, and the
complement of the least that was negative. Threads update them with atomic maxima, so every run gives the same error.
"""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensight import kernel as k

REPORT_SHAPE = (1024, 2)
NO_FAULT = -1


class Site(NamedTuple):
    """A place in the source that indexes one axis of an array."""

    file: str
    line: int
    array: str
    axis: int
    local_shape: tuple[int, ...] | None
    """None for an argument, whose shape is that of each call."""


def _users_line() -> tuple[str, int]:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


class BoundsCheck(NamedTuple):
    report: k.Ref
    sites: dict[Site, int]
    """Their rows in the report. All the variants of a kernel share and extend it."""

    def is_inside(
        self, array: str, index: Sequence[k.Value], shape: Sequence[k.Operand], local_shape: Any
    ) -> k.Value:
        """Whether an index is in bounds. One that is not is reported."""
        inside = k.constant(True, k.bool_)
        for axis, (at, size) in enumerate(zip(index, shape, strict=True)):
            row = self.sites.setdefault(Site(*_users_line(), array, axis, local_shape), len(self.sites))
            if row >= REPORT_SHAPE[0]:
                raise ValueError(
                    f"check_bounds: a kernel may index arrays in {REPORT_SHAPE[0]} places at most"
                )
            is_outside = (at < 0) | (at >= size)
            with k.if_(is_outside):
                word = k.minimum(k.where(at < 0, ~at, at), 2**31 - 1)
                self.report.atomic("max", (at < 0).to(k.i32) + 2 * row, word)
            inside = inside & ~is_outside
        return inside


def raise_if_faulty(
    kernel: str, report: NDArray[Any], sites: dict[Site, int], shapes: dict[str, tuple[int, ...]]
) -> None:
    for row, is_negative in np.argwhere(report != NO_FAULT)[:1]:
        site, word = (
            next(site for site, at in list(sites.items()) if at == row),
            int(report[row, is_negative]),
        )
        shape = shapes[site.array] if site.local_shape is None else site.local_shape
        raise IndexError(
            f"{kernel}: index {~word if is_negative else word}{' or beyond' * (word == 2**31 - 1)} is out of bounds "
            f'for axis {site.axis} of {site.array}, of shape {shape}, in "{site.file}", line {site.line}'
        )
