"""From a score map to a list of keypoints."""

from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.compact import compact
from tensight.algorithms.radix_select import largest
from tensight.array import Array, empty, launch
from tensight.graph import primitive
from tensight.vision.learned.sample import Grid, as_grid, interpolate
from tensight.vision.learned.suppress import suppress


class Selection(NamedTuple):
    """An extractor's rules for which pixels become keypoints."""

    radius: int
    threshold: float
    border_before: int
    """Pixels left out at the top and left."""
    border_after: int
    temperature: float | None = None
    """Of the soft-argmax that moves a keypoint within `radius`, which the borders must cover. None: no move."""
    most: int | None = None
    """The limit when the caller gives none."""


class Peaks(NamedTuple):
    """The first `total[0]` of `pixels` and `scores` are in use, row by row."""

    pixels: Array
    scores: Array
    total: Array


class _Sources(NamedTuple):
    kept: Any
    scores: Grid
    mask: Any


def _position(scores: Grid, pixel: k.Value, selection: Selection) -> tuple[k.Value, k.Value]:
    row = pixel // scores.width
    x, y = (pixel - row * scores.width).to(k.f32), row.to(k.f32)
    if selection.temperature is None:
        return x, y
    shifts = range(-selection.radius, selection.radius + 1)
    patch = {(dx, dy): scores.values[pixel + dy * scores.width + dx] for dy in shifts for dx in shifts}
    peak = reduce(k.maximum, patch.values())
    weights = {shift: k.exp((score - peak) / selection.temperature) for shift, score in patch.items()}
    total = k.add_up(weights.values())
    dx, dy = (k.add_up(weight * shift[axis] for shift, weight in weights.items()) for axis in (0, 1))
    return x + dx / total, y + dy / total


@dataclass(frozen=True)
class _Qualifies:
    selection: Selection

    def __call__(self, sources: _Sources, pixel: k.Value) -> k.Value:
        selection, scores = self.selection, sources.scores
        count = k.var(0, k.i32)
        with k.if_(sources.kept[pixel] > selection.threshold):
            y = pixel // scores.width
            x = pixel - y * scores.width
            before, after = k.minimum(x, y), k.minimum(scores.width - x, scores.height - y) - 1
            with k.if_((before >= selection.border_before) & (after >= selection.border_after)):
                count.set(1)
                if sources.mask is not None:
                    mask, pitch = sources.mask
                    column, row = (k.rint(at).to(k.i32) for at in _position(scores, pixel, selection))
                    count.set((mask[row * pitch + column] != 0).to(k.i32))
        return count.get()


def _list_peak(sources: _Sources, out: tuple[k.Ref, k.Ref], pixel: k.Value, slot: k.Value) -> None:
    out[0][slot], out[1][slot] = pixel, sources.kept[pixel]


@primitive
def find_peaks(scores: Array, mask: Array | None, selection: Selection) -> Peaks:
    """The peaks of a contiguous (H, W) map that pass the threshold, the borders and the mask."""
    size, device = scores.size, scores.device
    peaks = Peaks(empty((size,), k.i32, device), empty((size,), k.f32, device), empty((1,), k.i32, device))
    masking = None if mask is None else (mask, mask.shape[1])
    sources = _Sources(suppress(scores, selection.radius), as_grid(scores[None]), masking)
    compact(size, _Qualifies(selection), sources, _list_peak, (peaks.pixels, peaks.scores), peaks.total)
    return peaks


@k.kernel(block=(64, 1))
def _place(
    out: tuple[k.Ref, k.Ref, k.Ref, k.Ref],
    scores: Grid,
    pixels: k.Ref,
    picks: k.Ref | None,
    count: k.Ref,
    *,
    selection: Selection,
) -> None:
    points, strengths, scales, angles = out
    item, _ = k.position()
    x, y = k.var(0.0), k.var(0.0)  # Padding is described too, so it must lie in the image.
    with k.if_(item < count[0]):
        found = _position(scores, pixels[item if picks is None else picks[item]], selection)
        x.set(found[0])
        y.set(found[1])
    points.store_wide(2 * item, [x, y])
    strengths[item], scales[item], angles[item] = interpolate(scores, 0, x.get(), y.get()), 1.0, 0.0


@primitive
def place(
    scores: Array, peaks: Peaks, selection: Selection, listed: int, room: int
) -> tuple[Array, Array, Array, Array]:
    """Positions, scores, scales and angles of the `room` strongest of at most `listed` peaks, padded to `room`."""
    device, picks, count = scores.device, None, peaks.total
    if room < listed:
        count = empty((1,), k.i32, device)
        picks = largest(peaks.scores[:listed], peaks.total, room, count)
    strengths, scales, angles = (empty((room,), k.f32, device) for _ in range(3))
    out = (empty((room, 2), k.f32, device), strengths, scales, angles)
    launch(_place, room, out, as_grid(scores[None]), peaks.pixels, picks, count, selection=selection)
    return out
