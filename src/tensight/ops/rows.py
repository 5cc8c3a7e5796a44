"""`softmax`, `layer_norm` and `normalize`: each one kernel that takes a line in a few passes, from the cache."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from numpy.lib.array_utils import normalize_axis_index

from tensight import kernel as k
from tensight.array import Array, empty, launch, operands, replayed, shortcut
from tensight.ops.copy import contiguous

_BLOCK = 64  # turns of a loop whose terms are added in a row


class _Layout(NamedTuple):
    by_teams: bool
    """Whether a team's lanes share a line. Otherwise each item has its own."""
    width: int
    """Neighbouring elements that a lane takes at once."""


class _Line:
    """A line of a contiguous (outer, length, inner) array."""

    def __init__(self, source: k.Ref, length: k.Value, inner: k.Value, layout: _Layout) -> None:
        self._source, self.length, self._layout = source, length, layout
        x, y = k.position()
        self._stride: k.Operand
        self._start, self._stride = (y * length, 1) if layout.by_teams else (y * length * inner + x, inner)
        self._step = k.target().lanes * layout.width if layout.by_teams else 1

    def _pieces(self, start: k.Operand, stop: k.Value) -> Iterator[tuple[k.Value, list[k.Value]]]:
        by_teams, width = self._layout
        for first in k.loop(start, stop, self._step):
            at = first + k.position()[0] * width if by_teams else first
            with k.if_(at < stop):
                yield at, self._source.load_wide(self._start + at * self._stride, width, aligned=True)

    def greatest(self, function: Callable[[k.Value], k.Value]) -> k.Value:
        """NaN may be left out; it reaches every result through the sum that follows."""
        best = k.var(-math.inf, k.register_type(self._source.dtype))
        for _, values in self._pieces(0, self.length):
            best.set(
                k.maximum(best, *(k.where(k.is_nan(value), -math.inf, function(value)) for value in values))
            )
        return k.team.greatest(best.get()) if self._layout.by_teams else best.get()

    def total(self, function: Callable[[k.Value], k.Value]) -> k.Value:
        total = k.var(0, k.register_type(self._source.dtype))
        for block in k.loop(0, self.length, _BLOCK * self._step):
            part = k.var(0, total.dtype)
            for _, values in self._pieces(block, k.minimum(block + _BLOCK * self._step, self.length)):
                part.set(part + k.add_up(map(function, values)))
            total.set(total + part)
        return k.team.total(total.get()) if self._layout.by_teams else total.get()

    def write(self, target: k.Ref, function: Callable[[k.Value, k.Value], k.Value]) -> None:
        for at, values in self._pieces(0, self.length):
            results = [function(value, at + number) for number, value in enumerate(values)]
            target.store_wide(self._start + at * self._stride, results, aligned=True)


def _softmax(line: _Line, out: k.Ref) -> None:
    top = line.greatest(lambda x: x)
    share = 1.0 / line.total(lambda x: k.exp(x - top))
    line.write(out, lambda x, _: k.exp(x - top) * share)


def _normalize(line: _Line, out: k.Ref) -> None:
    # Scaled by the largest first, so that no square overflows or vanishes.
    unit = (
        1.0 / k.clamp(line.greatest(abs), 2.0**-126, 2.0**126)
        if out.dtype != k.f64
        else 1.0 / k.maximum(line.greatest(abs), 1e-300)
    )
    square = line.total(lambda x: (x * unit) * (x * unit))
    share = 1.0 / k.sqrt(k.where((square == 0.0) & ~k.is_nan(square), 1.0, square))
    line.write(out, lambda x, _: k.pinned(x * unit) * share)


def _layer_norm(line: _Line, out: k.Ref, weight: k.Ref | None, bias: k.Ref | None, *, eps: float) -> None:
    rough = line.total(lambda x: x) / line.length
    # The mean of what is left corrects the first, which matters when the spread is small beside the mean.
    rest = line.total(lambda x: k.pinned(x - rough)) / line.length

    def centred(x: k.Value) -> k.Value:
        return k.pinned(x - rough) - rest

    share = 1.0 / k.sqrt(line.total(lambda x: centred(x) * centred(x)) / line.length + eps)
    line.write(
        out,
        lambda x, at: (
            centred(x) * share * (1 if weight is None else weight[at]) + (0 if bias is None else bias[at])
        ),
    )


_RULES: dict[str, Callable[..., None]] = {
    "softmax": _softmax,
    "normalize": _normalize,
    "layer_norm": _layer_norm,
}


def _lines(
    out: k.Ref,
    source: k.Ref,
    length: k.Value,
    inner: k.Value,
    *more: Any,
    rule: str,
    layout: _Layout,
    **constants: Any,
) -> None:
    _RULES[rule](_Line(source, length, inner, layout), out, *more, **constants)


_by_items, _by_teams = k.kernel(block=(32, 4))(_lines), k.kernel(team=True)(_lines)


@replayed
def along_lines(rule: str, array: Array, axis: int, *more: Array | None, **constants: float) -> Array:
    if not k.is_float(array.dtype):
        raise TypeError(f"{rule}: needs floats, not {array.dtype}")
    axis, array, device = normalize_axis_index(axis, array.ndim, rule), contiguous(array), array.device
    shape = (math.prod(array.shape[:axis]), array.shape[axis], math.prod(array.shape[axis + 1 :]))
    (outer, length, inner), out = shape, empty(array.shape, array.dtype, device)
    width = (
        math.gcd(length, array.alignment // array.dtype.itemsize)
        if inner == 1 and device.target.is_gpu
        else 1
    )
    if 5 * length > device.loop_limit * (device.target.lanes * width if inner == 1 else 1):
        raise ValueError(
            f"{rule}: axis {axis} of shape {array.shape} is too long for the loop limit of {device}"
        )
    more = tuple(None if x is None else contiguous(x) for x in more)
    together = max(1, device.window_limit // max(length * inner * array.dtype.itemsize, 1))
    for start in range(0, outer if length else 0, together):
        target, source = (x.restrided(shape)[start : start + together] for x in (out, array))
        kernel, grid = (_by_teams, len(source)) if inner == 1 else (_by_items, (inner, len(source)))
        launch(
            kernel,
            grid,
            target,
            source,
            length,
            inner,
            *more,
            rule=rule,
            layout=_Layout(inner == 1, width),
            **constants,
        )
    return out


@shortcut
def softmax(x: Any, axis: int = -1) -> Any:
    """exp(x), scaled to sum to 1 along an axis.

    >>> softmax([0.0, 0.0, -math.inf])
    array([0.5, 0.5, 0. ])
    """
    (array,), restore = operands("softmax", x)
    return restore(along_lines("softmax", array, axis))


@shortcut
def normalize(x: Any, axis: int = -1) -> Any:
    """`x` scaled to Euclidean length 1 along an axis, at any magnitude. A line of zeros stays zero.

    >>> normalize([[3.0, 4.0], [0.0, 0.0]])
    array([[0.6, 0.8],
           [0. , 0. ]])
    """
    (array,), restore = operands("normalize", x)
    return restore(along_lines("normalize", array, axis))


@shortcut
def layer_norm(x: Any, weight: Any = None, bias: Any = None, *, eps: float = 1e-5, axis: int = -1) -> Any:
    """(x - mean) / sqrt(variance + eps) * weight + bias along an axis, which `weight` and `bias` are as long as."""
    given = (x, weight, bias)
    arrays, restore = operands("layer_norm", *(item for item in given if item is not None))
    x, weight, bias = (None if item is None else arrays.pop(0) for item in given)
    for name, array in (("weight", weight), ("bias", bias)):
        if array is not None and array.shape != (x.shape[normalize_axis_index(axis, x.ndim, "layer_norm")],):
            raise ValueError(
                f"layer_norm: {name} of shape {array.shape} does not fit axis {axis} of shape {x.shape}"
            )
    return restore(along_lines("layer_norm", x, axis, weight, bias, eps=float(eps)))
