"""`track`: following points from one image to the next."""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, Generic, NamedTuple

import numpy as np

from tensight import kernel as k
from tensight.algorithms.copy import contiguous_as
from tensight.algorithms.rounding import runs
from tensight.array import Array, empty, from_host, launch, limits, operands
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.geometry.operands import is_host_data, narrowed
from tensight.graph import primitive
from tensight.vision.image import ImageLike
from tensight.vision.lucas_kanade import WINDOWS, TrackedPoints, lucas_kanade
from tensight.vision.pyramid import (
    DEFAULT_LEVELS,
    Level,
    Pyramid,
    as_image,
    check_levels,
    device_of,
    pyramid_of,
    size_of,
)

_WORK_PER_PIXEL = 80  # multiply-adds for a pixel of a window, at each level


class Tracks(NamedTuple, Generic[ArrayT]):
    """The result of `track`."""

    points: ArrayT
    """float32, (n, 2): where each point is in the second image. It means nothing unless `valid`."""
    valid: ArrayT
    """bool, (n,)"""


@primitive
def _tracked(
    image0: Array | Pyramid, image1: Array | Pyramid, starts: Array, guesses: Array | None, levels: int, window: int,
    max_error: float | None,
) -> Tracks[Array]:  # fmt: skip
    first, second = (x if isinstance(x, Pyramid) else pyramid_of(x, levels) for x in (image0, image1))
    count, device, levels = starts.shape[0], starts.device, min(levels, first.levels, second.levels)
    starts = contiguous_as(starts, k.f32)
    out = Tracks(empty((count, 2), k.f32, device), empty((count,), k.bool_, device))
    arrays = starts, starts if guesses is None else contiguous_as(guesses, k.f32), *out
    layout = first.pixels.shape[1], Level(0, first.width, first.height), levels
    passes = [((first.pixels, second.pixels), 0, 0.0)]
    if max_error is not None:
        passes.append(((second.pixels, first.pixels), 1, max_error))
    work = levels * window * window * _WORK_PER_PIXEL
    for start, size in runs(count, limits.most_per_launch(device, work=work)):
        points = TrackedPoints(*(array[start : start + size] for array in arrays))
        for images, *check in passes:
            launch(lucas_kanade, size, points, images, *layout, *check, window=window, work=size * work)
    return out


def as_points(operation: str, name: str, points: Any) -> tuple[Any, Callable[[Any], Any]]:
    """(n, 2) points, as NumPy's if they are host data and otherwise as an `Array`; and the way back to their kind."""
    restore: Callable[[Any], Any] = np.asarray
    if is_host_data(points):
        points = narrowed(points)
        points = points.reshape(0, 2) if points.shape == (0,) else points
    else:
        (points,), restore = operands(operation, points)
    if points.ndim != 2 or points.shape[1] != 2:
        raise ValueError(f"{operation}: {name} must be (n, 2), not {points.shape}")
    return points, restore


def together(operation: str, *given: Any) -> list[Any]:
    """Images, pyramids and points on the device that is to work on them. None stays None."""
    device, arrays = device_of(*given), []
    for x in given:
        if x is not None:
            arrays.append(
                x.pixels
                if isinstance(x, Pyramid)
                else x.to(device)
                if isinstance(x, Array)
                else from_host(x, device)
            )
    # This also orders the work of different libraries' streams.
    placed = iter(operands(operation, *arrays).arrays)
    return [
        x if x is None else Pyramid(next(placed), *x[1:]) if isinstance(x, Pyramid) else next(placed)
        for x in given
    ]


def track(
    image0: ImageLike | Pyramid,
    image1: ImageLike | Pyramid,
    points: ArrayT | HostData,
    *,
    guess: ArrayLike | None = None,
    window: int = 16,
    levels: int = DEFAULT_LEVELS,
    max_error: float | None = 1.0,
) -> Tracks[ArrayT]:
    """Follow points from one image to another, by pyramidal Lucas-Kanade. The exposure may change between them.

    It runs on the device of a pyramid or of an array on a GPU, and otherwise where NumPy's arrays go.

    Args:
        image0, image1: Of one size. Each an image as `extract` takes it, or the result of `build_pyramid`.
        points: (n, 2), as (x, y) in `image0`, such as those of `find_corners`.
        guess: (n, 2): where to start looking in `image1`. None starts at `points`.
        window: The side of the square that is compared, from 5 to 32 pixels.
        levels: The most pyramid levels. Each doubles the motion that can be followed.
        max_error: A point is tracked back, and must return to within so many pixels. None saves that half of the time.

    Returns:
        `Tracks`, as the kind of array that `points` is. A point is not `valid` if it is outside either image, has
        too little texture, resembles nothing nearby, or does not return.

    >>> scene = np.kron(np.random.default_rng(0).random((20, 20)), np.ones((5, 5)))
    >>> found = ts.vision.track(scene[:90, :90], 0.5 * scene[2:92, 3:93], [[40, 50], [-9, 0]])
    >>> found.points[0].round().tolist(), found.valid.tolist()
    ([37.0, 48.0], [True, False])
    """
    if not (isinstance(window, Integral) and window in WINDOWS):
        raise ValueError(
            f"track: window must be an integer from {WINDOWS[0]} to {WINDOWS[-1]}, not {window!r}"
        )
    if max_error is not None and not (isinstance(max_error, Real) and 0 < float(max_error) < math.inf):
        raise ValueError(f"track: max_error must be a positive, finite number or None, not {max_error!r}")
    options = check_levels("track", levels), int(window), None if max_error is None else float(max_error)
    first, second = as_image(image0), as_image(image1)
    if size_of(first) != size_of(second):
        raise ValueError(
            f"track: the images must have one height and width, not {size_of(first)} and {size_of(second)}"
        )
    starts, restore = as_points("track", "points", points)
    guesses = None if guess is None else as_points("track", "guess", guess)[0]
    if guesses is not None and guesses.shape != starts.shape:
        raise ValueError(f"track: guess must have the shape of points, {starts.shape}, not {guesses.shape}")
    first, second, placed, guesses = together("track", first, second, starts, guesses)
    found = _tracked(first, second, placed, guesses, *options)
    if isinstance(starts, Array) and starts.device != placed.device:
        found = Tracks(found.points.to(starts.device), found.valid.to(starts.device))
    return Tracks(restore(found.points), restore(found.valid))
