"""Separable blurs, which cost a filter's side where `conv2d` costs its area."""

import math

from tensight import kernel as k
from tensight.array import Array, launch


def half_gaussian(sigma: float) -> tuple[float, ...]:
    """Weights from the centre outward."""
    weights = [math.exp(-0.5 * (tap / sigma) ** 2) for tap in range(round(3.3 * sigma) + 1)]
    return tuple(weight / (2 * sum(weights) - weights[0]) for weight in weights)


@k.kernel(block=(32, 4), padded=True)
def _blur(
    target: k.Ref, source: k.Ref, pitch: k.Value, rows: k.Value, strip: k.Value, *, weights: tuple[float, ...]
) -> None:
    """An item walks down `strip` rows of a column.

    It is fast because both passes are one: each row is blurred across, and then added to running sums, kept
    in registers, for the rows that it reaches. Reads past a row's end land in the next, in the margin.
    """
    x, y = k.position()
    radius = len(weights) - 1
    taps = [*weights[:0:-1], *weights]
    sums = [k.var(0.0) for _ in taps[1:]]
    top = y * strip
    bottom = k.minimum(top + strip, rows)

    def blur_across(row: k.Value) -> k.Value:
        start = k.clamp(row, 1, rows - 2) * pitch + x
        source.prefetch(start + 48)
        near = source.load_wide(start - radius, len(taps))
        pairs = [near[radius], *(near[radius - tap] + near[radius + tap] for tap in range(1, radius + 1))]
        return k.add_up(map(k.Value.__mul__, pairs, weights))

    together = (
        4 if k.target().is_gpu else 1
    )  # a GPU waits long for a load, so it starts several rows' at once
    for first in k.loop(top - radius, bottom + radius, together):
        for later_by, across in enumerate([blur_across(first + row) for row in range(together)]):
            row = first + (later_by - radius)
            with k.if_((row >= top) & (row < bottom)):
                target.prefetch(row * pitch + x + 32)
                target[row * pitch + x] = sums[0] + across * taps[0]
            for held, later, tap in zip(sums, [*sums[1:], None], taps[1:], strict=True):
                held.set(across * tap + (0 if later is None else later))


def blur_into(target: Array, source: Array, weights: tuple[float, ...]) -> None:
    """Blur down and across with symmetric weights, given from the centre outward and compiled in.

    The images are contiguous float32, and a multiple of 32 wide. Nothing is padded: the caller keeps a margin, and
    results within `len(weights)` of an edge are arbitrary.
    """
    device, (rows, pitch) = target.device, target.shape
    # Longer strips repeat less work at their ends, but a GPU needs many items, and a CPU rows that stay cached.
    strip = max(2, min(48, rows * pitch // (32 * device.parallelism))) if device.target.is_gpu else 64
    launch(_blur, (pitch, -(-rows // strip)), target, source, pitch, rows, strip, weights=weights)
