"""What a row of the breadth benchmark is made of, and the dice that choose it."""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

FLOATS = ("float32", "float16", "float32", "bfloat16", "float64")
"""float32 is drawn twice as often, as it is used more."""
INTEGERS = ("int32", "uint8", "int64", "int16", "int8", "uint16")
NUMBERS = FLOATS + INTEGERS
LAYOUTS = ("compact", "compact", "transposed", "compact", "cropped", "stepped")
SIZES = ("usual", "tiny", "large", "usual", "small")
_FACTORS = {"large": 10, "usual": 1, "small": 1 / 30}
_TINY = 600
USUAL_ON_CPU, USUAL_ON_GPU = 1_000_000, 10_000_000
"""Elements of the largest operand."""


class Operand(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    layout: str = "compact"
    """How it is a view of compact memory: its last two axes swapped, or its last axis cropped or stepped."""
    values: tuple[float, float] | str = "normal"
    """Or a range, "dominant" for matrices that are far from singular, or "definite" if either triangle must be."""
    data_axes: tuple[int, ...] | None = None
    """Those whose length depends on the data, unlike channels or a window. By default, all."""

    def axes_that_vary(self) -> Sequence[int]:
        return range(len(self.shape)) if self.data_axes is None else self.data_axes

    def varying(self, *axes: int) -> "Operand":
        return self._replace(data_axes=axes)

    def __str__(self) -> str:
        layout = "" if self.layout == "compact" else f" {self.layout}"
        return f"{'x'.join(map(str, self.shape))} {self.dtype}{layout}"


@dataclass(frozen=True)
class Case:
    """Each function takes the operands, and `numpy_like` takes NumPy or CuPy before them."""

    operands: Sequence[Operand]
    ours: Callable[..., Any]
    torch: Callable[..., Any] | None
    options: str = ""
    numpy_like: Callable[..., Any] | None = None
    opencv: Callable[..., Any] | None = None
    compared: Callable[[Any], Any] = field(default=lambda result: result)
    """The part of a result that has one right value."""
    slack: float = 1
    """Times the usual tolerance, where PyTorch rounds more or the problem is ill-conditioned."""
    sides: tuple[int, ...] = ()
    """Sizes that the functions take as numbers, after the operands."""
    dynamic: Callable[..., Any] | None = None
    """Stands in for `ours` where every call has a new size."""


class Draw:
    """The choices of one row. Sizes, dtypes and layouts go round in turn, so that few rows cover them all."""

    def __init__(self, seed: int, operation: str, number: int, device: str) -> None:
        self.device, usual = device, USUAL_ON_CPU if device == "cpu" else USUAL_ON_GPU
        self.native = "cpu" if device == "cpu" else "cuda"
        """Where PyTorch works. WebGPU is compared with CUDA on the same card."""
        self._operation, self._number = [seed, zlib.crc32(operation.encode())], number
        self.rng = np.random.default_rng([*self._operation, number])
        self._turns = 0
        self.size = self.turn(SIZES)
        self.elements = _TINY if self.size == "tiny" else int(usual * _FACTORS[self.size])

    def turn(self, options: Sequence[Any]) -> Any:
        """Each lap is in a new order, so that two choices do not move in step."""
        self._turns += 1
        lap, place = divmod(self._number, len(options))
        order = np.random.default_rng([*self._operation, self._turns, lap]).permutation(len(options))
        return options[order[place]]

    def pick(self, *options: Any) -> Any:
        return options[self.rng.integers(len(options))]

    def between(self, low: float, high: float) -> int:
        """Evenly in the logarithm. Half of the larger numbers are made multiples of 8, as many real ones are."""
        number = round(math.exp(self.rng.uniform(math.log(low), math.log(max(low, high)))))
        return -(-number // 8) * 8 if number > 16 and self.pick(True, False) else number

    def shape(self, axes: int, elements: float | None = None, least: int = 2) -> tuple[int, ...]:
        """Sides that differ by up to about ten times, and multiply to about `elements`."""
        left, sides = self.elements if elements is None else elements, []
        for remaining in range(axes, 1, -1):
            even = max(left, 1) ** (1 / remaining)
            sides.append(max(least, self.between(even / 3, even * 3)))
            left /= sides[-1]
        return (max(least, round(left)), *sides)

    def operand(
        self, shape: Sequence[int], dtype: str, values: tuple[float, float] | str = "normal"
    ) -> Operand:
        layout = self.turn(LAYOUTS)
        return Operand(
            tuple(shape), dtype, "compact" if layout == "transposed" and len(shape) < 2 else layout, values
        )


class Operation(NamedTuple):
    name: str
    family: str
    rows: int
    draw: Callable[[Draw], Case]
