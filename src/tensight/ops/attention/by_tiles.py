"""Attention for GPUs without tensor cores. A team takes 32 queries, and its lanes share both products as tiles."""

from collections.abc import Callable
from functools import partial

from tensight import kernel as k
from tensight.ops.attention.problem import Problem, repacked
from tensight.ops.attention.softmax import BLOCK, Queries, Shape, Sizes, Softmax, launch_all
from tensight.ops.copy import fill

_QUERIES = 32
_PITCH = _QUERIES + 4  # so that the lanes' columns fall in different banks
_ROWS = 8  # of a lane's tile
_ACROSS = 8  # lanes across the team's
_RUN = 4
_SPAN = _ACROSS * _RUN  # columns that the team takes in one load
_TOGETHER = 4  # terms in one turn of a loop


def _read(array: k.Ref, starts: list[k.Value]) -> list[k.Value]:
    return [value for start in starts for value in array.load_wide(start, _RUN, aligned=True)]


def _product(
    terms: int, width: int, operands: Callable[[k.Value], tuple[list[k.Value], list[k.Value]]]
) -> list[list[k.Var]]:
    """A lane's tile, as the sum over terms of a column times a row."""
    tile = [[k.var(0.0) for _ in range(width)] for _ in range(_ROWS)]
    for first in k.loop(0, terms, _TOGETHER):
        for term in range(_TOGETHER):
            column, row = operands(first + term)
            for sums, a in zip(tile, column, strict=True):
                for total, b in zip(sums, row, strict=True):
                    total.set(total + a * b)
    return tile


@k.kernel(team=True)
def _attend(arrays: Problem, sizes: Sizes, *, shape: Shape) -> None:
    """The queries and keys come transposed. It is fast because each load feeds 16 products.

    Scores pass through workgroup memory, key by key, to the lane that keeps their query's softmax.
    """
    queries, softmax, (lane, _) = Queries(arrays, sizes, shape), Softmax(k.f32), k.position()
    top, left = lane // _ACROSS * _ROWS, lane % _ACROSS * _RUN
    board, notes = k.shared(BLOCK * _PITCH, k.f32), k.shared(_QUERIES, k.f32)
    channels = [left + start for start in range(0, shape.value_head, _SPAN)]
    sums = k.local(_ROWS * _RUN * len(channels), k.f32)
    for slot in k.loop(0, _ROWS * _RUN * len(channels)):
        sums[slot] = 0

    def share(value: k.Value) -> None:
        notes[lane] = value
        k.barrier()

    def scoring(start: k.Value, channel: k.Value) -> tuple[list[k.Value], list[k.Value]]:
        own = [queries.at("queries", channel, queries.first + top + run) for run in range(0, _ROWS, _RUN)]
        theirs = [queries.at("keys", channel, start + left + span) for span in range(0, BLOCK, _SPAN)]
        return _read(arrays.queries, own), _read(arrays.keys, theirs)

    def gathering(start: k.Value, chosen: list[k.Value], key: k.Value) -> tuple[list[k.Value], list[k.Value]]:
        values = [queries.at("values", k.minimum(start + key, sizes.keys - 1), channel) for channel in chosen]
        return board.load_wide(key * _PITCH + top, _ROWS), _read(arrays.values, values)

    for start in k.loop(0, queries.reach, BLOCK):
        tile = _product(-(-shape.head // _TOGETHER) * _TOGETHER, BLOCK // _ACROSS, partial(scoring, start))
        k.barrier()
        for across, column in enumerate(zip(*tile, strict=True)):
            board.store_wide((left + across // _RUN * _SPAN + across % _RUN) * _PITCH + top, column)
        k.barrier()
        for first in k.loop(0, BLOCK, _TOGETHER):
            for key in (first + member for member in range(_TOGETHER)):
                at = key * _PITCH + lane
                board[at] = softmax.note(queries.masked(board[at], queries.rows[0], start + key))
        share(softmax.weigh(board, lane, _PITCH, BLOCK))
        for first_run in range(0, len(channels), 2):
            chosen = channels[first_run : first_run + 2]
            for down, parts in enumerate(
                _product(BLOCK, _RUN * len(chosen), partial(gathering, start, chosen))
            ):
                for place, part in enumerate(parts, (down * len(channels) + first_run) * _RUN):
                    sums[place] = sums[place] * notes[top + down] + part
    k.barrier()
    share(softmax.share())
    for row in k.loop(0, k.minimum(sizes.queries - queries.first - top, _ROWS)):
        number = queries.first + top + row
        for slot in k.loop(0, _RUN * len(channels)):
            channel = left + slot // _RUN * _SPAN + slot % _RUN
            with k.if_(channel < shape.value_head):
                result = sums[row * (_RUN * len(channels)) + slot] * notes[top + row]
                arrays.out[queries.at("out", number, channel)] = result
                if arrays.doubts is not None:
                    with k.if_(~k.is_finite(result)):
                        arrays.doubts.atomic("max", queries.at("doubts", number, 0), 1)


def attend(problem: Problem, scale: float, causal: bool) -> None:
    head, (length, value_head) = problem.queries.shape[-1], problem.values.shape[-2:]
    queries, keys = (repacked(x.mT, k.f32, _TOGETHER, BLOCK) for x in (problem.queries, problem.keys))
    problem = problem._replace(queries=queries, keys=keys, values=repacked(problem.values, k.f32, 1, _SPAN))
    if problem.doubts is not None:
        fill(problem.doubts, 0)
    turns = (head + BLOCK * (3 + value_head // BLOCK)) // _TOGETHER + 8
    launch_all(_attend, problem, length, scale, Shape(head, value_head, 1, causal), turns)
