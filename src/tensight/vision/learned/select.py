"""From a score map to a list of keypoints."""

from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.compact import compact
from tensight.array import Array, empty, launch
from tensight.graph import primitive
from tensight.models.bilinear import FeatureMap, as_feature_map, interpolate
from tensight.ops.sorting import top_indices
from tensight.vision.learned.suppress import suppress


class KeypointRules(NamedTuple):
    """An extractor's rules for which pixels become keypoints."""

    radius: int
    """Of the non-maximum suppression."""
    threshold: float
    border_before: int
    """Pixels left out at the top and left."""
    border_after: int
    """Pixels left out at the bottom and right."""
    temperature: float | None = None
    """Of the soft-argmax that refines a keypoint within `radius`, which the borders must cover. None: no refinement."""
    default_limit: int | None = None
    """The most keypoints, when the caller sets no limit."""
    is_strict: bool = False
    """Whether a peak must exceed all else within `radius`, which the borders must cover. Otherwise, see `suppress`."""


class Peaks(NamedTuple):
    """A score map's peaks, row by row. The first `total[0]` are in use, and the rest are padding."""

    pixels: Array
    """Indices into the flattened map."""
    scores: Array
    total: Array


class _PeakInputs(NamedTuple):
    suppressed: Any
    """The score map after `suppress`, or as it was under strict rules."""
    scores: FeatureMap
    mask: Any
    """None, or the mask and its row stride."""


def _window(scores: FeatureMap, pixel: k.Value, radius: int) -> dict[tuple[int, int], k.Value]:
    shifts = range(-radius, radius + 1)
    return {(dx, dy): scores.values[pixel + dy * scores.width + dx] for dy in shifts for dx in shifts}


def _refined_position(scores: FeatureMap, pixel: k.Value, rules: KeypointRules) -> tuple[k.Value, k.Value]:
    """A peak's (x, y), moved by the soft-argmax of the scores around it if the rules have one."""
    row = pixel // scores.width
    x, y = (pixel - row * scores.width).to(k.f32), row.to(k.f32)
    if rules.temperature is None:
        return x, y
    patch = _window(scores, pixel, rules.radius)
    peak = reduce(k.maximum, patch.values())
    weights = {shift: k.exp((score - peak) / rules.temperature) for shift, score in patch.items()}
    total = k.add_up(weights.values())
    dx, dy = (k.add_up(weight * shift[axis] for shift, weight in weights.items()) for axis in (0, 1))
    return x + dx / total, y + dy / total


@dataclass(frozen=True)
class _IsKeypoint:
    """The predicate for `compact`: 1 or 0. Unlike a closure it compares by value, so its kernel is compiled once."""

    rules: KeypointRules

    def __call__(self, inputs: _PeakInputs, pixel: k.Value) -> k.Value:
        rules, scores = self.rules, inputs.scores
        count = k.var(0, k.i32)
        with k.if_(inputs.suppressed[pixel] > rules.threshold):
            y = pixel // scores.width
            x = pixel - y * scores.width
            before, after = k.minimum(x, y), k.minimum(scores.width - x, scores.height - y) - 1
            with k.if_((before >= rules.border_before) & (after >= rules.border_after)):
                count.set(1)
                if rules.is_strict:
                    window = _window(scores, pixel, rules.radius)
                    count.set((window.pop((0, 0)) > reduce(k.maximum, window.values())).to(k.i32))
                if inputs.mask is not None:
                    mask, row_stride = inputs.mask
                    column, row = (k.rint(at).to(k.i32) for at in _refined_position(scores, pixel, rules))
                    count.set(k.where(mask[row * row_stride + column] != 0, count, 0))
        return count.get()


def _emit_peak(inputs: _PeakInputs, out: tuple[k.Ref, k.Ref], pixel: k.Value, slot: k.Value) -> None:
    out[0][slot], out[1][slot] = pixel, inputs.suppressed[pixel]


@primitive
def find_peaks(scores: Array, mask: Array | None, rules: KeypointRules) -> Peaks:
    """The peaks of a contiguous (H, W) map that pass the threshold, the borders and the mask."""
    size, device = scores.size, scores.device
    peaks = Peaks(empty((size,), k.i32, device), empty((size,), k.f32, device), empty((1,), k.i32, device))
    masking = None if mask is None else (mask, mask.shape[1])
    suppressed = scores if rules.is_strict else suppress(scores, rules.radius)
    inputs = _PeakInputs(suppressed, as_feature_map(scores[None]), masking)
    compact(size, _IsKeypoint(rules), inputs, _emit_peak, (peaks.pixels, peaks.scores), peaks.total)
    return peaks


@k.kernel(block=(64, 1))
def _peaks_to_keypoints(
    out: tuple[k.Ref, k.Ref, k.Ref, k.Ref],
    scores: FeatureMap,
    pixels: k.Ref,
    selected: k.Ref | None,
    count: k.Ref,
    *,
    rules: KeypointRules,
) -> None:
    points, strengths, scales, angles = out
    keypoint, _ = k.position()
    # Padding gets descriptors too, so its position must lie in the image.
    x, y = k.var(0.0), k.var(0.0)
    with k.if_(keypoint < count[0]):
        found = _refined_position(scores, pixels[keypoint if selected is None else selected[keypoint]], rules)
        x.set(found[0])
        y.set(found[1])
    points.store_wide(2 * keypoint, [x, y])
    strengths[keypoint] = interpolate(scores, 0, x.get(), y.get())
    scales[keypoint], angles[keypoint] = 1.0, 0.0


@primitive
def strongest_keypoints(
    scores: Array, peaks: Peaks, rules: KeypointRules, max_peaks: int, capacity: int
) -> tuple[Array, Array, Array, Array]:
    """The positions, scores, scales and angles of the `capacity` strongest peaks, padded to `capacity`.

    `max_peaks` is at least `peaks.total[0]`.
    """
    device, selected, count = scores.device, None, peaks.total
    if capacity < max_peaks:
        count = empty((1,), k.i32, device)
        selected = top_indices(peaks.scores[:max_peaks], peaks.total, capacity, count)
    strengths, scales, angles = (empty((capacity,), k.f32, device) for _ in range(3))
    out, source = (
        (empty((capacity, 2), k.f32, device), strengths, scales, angles),
        as_feature_map(scores[None]),
    )
    launch(_peaks_to_keypoints, capacity, out, source, peaks.pixels, selected, count, rules=rules)
    return out
