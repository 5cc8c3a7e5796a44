"""Attention on any device. A lane owns its queries, and all lanes read the same key and value at once."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.array import Array, empty, launch
from tensight.ops.attention.problem import LEVELS, Problem, distinct, launches
from tensight.ops.copy import copy_into, fill
from tensight.ops.elementwise.schedule import Axis
from tensight.ops.products.form import offsets
from tensight.ops.shapes import broadcast

_GROUP = 8  # keys, or channels, whose sums a lane holds in registers


class _Shape(NamedTuple):
    """What is compiled in."""

    head: int
    value_head: int
    own: int
    """Queries in a lane."""
    block: int
    """Keys between two updates of the softmax."""
    run: int
    """Neighbouring channels in one load."""
    unrolled: bool
    """Whether loops over channels are unrolled, which lets a GPU keep a lane's arrays in registers."""
    causal: bool
    careful: bool
    """Whether to redo only doubted queries, keeping what is masked out of the sums even if it is NaN."""


class _Sizes(NamedTuple):
    queries: Any
    keys: Any
    batch: tuple[Axis, ...]
    strides: tuple[tuple[Any, Any], ...]
    """Along the last two axes of each array."""
    scale: tuple[Any, Any]
    """As the sum of two float32s, for float64's sake."""


def _steps(stop: int, step: int, shape: _Shape) -> Iterable[Any]:
    return range(0, stop, step) if shape.unrolled or stop <= step else k.loop(0, stop, step)


class _Queries:
    """A lane's queries, and their running softmax."""

    def __init__(self, arrays: Problem, sizes: _Sizes, shape: _Shape) -> None:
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

    def at(self, name: str, row: k.Operand, column: k.Operand) -> k.Value:
        pitch, stride = self._strides[name]
        place: k.Value = (
            self._bases[name] + row * pitch + column * (stride if name in ("queries", "mask") else 1)
        )
        return place

    def begin(self) -> None:
        shape, dtype = self.shape, self.dtype
        self.heads, self.sums, self.weights = (
            [k.local(-(-size // _GROUP) * _GROUP, dtype) for _ in self.rows]
            for size in (shape.head, shape.value_head, shape.block)
        )
        self.tops, self.totals = ([k.var(start, dtype) for _ in self.rows] for start in (-math.inf, 0))
        for row, head, sums in zip(self.rows, self.heads, self.sums, strict=True):
            for channel in _steps(shape.head, 1, shape):
                head[channel] = self.arrays.queries[self.at("queries", row, channel)]
            for channel in _steps(shape.value_head, 1, shape):
                sums[channel] = 0

    def _read(self, name: str, key: k.Value, channel: k.Operand, count: int) -> list[k.Value]:
        at, run = self.at(name, k.minimum(key, self.sizes.keys - 1), channel), self.shape.run
        array: k.Ref = getattr(self.arrays, name)
        return [
            x for start in range(0, count, run) for x in array.load_wide(at + start, run, aligned=run > 1)
        ]

    def _masked(self, score: k.Value, row: k.Value, key: k.Value) -> k.Value:
        score = score * (self.sizes.scale[0].to(self.dtype) + self.sizes.scale[1])
        attends = key < self.sizes.keys
        if self.shape.causal:
            attends = attends & (key <= row)
        if self.arrays.mask is not None:
            mask = self.arrays.mask[self.at("mask", row, k.minimum(key, self.sizes.keys - 1))]
            if mask.dtype != k.bool_:
                score, mask = score + mask, ~_is_nothing(mask)
            attends = attends & mask
        return k.where(attends, score, -math.inf)

    def score(self, start: k.Value) -> list[k.Value]:
        """Leaves a block's scores in `weights`, and returns each query's greatest so far."""
        shape, tops = self.shape, [k.var(top) for top in self.tops]
        for group in _steps(shape.block, _GROUP, shape):
            scores = [[k.var(0, self.dtype) for _ in range(_GROUP)] for _ in self.rows]
            for channel in _steps(shape.head, shape.run, shape):
                own = [[head[channel + n] for n in range(shape.run)] for head in self.heads]
                for member in range(_GROUP):
                    theirs = self._read("keys", start + group + member, channel, shape.run)
                    for row_scores, mine in zip(scores, own, strict=True):
                        for a, b in zip(mine, theirs, strict=True):
                            row_scores[member].set(row_scores[member] + a * b)
            for row, row_scores, weights, top in zip(self.rows, scores, self.weights, tops, strict=True):
                for member, score in enumerate(row_scores):
                    weights[group + member] = masked = self._masked(score, row, start + group + member)
                    top.set(k.where(masked > top, masked, top))
        return [top.get() for top in tops]

    def weigh(self, tops: list[k.Value]) -> list[k.Value]:
        """Turns the scores into weights, and returns what each query's earlier sums must be multiplied by."""
        fades = []
        for weights, top, old_top, total in zip(self.weights, tops, self.tops, self.totals, strict=True):
            level, added = k.where(_is_nothing(top), 0.0, top), k.var(0, self.dtype)
            for member in _steps(self.shape.block, 1, self.shape):
                weight = k.exp(weights[member] - level)
                added.set(added + weight)
                # The sign marks a key that is masked out, as against one whose weight only vanished.
                weights[member] = (
                    k.where(_is_nothing(weights[member]), -1.0, weight) if self.shape.careful else weight
                )
            fades.append(k.exp(old_top - level))
            total.set(total * fades[-1] + added)
            old_top.set(top)
        return fades

    def gather(self, start: k.Value, fades: list[k.Value]) -> None:
        shape = self.shape
        width = math.gcd(shape.value_head, _GROUP)
        for channel in _steps(shape.value_head, width, shape):
            parts = [[k.var(0, self.dtype) for _ in range(width)] for _ in self.rows]
            for member in _steps(shape.block, 1, shape):
                values = self._read("values", start + member, channel, width)
                for row_parts, weights in zip(parts, self.weights, strict=True):
                    weight = weights[member]
                    for part, value in zip(row_parts, values, strict=True):
                        part.set(
                            k.where(weight < 0.0, part, part + weight * value)
                            if shape.careful
                            else part + weight * value
                        )
            for sums, row_parts, fade in zip(self.sums, parts, fades, strict=True):
                for number, part in enumerate(row_parts):
                    sums[channel + number] = sums[channel + number] * fade + part

    def end(self, wanted: list[k.Value], out_head: int) -> None:
        for row, sums, total, keep in zip(self.rows, self.sums, self.totals, wanted, strict=True):
            share = k.where((total == 0.0) & ~k.is_nan(total), 0.0, 1.0 / total)
            with k.if_(keep):
                sound = k.var(True)
                for channel in _steps(out_head, 1, self.shape):
                    self.arrays.out[self.at("out", row, channel)] = result = sums[channel] * share
                    sound.set(sound & k.is_finite(result))
                if self.arrays.doubts is not None and not self.shape.careful:
                    self.arrays.doubts[self.at("doubts", row, 0)] = ~sound


def _is_nothing(x: k.Value) -> k.Value:
    """Whether it is minus infinity."""
    return ~k.is_finite(x) & ~k.is_nan(x) & (x < 0.0) if k.target().kind == "webgpu" else x == -math.inf


@k.kernel(team=True)
def _attend(arrays: Problem, sizes: _Sizes, *, shape: _Shape, out_head: int) -> None:
    """It is fast because both products keep a tile of sums in registers, and the softmax needs nothing from
    another lane.
    """
    queries = _Queries(arrays, sizes, shape)
    wanted = [number < sizes.queries for number in queries.numbers]
    if shape.careful:
        wanted = [wanted[0] & (arrays.doubts[queries.at("doubts", queries.rows[0], 0)] != 0)]
    with k.if_(wanted[0] if shape.careful else queries.first < sizes.queries):
        queries.begin()
        last = queries.first + k.target().lanes * shape.own
        for start in k.loop(0, k.minimum(sizes.keys, last) if shape.causal else sizes.keys, shape.block):
            queries.gather(start, queries.weigh(queries.score(start)))
        queries.end(wanted, out_head)


def _packed(array: Array, dtype: k.DType, run: int, multiple: int) -> Array:
    """With its channels contiguous, aligned, of `dtype`, and padded with zeros to a multiple."""
    own, size = distinct(array), array.shape[-1]
    if (
        own.dtype == dtype
        and own.strides[-1] == 1
        and size % multiple == 0
        and math.gcd(run, own.offset, *own.strides[:-1]) == run
    ):
        return array
    packed = empty((*own.shape[:-1], -(-size // multiple) * multiple), dtype, array.device)
    copy_into(packed[..., :size], own)
    fill(packed[..., size:], 0)
    return broadcast("attention", packed, (*array.shape[:-1], packed.shape[-1]))


def attend(problem: Problem, scale: float, causal: bool, *, careful: bool = False) -> None:
    device, (count, out_head) = problem.out.device, problem.out.shape[-2:]
    target, dtype = device.target, k.register_type(problem.out.dtype)
    run = 4 if target.is_gpu and dtype == k.f32 and not careful else 1
    if not careful:
        queries = problem.queries if run == 1 else _packed(problem.queries, problem.queries.dtype, 1, run)
        keys, values = _packed(problem.keys, dtype, run, run), _packed(problem.values, dtype, run, _GROUP)
        problem = problem._replace(queries=queries, keys=keys, values=values)
    length, head, value_head = problem.keys.shape[-2], problem.keys.shape[-1], problem.values.shape[-1]
    unrolled = run > 1 and head + value_head <= 160 and not device.software
    # Each query of a lane takes eight registers, and x86 has 16 without AVX-512.
    own = 1 if target.is_gpu or careful or target.lanes == 8 or count <= target.lanes else 2
    shape = _Shape(head, value_head, own, 2 * _GROUP if unrolled else 64, run, unrolled, causal, careful)
    if length * (head // run // _GROUP + value_head // math.gcd(value_head, _GROUP) + 3) > device.loop_limit:
        raise ValueError(f"attention: {length} keys of this size are past the loop limit of {device}")
    high = float(k.f32.type(scale))
    for views in launches(problem):
        present = [view for view in views if view is not None]
        batch = tuple(
            Axis(views[0].shape[n], tuple(view.strides[n] for view in present)) for n in range(LEVELS)
        )
        sizes = _Sizes(
            count, length, batch, tuple(view.strides[-2:] for view in present), (high, scale - high)
        )
        teams = math.prod(views[0].shape[:LEVELS]) * -(-count // (target.lanes * own))
        launch(_attend, teams, Problem(*views), sizes, shape=shape, out_head=out_head)
