"""What the portable attention kernels share: a lane owns some queries, and keeps their running softmax."""

import math
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.array import Array, launch
from tensight.ops.attention.problem import LEVELS, Problem, launches
from tensight.ops.elementwise.schedule import Axis
from tensight.ops.products.form import offsets


class Shape(NamedTuple):
    """What is compiled in."""

    head: int
    value_head: int
    own: int
    """Queries in a lane."""
    causal: bool
    careful: bool = False
    """Whether to redo only doubted queries, keeping what is masked out of the sums even if it is NaN."""


class Sizes(NamedTuple):
    queries: Any
    keys: Any
    batch: tuple[Axis, ...]
    strides: tuple[tuple[Any, Any], ...]
    """Along the last two axes of each array."""
    scale: tuple[Any, Any]
    """As the sum of two float32s, for float64's sake."""


def is_nothing(x: k.Value) -> k.Value:
    """Whether it is minus infinity."""
    return ~k.is_finite(x) & ~k.is_nan(x) & (x < 0.0) if k.target().kind == "webgpu" else x == -math.inf


class Queries:
    """A team's block of one head's queries."""

    def __init__(self, arrays: Problem, sizes: Sizes, shape: Shape) -> None:
        (lane, team), lanes = k.position(), k.target().lanes
        blocks = (sizes.queries + lanes * shape.own - 1) // (lanes * shape.own)
        names = [name for name, array in arrays._asdict().items() if array is not None]
        self._bases = dict(zip(names, offsets(sizes.batch, team // blocks), strict=True))
        self._strides = dict(zip(names, sizes.strides, strict=True))
        self.arrays, self.sizes, self.shape = arrays, sizes, shape
        self.first = team % blocks * (lanes * shape.own)
        self.numbers = [self.first + number * lanes + lane for number in range(shape.own)]
        self.rows = [k.minimum(number, sizes.queries - 1) for number in self.numbers]
        self.dtype = k.register_type(arrays.out.dtype)
        self.reach = k.minimum(sizes.keys, self.first + lanes * shape.own) if shape.causal else sizes.keys
        """How many keys any of them attends to."""

    def all_rows(self, number: int) -> list[k.Value]:
        """Every lane's `rows[number]`."""
        lanes = k.target().lanes
        return [
            k.minimum(self.first + number * lanes + lane, self.sizes.queries - 1) for lane in range(lanes)
        ]

    def at(self, name: str, row: k.Operand, column: k.Operand) -> k.Value:
        pitch, stride = self._strides[name]
        place: k.Value = self._bases[name] + row * pitch + column * (stride if name == "mask" else 1)
        return place

    def masked(self, product: k.Value, row: k.Value, key: k.Value) -> k.Value:
        """A query's product with a key, as a score."""
        score = product * (self.sizes.scale[0].to(self.dtype) + self.sizes.scale[1])
        attends = key < self.sizes.keys
        if self.shape.causal:
            attends = attends & (key <= row)
        if self.arrays.mask is not None:
            mask = self.arrays.mask[self.at("mask", row, k.minimum(key, self.sizes.keys - 1))]
            if mask.dtype != k.bool_:
                score, mask = score + mask, ~is_nothing(mask)
            attends = attends & mask
        return k.where(attends, score, -math.inf)


class Softmax:
    """One query's greatest score so far, and the sum of its weights."""

    def __init__(self, dtype: k.DType, careful: bool = False) -> None:
        self._settled, self._top, self._total = (k.var(start, dtype) for start in (-math.inf, -math.inf, 0))
        self._careful = careful

    def note(self, score: k.Value) -> k.Value:
        self._top.set(k.where(score > self._top, score, self._top))
        return score

    def weigh(self, scores: k.Ref, start: k.Operand, count: k.Operand) -> k.Value:
        """Turn the noted scores, in whole eights, into weights. Returns the factor for earlier sums."""
        level, added = k.where(is_nothing(self._top), 0.0, self._top), k.var(0, self._top.dtype)
        for first in k.loop(0, count, 8):
            places, aligned = (start + first, start + first + 4), scores.memory.space == "shared"
            given = [score for at in places for score in scores.load_wide(at, 4, aligned=aligned)]
            weights = [k.decay(score - level) for score in given]
            added.set(added + k.add_up(weights))
            if self._careful:  # the sign marks a key that is masked out, not one whose weight only vanished
                weights = [
                    k.where(is_nothing(score), -1.0, weight)
                    for score, weight in zip(given, weights, strict=True)
                ]
            for at, four in zip(places, (weights[:4], weights[4:]), strict=True):
                scores.store_wide(at, four, aligned=aligned)
        fade = k.decay(self._settled - level)
        self._total.set(self._total * fade + added)
        self._settled.set(self._top)
        return fade

    def share(self) -> k.Value:
        """What the sums must be multiplied by in the end."""
        return k.where((self._total == 0.0) & ~k.is_nan(self._total), 0.0, 1.0 / self._total)


def launch_all(
    kernel: k.Kernel, problem: Problem, length: int, scale: float, shape: Shape, turns: float
) -> None:
    """`turns` counts an item's loop iterations for each key."""
    out: Array = problem.out
    if (length + 64) * turns > out.device.loop_limit:
        raise ValueError(f"attention: {length} keys of this size are past the loop limit of {out.device}")
    high, count = float(k.f32.type(scale)), out.shape[-2]
    for views in launches(problem):
        present = [view for view in views if view is not None]
        batch = tuple(
            Axis(views[0].shape[n], tuple(view.strides[n] for view in present)) for n in range(LEVELS)
        )
        sizes = Sizes(
            count, length, batch, tuple(view.strides[-2:] for view in present), (high, scale - high)
        )
        teams = math.prod(views[0].shape[:LEVELS]) * -(-count // (out.device.target.lanes * shape.own))
        launch(kernel, teams, Problem(*views), sizes, shape=shape)
