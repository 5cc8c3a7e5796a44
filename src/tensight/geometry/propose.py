"""Drawing samples, fitting a matrix through each, and keeping the best."""

from functools import reduce
from itertools import combinations
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.geometry.candidates import (
    BLOCK,
    BLOCK_BITS,
    PER_ROUND,
    Candidates,
    Proposals,
    best_so_far,
    score,
)
from tensight.geometry.guide import Guides, through_parallax
from tensight.geometry.models import Model
from tensight.geometry.table import PREVIEW, Table, Tables
from tensight.geometry.vectors import Vector, dot, unit

_INLIER_SAMPLES = 256
_REDRAWS = 8
_PURE_SAMPLES = 7.0  # with this many expected, there is none once in 1,000 times


class Round(NamedTuple):
    samples: Any
    """At most."""
    drawn: Any
    """How many the earlier rounds drew."""
    guided: Any
    """1 to draw from the pools of the guides, 0 to draw from all the matches."""


def scramble(bits: k.Value) -> k.Value:
    """A hash of a uint32, in which every bit of the result depends on every bit given."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ bits >> shift) * factor
    return bits ^ bits >> 16


def pick(bits: k.Value, count: k.Value) -> k.Value:
    """A random number below `count`, from random bits."""
    share = (bits >> 8).to(k.i32).to(k.f32) * 2.0**-24
    return k.minimum((share * count.to(k.f32)).to(count.dtype), count - 1)


class _Pool(NamedTuple):
    """The matches to draw from: if `listed`, those that a guide lists, and otherwise all."""

    guides: Guides | None
    listed: k.Value
    start: k.Value
    size: k.Value

    def at(self, place: k.Value) -> k.Value:
        if self.guides is None:
            return place
        index = k.var(place)
        with k.if_(self.listed):
            index.set(self.guides.pools[self.start + place])
        return index.get()


def _draw(table: Table, pool: _Pool, stream: k.Value, size: int) -> list[k.Value]:
    """Random matches. One of less than full weight is seldom right, so it is drawn again, up to a few times."""
    sample = [k.var(pool.at(pick(scramble(stream + n), pool.size))) for n in range(size)]
    with k.if_(table.has_repeats):
        for attempt in k.loop(1, _REDRAWS + 1):
            for n, index in enumerate(sample):
                other = pool.at(pick(scramble(stream + attempt.to(k.u32) * size + n), pool.size))
                index.set(k.where(table.weight(index) < 1.0, other, index))
    return [index.get() for index in sample]


def _fit(model: Model, table: Table, pool: _Pool, stream: k.Value) -> tuple[Vector, k.Value]:
    sample = _draw(table, pool, stream, model.sample_size)
    matrix, possible = model.through([table.match(index) for index in sample])
    for first, second in combinations(sample, 2):
        possible &= first != second
    return matrix, possible


def _fit_off_plane(plane: Vector, table: Table, pool: _Pool, stream: k.Value) -> tuple[Vector, k.Value]:
    first, second = _draw(table, pool, stream, 2)
    return through_parallax(plane, table.match(first), table.match(second)), first != second


def _preview(model: Model, table: Table, matrix: Vector, count: k.Value) -> k.Value:
    """The score on the preview. It only ranks the samples, so a reciprocal within 6% will do."""
    total = k.var(0.0)
    at_once = 16 if k.target().is_gpu else 4  # a GPU waits for memory once in each turn
    for first in k.loop(0, k.minimum(count, PREVIEW), at_once):
        for match, weight in [table.previewed(first + n) for n in range(at_once)]:
            numerator, denominator = model.error_ratio(matrix, match, table.thresholds)
            reciprocal = (0x7EF311C7 - denominator.bits(k.i32)).bits(k.f32)
            total.set(total + score(model, numerator * reciprocal, weight))
    return total.get()


@k.kernel(subgroup=True)
def propose(
    tables: Tables,
    candidates: Candidates,
    proposals: Proposals,
    guides: Guides | None,
    plan: Round,
    *,
    model: Model,
) -> None:
    """A subgroup takes a block of samples, a lane each, and writes the best one's matrix.

    A lane keeps its matrix in registers while all lanes read the same match, so scoring is all arithmetic.
    Subgroups return at once if the best candidate has so many inliers that their samples are not needed.
    """
    lane, subgroup = k.position()
    blocks, size = plan.samples // BLOCK, model.sample_size
    pair, block = subgroup // blocks, subgroup % blocks
    table, start, guided = Table(tables, pair), pair * tables.column, plan.guided != 0
    share = best_so_far(candidates, pair)[1] / k.maximum(table.count, 1).to(k.f32)
    pure = reduce(k.Value.__mul__, [share] * size, (plan.drawn + block * BLOCK).to(k.f32))
    needed = (pure < _PURE_SAMPLES) & (table.count >= size)
    drawn, scored = _Pool(guides, guided, start + 1, table.count), table.count
    if guides is not None:
        flat = guides.planes.load(pair * 10 + 9, guided) > 0.0
        drawn = drawn._replace(size=k.where(guided, guides.pools.load(start, guided), table.count))
        scored = k.where(flat, drawn.size, table.count)
        of_inliers = (drawn.size >= size) & (block * BLOCK < _INLIER_SAMPLES)
        needed = k.where(guided, k.where(flat, drawn.size >= 2, of_inliers), needed)

    def fit(stream: k.Value) -> tuple[Vector, k.Value]:
        if guides is None:
            return _fit(model, table, drawn, stream)
        held = [*(k.var(0.0) for _ in range(9)), k.var(False)]

        def keep(matrix: Vector, possible: k.Value) -> None:
            for variable, value in zip(held, [*matrix, possible], strict=True):
                variable.set(value)

        with k.if_(flat):
            keep(*_fit_off_plane(guides.planes.load_wide(pair * 10, 9), table, drawn, stream))
        with k.else_():
            keep(*_fit(model, table, drawn, stream))
        return held[:9], held[9]

    with k.if_(needed):
        kept, kept_key = [k.var(0.0) for _ in range(9)], k.var(0, k.i32)
        for first in k.loop(0, BLOCK, k.target().lanes):
            number = (first + lane).to(k.i32)
            name = (candidates.filled << 24).to(k.u32) + (block * BLOCK + number).to(k.u32)
            matrix, possible = fit(scramble(scramble(table.seed) ^ name))
            square = dot(matrix, matrix)
            matrix, possible = unit(matrix), possible & k.is_finite(square) & (square > 1e-30)
            points = k.where(possible, _preview(model, table, matrix, scored), 0.0)
            key = (points * 32.0).to(k.i32) * BLOCK + (BLOCK - 1 - number)
            for variable, entry in zip(kept, matrix, strict=True):
                variable.set(k.where(key > kept_key, entry, variable))
            kept_key.set(k.maximum(key, kept_key))
        winner = k.subgroup.greatest(kept_key.get())
        with k.if_((kept_key == winner) & (winner >= BLOCK)):
            for n, entry in enumerate(kept):
                proposals.matrices[(pair * proposals.blocks + block) * 9 + n] = entry
            slot = pair * candidates.slots + candidates.filled + block % PER_ROUND
            proposals.leaders.atomic("max", slot, (winner // BLOCK << BLOCK_BITS) + block.to(k.i32))
