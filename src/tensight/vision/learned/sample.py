"""Reading maps between their pixels, and descriptors at keypoints."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.array import Array, empty, launch
from tensight.graph import primitive
from tensight.ops.reduction.normalization import unit_for

CORNERS = 4
_LEAST_SQUARED_LENGTH = 1e-24
_ORDINARY = 2.0**32


class Grid(NamedTuple):
    """A (C, H, W) array of any strides, as a kernel's argument."""

    values: Any
    plane: Any
    pitch: Any
    step: Any
    height: Any
    width: Any


class Placement(NamedTuple):
    """Where an image's (x, y) lies in a map: at `x * x_scale + x_shift`, and likewise for y."""

    x_scale: Any = 1.0
    x_shift: Any = 0.0
    y_scale: Any = 1.0
    y_shift: Any = 0.0


def as_grid(array: Array) -> Grid:
    plane, pitch, step = array.strides
    return Grid(array, plane, pitch, step, array.shape[1], array.shape[2])


def _between(at: k.Value, size: k.Value) -> list[tuple[k.Value, k.Value]]:
    at = k.clamp(at, 0.0, (size - 1).to(k.f32))
    low = at.to(k.i32)
    share = at - low.to(k.f32)
    return [(low, 1.0 - share), (k.minimum(low + 1, size - 1), share)]


def corners(grid: Grid, x: k.Value, y: k.Value) -> list[tuple[k.Value, k.Value]]:
    """The offsets of the four pixels around a point, row by row, and their bilinear weights."""
    columns = _between(x, grid.width)
    return [
        (row * grid.pitch + column * grid.step, row_weight * column_weight)
        for row, row_weight in _between(y, grid.height)
        for column, column_weight in columns
    ]


def interpolate(grid: Grid, channel: k.Operand, x: k.Value, y: k.Value) -> k.Value:
    return k.add_up(grid.values[grid.plane * channel + at] * weight for at, weight in corners(grid, x, y))


def _inverse_length(squares: k.Var) -> k.Value:
    return 1.0 / k.sqrt(k.maximum(k.subgroup.total(squares.get()), _LEAST_SQUARED_LENGTH))


def _blend(
    out: k.Ref, width: k.Value, source: k.Ref, stride: k.Operand, around: list[tuple[k.Value, k.Value]]
) -> None:
    """A subgroup normalises the vectors at some offsets, adds them up by their weights, and normalises the sum."""
    lane, point = k.position()
    lanes = k.target().lanes

    def vectors(channel: k.Value) -> list[k.Value]:
        return [source.load(at + channel * stride, channel < width) for at, _ in around]

    def measured(read: Callable[[k.Value], list[k.Value]]) -> list[k.Value]:
        """This lane's greatest magnitude in each vector. It also sets the lane's sums of `squares`."""
        largest = [k.var(0.0) for _ in around]
        for total in squares:
            total.set(0.0)
        for first in k.loop(0, width, lanes):
            for total, most, value in zip(squares, largest, read(first + lane), strict=True):
                total.set(total + value * value)
                most.set(k.maximum(most, abs(value)))
        return [most.get() for most in largest]

    def scaled(channel: k.Value) -> list[k.Value]:
        return [k.pinned(value * unit) for value, unit in zip(vectors(channel), units, strict=True)]

    # A user's map may have any magnitude. A vector whose squares could overflow or vanish is measured again, scaled.
    squares = [k.var(0.0) for _ in around]
    units = [unit_for(k.subgroup.greatest(most)) for most in measured(vectors)]
    units = [k.where((unit > 1 / _ORDINARY) & (unit < _ORDINARY), 1.0, unit) for unit in units]
    with k.if_((k.minimum(*units) < 1.0) | (k.maximum(*units) > 1.0)):
        measured(scaled)
    weights = [weight * _inverse_length(total) for (_, weight), total in zip(around, squares, strict=True)]
    total = k.var(0.0)
    for first in k.loop(0, width, lanes):
        value = k.add_up(map(k.Value.__mul__, scaled(first + lane), weights))
        total.set(total + value * value)
        with k.if_(first + lane < width):
            out[point * width + first + lane] = value
    scale = _inverse_length(total)
    for first in k.loop(0, width, lanes):
        with k.if_(first + lane < width):
            out[point * width + first + lane] *= scale


@k.kernel(subgroup=True)
def _from_map(out: k.Ref, width: k.Value, points: k.Ref, grid: Grid, placement: Placement) -> None:
    x, y = points.load_wide(2 * k.position()[1], 2)
    x, y = x * placement.x_scale + placement.x_shift, y * placement.y_scale + placement.y_shift
    _blend(out, width, grid.values, grid.plane, corners(grid, x, y))


@k.kernel(subgroup=True)
def _from_corners(out: k.Ref, width: k.Value, points: k.Ref, vectors: k.Ref) -> None:
    _, point = k.position()
    right, down = (at - k.floor(at) for at in points.load_wide(2 * point, 2))
    weights = [row * column for row in (1.0 - down, down) for column in (1.0 - right, right)]
    _blend(out, width, vectors, 1, [((point * CORNERS + n) * width, weights[n]) for n in range(CORNERS)])


@primitive
def sample_map(descriptors: Array, points: Array, placement: Placement) -> Array:
    """Unit descriptors at (n, 2) points from a (C, h, w) map, whose pixels are each normalised first."""
    out = empty((len(points), len(descriptors)), k.f32, points.device)
    launch(_from_map, len(points), out, len(descriptors), points, as_grid(descriptors), placement)
    return out


@primitive
def sample_corners(vectors: Array, points: Array) -> Array:
    """As `sample_map`, given only the four pixels around each point, row by row, as a contiguous (4 n, C)."""
    out = empty((len(points), vectors.shape[1]), k.f32, points.device)
    launch(_from_corners, len(points), out, vectors.shape[1], points, vectors)
    return out
