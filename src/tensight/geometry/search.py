"""The plan of a search: rounds of proposing and refining, a final refit, and the verdict.

The launches are the same whatever the data, and a round that is not needed returns at once, so nothing is
read from the device. A pair's arithmetic depends on its own matches and count alone.
"""

from typing import NamedTuple

from tensight import kernel as k
from tensight.algorithms.copy import contiguous, copy
from tensight.algorithms.rounding import round_up
from tensight.array import Array, empty, launch, limits
from tensight.backends import Device
from tensight.geometry import thread_groups
from tensight.geometry.candidates import BLOCK, BLOCK_BITS, PER_ROUND, RECORD, Candidates, Proposals
from tensight.geometry.guide import Guides, make_guides
from tensight.geometry.models import FUNDAMENTAL, Model
from tensight.geometry.propose import Round, propose
from tensight.geometry.refine import Refit, refine
from tensight.geometry.table import COLUMNS, HEADER, Tables, column_length, fill_tables
from tensight.geometry.verify import PaddedGeometry, judge
from tensight.graph import primitive

MOST_SAMPLES = BLOCK << BLOCK_BITS

_FIRST_SAMPLES = 512
_GUIDED = Round(samples=2048, drawn=0, guided=1)
_LOCAL = Refit(PER_ROUND, steps=4, first_reach=5.0, last_reach=1.5, tolerance=0.04)
_FINAL = Refit(1, steps=12, first_reach=2.0, last_reach=2.0, tolerance=0.002)
_SCRATCH_BYTES = 64 << 20
_OPERATIONS_PER_SAMPLE = 8000


class Options(NamedTuple):
    threshold: float
    seed: int
    max_samples: int


def most_matches(device: Device) -> int:
    """Counts are kept as float32, a table must fit a binding, and a crew's sweeps must fit the loop limit."""
    by_memory = limits.most_per_launch(device, nbytes=4 * COLUMNS + 1)
    by_loops = limits.most_per_launch(device, iterations=_FINAL.steps + 2) * thread_groups.WIDEST
    return min(1 << 24, by_memory, by_loops)


def _rounds(model: Model, max_samples: int) -> list[Round]:
    samples = round_up(max_samples, BLOCK)
    first = min(samples, _FIRST_SAMPLES)
    blind = [
        Round(count, drawn, guided=0) for count, drawn in ((first, 0), (samples - first, first)) if count
    ]
    return [*blind, _GUIDED] if model is FUNDAMENTAL else blind


@primitive
def search(
    points0: Array,
    points1: Array,
    counts: Array | None,
    model: Model,
    threshold: float,
    seed: Array | int,
    max_samples: int,
    trusted: int,
) -> PaddedGeometry:
    """The geometry of (pairs, capacity, 2) points. A pair of exactly `trusted` matches is not tested."""
    device, (pairs, capacity, _) = points0.device, points0.shape
    out = PaddedGeometry(
        empty((pairs, 3, 3), k.f32, device),
        empty((pairs, capacity), k.bool_, device),
        empty((pairs,), k.i32, device),
    )
    rounds, column = _rounds(model, max_samples), column_length(capacity)
    slots, blocks = len(rounds) * PER_ROUND + 1, max(plan.samples for plan in rounds) // BLOCK
    width = HEADER + COLUMNS * column
    nbytes, work = 4 * (width + column + 9 * blocks), blocks * BLOCK * _OPERATIONS_PER_SAMPLE
    together = min(max(1, _SCRATCH_BYTES // nbytes), limits.most_per_launch(device, nbytes=nbytes, work=work))
    for first in range(0, pairs, together):
        some, size = slice(first, first + together), min(together, pairs - first)
        tables = Tables(empty((size, width), k.f32, device), column, threshold)
        leaders = empty((size, slots), k.i32, device)
        proposals = Proposals(empty((size, blocks, 9), k.f32, device), leaders, blocks)
        candidates = Candidates(empty((size, slots, RECORD), k.f32, device), slots, filled=0)
        points = plain(points0[some], k.f32), plain(points1[some], k.f32)
        live = None if counts is None else plain(counts[some], k.i32)
        thread_groups.launch_workgroups(
            fill_tables, device, size, tables, points, live, capacity, seed, leaders, slots
        )
        guides = None
        if rounds[-1].guided:
            guides = Guides(empty((size, column), k.i32, device), empty((size, 10), k.f32, device))
        for plan in rounds:
            if plan.guided:
                thread_groups.launch_workgroups(make_guides, device, size, tables, candidates, guides)
            launch(
                propose,
                size * plan.samples // BLOCK,
                tables,
                candidates,
                proposals,
                guides,
                plan,
                model=model,
                work=size * plan.samples * _OPERATIONS_PER_SAMPLE,
            )
            thread_groups.launch_workgroups(
                refine, device, size * PER_ROUND, tables, candidates, proposals, _LOCAL, model=model
            )
            candidates = candidates._replace(filled=candidates.filled + PER_ROUND)
        thread_groups.launch_workgroups(
            refine, device, size, tables, candidates, proposals, _FINAL, model=model
        )
        results = PaddedGeometry(*(array[some] for array in out))
        thread_groups.launch_workgroups(
            judge, device, size, tables, candidates, results, capacity, trusted, model=model
        )
    return out


def plain(array: Array, dtype: k.DType) -> Array:
    """Contiguous, and of that dtype."""
    return contiguous(array) if array.dtype == dtype else copy(array, dtype)
