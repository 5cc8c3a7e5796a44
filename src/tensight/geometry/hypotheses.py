"""RANSAC's inner loop: draw minimal samples, solve each for a hypothesis, score it, and keep the best."""

from collections.abc import Iterator
from functools import reduce
from itertools import combinations
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.rounding import ceil_div
from tensight.geometry.candidates import (
    BLOCK_BITS,
    BLOCK_SAMPLES,
    CANDIDATES_PER_ROUND,
    CandidateModels,
    Hypotheses,
    best_candidate,
    match_score,
)
from tensight.geometry.guided_sampling import GuidedPools, solve_plane_and_parallax
from tensight.geometry.match_table import SUBSET_SIZE, MatchTable, MatchTables
from tensight.geometry.models.base import EpipolarModel, GeometricModel, Solution, all_of
from tensight.geometry.vectors import Vector, assign, choose, dot

_REDRAWS = 8
_CHOOSING_MATCHES = 48  # by which a sample's solutions are compared
# Sampling stops once this many all-inlier samples are expected. The chance of none is then e^-7, about 1 in 1,000.
_ALL_INLIER_SAMPLES = 7.0


class SamplingRound(NamedTuple):
    samples: Any
    """The most that it draws."""
    drawn: Any
    """How many the earlier rounds drew."""
    guided: Any
    """1 to draw from the `GuidedPools`, 0 to draw from all the matches."""


def hash_bits(bits: k.Value) -> k.Value:
    """MurmurHash3's finaliser of a uint32, in which every bit of the result depends on every bit given."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ bits >> shift) * factor
    return bits ^ bits >> 16


def random_below(bits: k.Value, count: k.Value) -> k.Value:
    """A random number below `count`, from the high 24 of 32 random bits."""
    fraction = (bits >> 8).to(k.i32).to(k.f32) * 2.0**-24
    return k.minimum((fraction * count.to(k.f32)).to(count.dtype), count - 1)


class _SamplePool(NamedTuple):
    """The `size` matches to draw from: in a guided round those that `pools` lists from `start`, and otherwise all."""

    pools: GuidedPools | None
    is_guided: k.Value
    start: k.Value
    size: k.Value

    def draw(self, counter: k.Value) -> k.Value:
        """The index of a random match, chosen by the hash of `counter`."""
        position = random_below(hash_bits(counter), self.size)
        if self.pools is None:
            return position
        index = k.var(position)
        with k.if_(self.is_guided):
            index.set(self.pools.indices[self.start + position])
        return index.get()


def _draw_sample(table: MatchTable, pool: _SamplePool, seed: k.Value, size: int) -> list[k.Value]:
    """Random matches' indices. A match of less than full weight is seldom right, so it is drawn again, a few times."""
    sample = k.local(size, pool.size.dtype)

    def each_match() -> Iterator[k.Value]:
        """Unrolled on a GPU, to keep the sample in registers. On the CPU a loop is as fast, and compiles sooner."""
        return (k.constant(n, k.i32) for n in range(size)) if k.target().is_gpu else k.loop(0, size)

    for n in each_match():
        sample[n] = pool.draw(seed + n.to(k.u32))
    with k.if_(table.has_repeats):
        for attempt in k.loop(1, _REDRAWS + 1):
            for n in each_match():
                other, index = pool.draw(seed + attempt.to(k.u32) * size + n.to(k.u32)), sample[n]
                sample[n] = k.where(table.weight(index) < 1.0, other, index)
    return sample.load_wide(0, size)


def _parallax_hypothesis(
    model: EpipolarModel, plane: Vector, table: MatchTable, pool: _SamplePool, seed: k.Value
) -> Solution:
    """The model of a plane and two random matches off it."""
    first, second = _draw_sample(table, pool, seed, 2)
    sample = table.match(first), table.match(second)
    matrix, is_valid = solve_plane_and_parallax(plane, *sample, first != second)
    return model.from_epipolar_matrix(matrix, sample), is_valid


def _score(model: GeometricModel, table: MatchTable, parameters: Vector, position: k.Value) -> k.Value:
    """That of a match of the scoring subset. It only ranks the samples, so a reciprocal within 6% will do."""
    match, weight = table.subset_match(position)
    numerator, denominator = model.squared_error_ratio(parameters, match, table.metric)
    # A float's bits are nearly linear in its logarithm, so negating them nearly inverts it.
    reciprocal = (0x7EF311C7 - denominator.bits(k.i32)).bits(k.f32)
    return match_score(model, numerator * reciprocal, weight)


def _subset_score(model: GeometricModel, table: MatchTable, parameters: Vector, count: k.Value) -> k.Value:
    total, unroll = k.var(0.0), 4 if model.most_solutions == 1 else 1
    unroll *= 4 if k.target().is_gpu else 1  # a GPU waits for memory once in each iteration
    for first in k.loop(0, k.minimum(count, SUBSET_SIZE), unroll):
        for n in range(unroll):
            total.set(total + _score(model, table, parameters, first + n))
    return total.get()


def _minimal_hypothesis(
    model: GeometricModel, table: MatchTable, pool: _SamplePool, seed: k.Value
) -> Solution:
    """The solution of a random minimal sample. Of several, it is the one that scores best on a few matches."""
    sample, size = _draw_sample(table, pool, seed, model.sample_size), model.parameter_count
    is_distinct = all_of([first != second for first, second in combinations(sample, 2)])
    solutions = model.solve_minimal([table.match(index) for index in sample], table.metric)
    if model.most_solutions == 1:
        ((parameters, is_valid),) = solutions
        return parameters, is_valid & is_distinct
    # Most solutions are not valid, and all lanes wait for the one with most to score, so the valid are listed first.
    listed, end = k.local(model.most_solutions * size, k.f32), k.var(0, k.i32)
    for parameters, is_valid in solutions:
        with k.if_(is_valid & is_distinct & k.is_finite(dot(parameters, parameters))):
            listed.store_wide(end.get(), parameters)
            end.set(end + size)
    best, best_score = [k.var(0.0) for _ in range(size)], k.var(-1.0)
    count = k.minimum(table.count, SUBSET_SIZE)
    for start in k.loop(0, end, size):
        parameters, score = listed.load_wide(start, size), k.var(0.0)
        for position in k.loop(0, count, ceil_div(count, _CHOOSING_MATCHES)):
            score.set(score + _score(model, table, parameters, position))
        assign([*best, best_score], choose(score > best_score, [*parameters, score], [*best, best_score]))
    return [entry.get() for entry in best], end > 0


@k.kernel(subgroup=True)
def ransac_hypotheses(
    tables: MatchTables,
    candidates: CandidateModels,
    hypotheses: Hypotheses,
    pools: GuidedPools | None,
    sampling: SamplingRound,
    *,
    model: GeometricModel,
) -> None:
    """A subgroup takes a block of samples, a lane each, and writes their best hypothesis.

    A lane keeps its hypothesis in registers while all lanes read the same match, so scoring is all arithmetic.
    Subgroups return at once if the best candidate has so many inliers that their samples are not needed.
    """
    lane, subgroup = k.position()
    blocks, size = sampling.samples // BLOCK_SAMPLES, model.sample_size
    pair, block = subgroup // blocks, subgroup % blocks
    table, start, is_guided = (
        MatchTable(model.kinds, tables, pair),
        pair * tables.column_length,
        sampling.guided != 0,
    )
    # RANSAC's stopping rule, with the best score standing for the number of inliers.
    inlier_ratio = best_candidate(model, candidates, pair)[1] / k.maximum(table.count, 1).to(k.f32)
    drawn_before = (sampling.drawn + block * BLOCK_SAMPLES).to(k.f32)
    all_inlier_samples = reduce(k.Value.__mul__, [inlier_ratio] * size, drawn_before)
    is_needed = (all_inlier_samples < _ALL_INLIER_SAMPLES) & (table.count >= size)
    pool, scored = _SamplePool(pools, is_guided, start + 1, table.count), table.count
    if pools is not None and isinstance(model, EpipolarModel):
        has_plane = pools.planes.load(pair * 10 + 9, is_guided) > 0.0
        pool = pool._replace(size=k.where(is_guided, pools.indices.load(start, is_guided), table.count))
        scored = k.where(has_plane, pool.size, table.count)
        samples_inliers = (pool.size >= size) & (block * BLOCK_SAMPLES < model.inlier_samples)
        is_needed = k.where(is_guided, k.where(has_plane, pool.size >= 2, samples_inliers), is_needed)

    def hypothesis(seed: k.Value) -> Solution:
        if pools is None or not isinstance(model, EpipolarModel):
            return _minimal_hypothesis(model, table, pool, seed)
        result = [*(k.var(0.0) for _ in range(model.parameter_count)), k.var(False)]
        with k.if_(has_plane):
            plane = pools.planes.load_wide(pair * 10, 9)
            parameters, is_valid = _parallax_hypothesis(model, plane, table, pool, seed)
            assign(result, [*parameters, is_valid])
        with k.else_():
            parameters, is_valid = _minimal_hypothesis(model, table, pool, seed)
            assign(result, [*parameters, is_valid])
        return [entry.get() for entry in result[:-1]], result[-1]

    with k.if_(is_needed):
        best, best_key = [k.var(0.0) for _ in range(model.parameter_count)], k.var(0, k.i32)
        for first in k.loop(0, BLOCK_SAMPLES, k.target().lanes):
            number = (first + lane).to(k.i32)
            # `filled` differs between rounds, so no two samples of a search share an id.
            sample_id = (candidates.filled << 24).to(k.u32) + (block * BLOCK_SAMPLES + number).to(k.u32)
            parameters, is_valid = hypothesis(hash_bits(hash_bits(table.seed) ^ sample_id))
            is_valid &= k.is_finite(dot(parameters, parameters))
            score = k.where(is_valid, _subset_score(model, table, parameters, scored), 0.0)
            # The score in 32nds, above the sample's number counted down, so that the first sample wins a tie.
            key = (score * 32.0).to(k.i32) * BLOCK_SAMPLES + (BLOCK_SAMPLES - 1 - number)
            assign(best, choose(key > best_key, parameters, best))
            best_key.set(k.maximum(key, best_key))
        winner = k.subgroup.max(best_key.get())
        with k.if_((best_key == winner) & (winner >= BLOCK_SAMPLES)):
            for n, entry in enumerate(best):
                hypotheses.parameters[(pair * hypotheses.blocks + block) * len(best) + n] = entry
            slot = pair * candidates.slots + candidates.filled + block % CANDIDATES_PER_ROUND
            hypotheses.best_keys.atomic(
                "max", slot, (winner // BLOCK_SAMPLES << BLOCK_BITS) + block.to(k.i32)
            )
