"""Separable blurs, which cost a filter's side where `conv2d` costs its area."""

import math
from typing import NamedTuple

from tensight import kernel as k
from tensight.array import Array, launch
from tensight.backends import Device
from tensight.ops.rounding import ceil_div, round_up


def half_gaussian(sigma: float) -> tuple[float, ...]:
    """Weights from the centre outward."""
    weights = [math.exp(-0.5 * (tap / sigma) ** 2) for tap in range(round(3.3 * sigma) + 1)]
    return tuple(weight / (2 * sum(weights) - weights[0]) for weight in weights)


class Walk(NamedTuple):
    """What an item takes at once."""

    columns: int
    """Neighbouring columns share their loads, which otherwise limit a GPU."""
    rows: int
    """A GPU waits long for a load, so it starts several rows' at once."""


@k.kernel(block=(32, 4), padded=True)
def _blur(
    target: k.Ref,
    source: k.Ref,
    pitch: k.Value,
    rows: k.Value,
    strip: k.Value,
    *,
    weights: tuple[float, ...],
    walk: Walk,
) -> None:
    """An item walks down `strip` rows of its columns.

    It is fast because both passes are one: each row is blurred across, and then added to running sums, kept
    in registers, for the rows that it reaches. Reads past a row's end land in the next, in the margin.
    """
    x, y = k.position()
    radius, run = len(weights) - 1, walk.columns
    reach, taps = round_up(radius, run), [*weights[:0:-1], *weights]
    columns = [[k.var(0.0) for _ in taps[1:]] for _ in range(run)]
    top = y * strip
    bottom = k.minimum(top + strip, rows)
    # With one column an item, the width is whole workgroups.
    end = bottom + radius if run == 1 else k.where(x * run < pitch, bottom + radius, top - radius)

    def blur_across(row: k.Value) -> list[k.Value]:
        start = k.clamp(row, 1, rows - 2) * pitch + x * run
        source.prefetch(start + 48)
        near = [
            value
            for at in range(-reach, reach + 1, run)
            for value in source.load_wide(start + at, run, aligned=True)
        ]
        return [
            k.add_up(
                (near[at - tap] + near[at + tap] if tap else near[at]) * weight
                for tap, weight in enumerate(weights)
            )
            for at in range(reach, reach + run)
        ]

    for first in k.loop(top - radius, end, walk.rows):
        for later_by, blurred in enumerate([blur_across(first + row) for row in range(walk.rows)]):
            row, each = first + (later_by - radius), list(zip(columns, blurred, strict=True))
            with k.if_((row >= top) & (row < bottom)):
                target.prefetch(row * pitch + x + 32)
                done = [sums[0] + across * taps[0] for sums, across in each]
                target.store_wide(row * pitch + x * run, done, aligned=True)
            for sums, across in each:
                for held, later, tap in zip(sums, [*sums[1:], None], taps[1:], strict=True):
                    held.set(across * tap + (0 if later is None else later))


def _plan(device: Device, pixels: int, radius: int) -> tuple[Walk, int]:
    """Longer strips repeat less work at their ends, but a GPU needs many items, and a CPU rows that stay cached."""
    if not device.target.is_gpu:
        return Walk(1, 1), 64
    return Walk(4, 2), max(2, min(48, round(math.sqrt(pixels) * radius / 1100)))


def blur_into(target: Array, source: Array, weights: tuple[float, ...]) -> None:
    """Blur down and across with symmetric weights, given from the centre outward and compiled in.

    The images are contiguous, aligned float32, and a multiple of 32 wide. Nothing is padded: the caller keeps a
    margin, and results within `len(weights)` of an edge are arbitrary.
    """
    rows, pitch = target.shape
    walk, strip = _plan(target.device, target.size, len(weights) - 1)
    grid = pitch // walk.columns, ceil_div(rows, strip)
    launch(_blur, grid, target, source, pitch, rows, strip, weights=weights, walk=walk)
