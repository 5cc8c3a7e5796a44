"""RANSAC with local optimisation, for any model and a batch of pairs, as a fixed sequence of launches.

1. `normalise`: fill each pair's table of matches.
2. In each round, `hypotheses` draws minimal samples and scores their solutions, and `refine` optimises the best few.
   For an epipolar model, the last round draws from the matches that `guided_sampling` chooses.
3. `refine`: optimise the best candidate until it converges.
4. `verify`: test its inliers against chance and against simpler models, and write the results.

The launches are the same whatever the data, and a round that is not needed returns at once, so nothing is
read from the device. A pair's arithmetic depends on its own matches and count alone.
"""

from functools import cache
from typing import NamedTuple

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.copy import contiguous_as
from tensight.algorithms.rounding import round_up, runs
from tensight.array import Array, empty, launch, limits
from tensight.backends import Device
from tensight.geometry.candidates import (
    BLOCK_BITS,
    BLOCK_SAMPLES,
    CANDIDATES_PER_ROUND,
    CandidateModels,
    Hypotheses,
)
from tensight.geometry.degeneracy import DEGENERACY_PASSES
from tensight.geometry.guided_sampling import GuidedPools, ransac_guided_pools
from tensight.geometry.hypotheses import SamplingRound, ransac_hypotheses
from tensight.geometry.lens import unprojected
from tensight.geometry.match_table import (
    MatchTables,
    column_count,
    column_length_for,
    table_length,
)
from tensight.geometry.models.base import EpipolarModel, GeometricModel
from tensight.geometry.normalise import ransac_normalise
from tensight.geometry.points import RAY
from tensight.geometry.refine import ransac_refine
from tensight.geometry.verify import Estimates, ransac_verify
from tensight.geometry.workgroups import GPU_WORKGROUP_SIZE, launch_workgroups
from tensight.graph import primitive

MOST_SAMPLES = BLOCK_SAMPLES << BLOCK_BITS

_FIRST_ROUND_SAMPLES = 512
_SCRATCH_BYTES = 64 << 20  # a batch that needs more is searched in chunks


class RansacOptions(NamedTuple):
    threshold: float
    seed: int
    max_samples: int


@cache
def most_matches(device: Device, model: GeometricModel) -> int:
    """The most matches of one pair.

    Counts are kept as float32, a pair's table must fit a binding, and the final refinement's passes over the matches
    must fit the device's limit on a thread's iterations.
    """
    by_memory = limits.most_per_launch(device, nbytes=4 * column_count(model.kinds) + 1)
    passes = max(model.final.steps, DEGENERACY_PASSES) + 2
    by_loops = limits.most_per_launch(device, iterations=passes) * GPU_WORKGROUP_SIZE
    return min(1 << 24, by_memory, by_loops)


def _rounds(model: GeometricModel, max_samples: int) -> list[SamplingRound]:
    """A short first round, whose best score decides how much of the second runs; and perhaps a guided one."""
    samples = round_up(max_samples, BLOCK_SAMPLES)
    first = min(samples, _FIRST_ROUND_SAMPLES)
    uniform = [
        SamplingRound(count, drawn, guided=0)
        for count, drawn in ((first, 0), (samples - first, first))
        if count
    ]
    if isinstance(model, EpipolarModel):
        return [*uniform, SamplingRound(max(model.inlier_samples, model.parallax_samples), drawn=0, guided=1)]
    return uniform


@primitive
def estimate(
    points0: Array,
    points1: Array,
    counts: Array | None,
    model: GeometricModel,
    threshold: float,
    seed: Array | int,
    max_samples: int,
    exact_count: int,
    lenses: Array | None = None,
) -> Estimates:
    """The model of each pair's matches.

    Points are (pairs, capacity, 2), or (pairs, capacity, 6) for a `WorldPoint`. Where the model takes rays, they are
    pixels of the `lenses`, which are (pairs, 2, record).

    If a pair has exactly `exact_count` matches and its model fits them all, it is accepted without the test against
    chance. 0 accepts none that way.
    """
    device, (pairs, capacity, _) = points0.device, points0.shape
    out = Estimates(
        empty((pairs, *model.result_shape), k.f32, device),
        empty((pairs, capacity), k.bool_, device),
        empty((pairs,), k.i32, device),
        empty((pairs, 3), k.bool_, device),
    )
    rounds, column_length = _rounds(model, max_samples), column_length_for(capacity)
    slots, length = len(rounds) * CANDIDATES_PER_ROUND + 1, table_length(model.kinds, column_length)
    blocks = max(sampling.samples for sampling in rounds) // BLOCK_SAMPLES
    # A pair's table, pool and hypotheses.
    nbytes = 4 * (length + column_length + model.parameter_count * blocks)
    fit_launch = limits.most_per_launch(
        device, nbytes=nbytes, work=blocks * BLOCK_SAMPLES * model.work_per_sample
    )
    chunk_size = symbolic.min(symbolic.max(1, _SCRATCH_BYTES // nbytes), fit_launch)
    for first, size in runs(pairs, chunk_size):
        chunk = slice(first, first + size)
        tables = MatchTables(empty((size, length), k.f32, device), column_length, threshold)
        best_keys = empty((size, slots), k.i32, device)
        hypotheses = Hypotheses(
            empty((size, blocks, model.parameter_count), k.f32, device), best_keys, blocks
        )
        candidates = CandidateModels(
            empty((size, slots, model.parameter_count + 1), k.f32, device), slots, filled=0
        )
        points = [contiguous_as(side[chunk], k.f32) for side in (points0, points1)]
        own_lenses = None if lenses is None else lenses[chunk]
        for side, kind in enumerate(model.kinds):
            if kind is RAY and own_lenses is not None:
                points[side] = unprojected(points[side], own_lenses[:, side], False)
        own_counts = None if counts is None else contiguous_as(counts[chunk], k.i32)
        given = tuple(points), own_lenses, own_counts, capacity, seed
        launch_workgroups(ransac_normalise, device, size, tables, *given, best_keys, slots, kinds=model.kinds)
        pools = None
        if rounds[-1].guided:
            pools = GuidedPools(empty((size, column_length), k.i32, device), empty((size, 10), k.f32, device))
        for sampling in rounds:
            if sampling.guided:
                launch_workgroups(ransac_guided_pools, device, size, tables, candidates, pools, model=model)
            state, samples = (tables, candidates, hypotheses), size * sampling.samples
            subgroups, work = samples // BLOCK_SAMPLES, samples * model.work_per_sample
            launch(ransac_hypotheses, subgroups, *state, pools, sampling, model=model, work=work)
            launch_workgroups(
                ransac_refine,
                device,
                size * CANDIDATES_PER_ROUND,
                *state,
                model.local,
                CANDIDATES_PER_ROUND,
                model=model,
            )
            candidates = candidates._replace(filled=candidates.filled + CANDIDATES_PER_ROUND)
        launch_workgroups(
            ransac_refine, device, size, tables, candidates, hypotheses, model.final, 1, model=model
        )
        results = Estimates(*(array[chunk] for array in out))
        launch_workgroups(
            ransac_verify,
            device,
            size,
            tables,
            candidates,
            pools,
            results,
            capacity,
            exact_count,
            model=model,
        )
    return out
