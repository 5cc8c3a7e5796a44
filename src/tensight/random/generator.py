"""`Generator`: the usual methods of NumPy's."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tensight import kernel as k
from tensight.algorithms.views import as_shape
from tensight.array import Array, asarray
from tensight.array.dtypes import as_dtype, fitted
from tensight.array.interop.kinds import default_device
from tensight.array.recording import recording
from tensight.array.typing import ArrayLike
from tensight.backends import Device, get_device
from tensight.ops.elementwise.api import log
from tensight.ops.indexing import take
from tensight.ops.shape.creation import arange
from tensight.random.threefry import Distribution, drawn
from tensight.routines.shapes import broadcast_shapes
from tensight.routines.sorting import argsort, searchsorted

Size = int | Sequence[int] | None
_WORD = 1 << 32


class Generator:
    """Random `Array`s on one device, from `default_rng`. The methods are those of `numpy.random.Generator`.

    Its numbers are not NumPy's. A seed gives the same integers and uniform numbers on every device, and normal ones
    that differ only by rounding. Floats are float64 where the device has that, unless a `dtype` is given.
    """

    def __init__(
        self, seed: int | Sequence[int] | None = None, *, device: str | Device | None = None
    ) -> None:
        self.device = get_device(device or default_device())
        self._key = asarray(np.random.SeedSequence(seed).generate_state(2).view(np.int32), device=self.device)
        self._draws = itertools.count()

    def __getstate__(self) -> tuple[Array, int]:
        self._draws = itertools.count(draws := next(self._draws))
        return self._key, draws

    def __setstate__(self, state: tuple[Array, int]) -> None:
        self._key, self._draws, self.device = state[0], itertools.count(state[1]), state[0].device

    def _draw(self, distribution: Distribution, size: Size, dtype: k.DType, span: int = 0) -> Array:
        if recording.get() is not None:
            raise RuntimeError(
                "a compiled function would repeat its random numbers; draw them outside, and pass them in"
            )
        shape = () if size is None else as_shape(size)
        if min(shape, default=0) < 0 or math.prod(shape) > _WORD:
            raise ValueError(f"{distribution}: one call draws from 0 to 2**32 numbers, not shape {shape}")
        return drawn(
            self._key, next(self._draws), shape, distribution, dtype, span - _WORD * (span >= _WORD // 2)
        )

    def _floats(self, distribution: Distribution, size: Size, dtype: DTypeLike | None) -> Array:
        chosen = fitted(k.f64, self.device) if dtype is None else as_dtype(dtype, self.device)
        if chosen not in (k.f32, k.f64):
            raise TypeError(f"{distribution}: dtype must be float32 or float64, not {chosen}")
        return self._draw(distribution, size, chosen)

    def _scaled(self, distribution: Distribution, given: tuple[Any, Any], size: Size, dtype: Any) -> Array:
        """Numbers that start from the first of `given`, and are scaled by the second or go up to it."""
        shapes = [np.shape(x) for x in given]
        values = self._floats(distribution, broadcast_shapes(*shapes) if size is None else size, dtype)
        if broadcast_shapes(values.shape, *shapes) != values.shape:
            raise ValueError(f"{distribution}: parameters of shapes {shapes} do not fit size {size}")
        first, second = (
            x if x.__class__ in (int, float) else asarray(x, values.dtype, self.device) for x in given
        )
        return asarray(values * (second - first if distribution == "uniform" else second) + first)

    def random(self, size: Size = None, dtype: DTypeLike | None = None) -> Array:
        """Uniform numbers from 0 up to but not including 1."""
        return self._floats("uniform", size, dtype)

    def uniform(
        self, low: ArrayLike = 0.0, high: ArrayLike = 1.0, size: Size = None, dtype: DTypeLike | None = None
    ) -> Array:
        """Uniform numbers between two bounds."""
        return self._scaled("uniform", (low, high), size, dtype)

    def standard_normal(self, size: Size = None, dtype: DTypeLike | None = None) -> Array:
        """Normal numbers of mean 0 and deviation 1."""
        return self._floats("normal", size, dtype)

    def normal(
        self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, size: Size = None, dtype: DTypeLike | None = None
    ) -> Array:
        """Normal numbers of mean `loc` and deviation `scale`."""
        return self._scaled("normal", (loc, scale), size, dtype)

    def integers(
        self, low: int, high: int | None = None, size: Size = None, dtype: DTypeLike | None = None,
        endpoint: bool = False,
    ) -> Array:  # fmt: skip
        """Integers from `low` up to but not including `high`, or from 0 up to `low`, out of fewer than 2**32."""
        first, stop = map(operator.index, (0, low) if high is None else (low, high))
        chosen = fitted(k.i64, self.device) if dtype is None else as_dtype(dtype, self.device)
        limits, stop = np.iinfo(chosen), stop + endpoint
        if not (limits.min <= first < stop <= limits.max + 1 and stop - first < _WORD):
            raise ValueError(f"integers: from {first} up to {stop} must be 1 to 2**32 - 1 values of {chosen}")
        offsets = asarray(self._draw("integers", size, k.u32, stop - first), chosen)
        return asarray(offsets + first) if first else offsets

    def permutation(self, x: int | ArrayLike, axis: int = 0) -> Array:
        """The integers below `x` in random order, or a copy of an array that is shuffled along an axis."""
        array = (
            arange(int(x), device=self.device)
            if isinstance(x, int | np.integer)
            else asarray(x, device=self.device)
        )
        # Equal keys keep their order, so one round would favour the order that was there.
        first, second = (
            argsort(self._draw("integers", array.shape[axis], k.u32, _WORD - 1)) for _ in range(2)
        )
        return take(array, take(first, second, mode="clip"), axis, mode="clip")

    def shuffle(self, x: Array, axis: int = 0) -> None:
        """`permutation`, in place."""
        x[...] = self.permutation(x, axis)

    def choice(
        self,
        a: int | ArrayLike,
        size: Size = None,
        replace: bool = True,
        p: ArrayLike | None = None,
        axis: int = 0,
    ) -> Array:
        """Samples of an array along an axis, or of the integers below `a`. `p` holds each one's weight."""
        array = None if isinstance(a, int | np.integer) else asarray(a, device=self.device)
        count = operator.index(a) if array is None else array.shape[axis]  # type: ignore[arg-type]
        shape = () if size is None else as_shape(size)
        weights = None if p is None else asarray(p, fitted(k.f64, self.device), self.device)
        if weights is not None and not (
            weights.shape == (count,) and weights.min() >= 0 < weights.sum() < math.inf
        ):
            raise ValueError(f"choice: p must be {count} finite weights, none negative and not all 0")
        available = count if weights is None else int((weights > 0).sum())
        if not replace and math.prod(shape) > available:
            raise ValueError(f"choice: cannot take shape {shape} out of {available} without replacement")
        if weights is None:
            chosen = self.integers(count, size=shape) if replace else self.permutation(count)
        elif replace:
            totals = weights.cumsum()
            chosen = searchsorted(totals / totals[-1], self.random(shape), side="right")
        else:  # those whose exponential waiting times are shortest
            chosen = argsort(asarray(-log(self.random(count)) / weights))
        chosen = chosen if replace else chosen[: math.prod(shape)].reshape(shape)
        return chosen if array is None else take(array, chosen, axis, mode="clip")


def default_rng(seed: int | Sequence[int] | None = None, *, device: str | Device | None = None) -> Generator:
    """A source of random `Array`s.

    Args:
        seed: As for `numpy.random.default_rng`. None takes one from the system.
        device: Where the numbers are made; by default that of `ts.on`, or else the CPU.

    Returns:
        A `Generator`, with `random`, `uniform`, `standard_normal`, `normal`, `integers`, `permutation`, `shuffle` and
        `choice`.

    >>> sorted(ts.random.default_rng(0).permutation(3).tolist())
    [0, 1, 2]
    """
    return Generator(seed, device=device)
