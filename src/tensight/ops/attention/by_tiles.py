"""Attention for GPUs without tensor cores. A team takes 32 queries, and its lanes share both products as tiles."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeAlias

from tensight import kernel as k
from tensight.ops.attention.problem import Problem, repacked
from tensight.ops.attention.softmax import Queries, Shape, Sizes, Softmax, launch_all
from tensight.ops.copy import fill

_QUERIES = 32
_BLOCK = 32  # keys between two updates of the softmax
_STRETCH = 128  # keys whose values are added in a row, in registers
_PITCH = _BLOCK + 4  # so that the queries' rows start in different banks
_ROWS = 8  # of a lane's tile
_ACROSS = 8  # lanes across the team's
_RUN = 4
_SPAN = _ACROSS * _RUN  # columns that the team takes in one load

_Operands: TypeAlias = tuple[Iterable[Sequence[k.Value]], Iterable[Sequence[k.Value]]]


def _read(array: k.Ref, starts: list[k.Value]) -> list[k.Value]:
    return [value for start in starts for value in array.load_wide(start, _RUN, aligned=True)]


def _zeros(width: int) -> list[list[k.Var]]:
    return [[k.var(0.0) for _ in range(width)] for _ in range(_ROWS)]


def _add_product(tile: list[list[k.Var]], terms: int, operands: Callable[[k.Value], _Operands]) -> None:
    """Add to a lane's tile, for each term, a column times a row. `operands` gives `_RUN` terms."""
    for first in k.loop(0, terms, _RUN):
        for column, row in zip(*operands(first), strict=True):
            for sums, a in zip(tile, column, strict=True):
                for total, b in zip(sums, row, strict=True):
                    total.set(total + a * b)


@k.kernel(team=True)
def _attend(arrays: Problem, sizes: Sizes, *, shape: Shape) -> None:
    """The queries and keys come transposed. It is fast because each load feeds 16 products.

    Scores pass through workgroup memory to the lane that keeps their query's softmax.
    """
    queries, softmax, (lane, _) = Queries(arrays, sizes, shape), Softmax(k.f32), k.position()
    top, left = lane // _ACROSS * _ROWS, lane % _ACROSS * _RUN
    board, notes = k.shared(_QUERIES * _PITCH, k.f32), k.shared(_QUERIES, k.f32)
    channels = [left + start for start in range(0, shape.value_head, _SPAN)]
    sums = k.local(_ROWS * _RUN * len(channels), k.f32)
    for slot in k.loop(0, _ROWS * _RUN * len(channels)):
        sums[slot] = 0

    def share(value: k.Value) -> None:
        notes[lane] = value
        k.barrier()

    def scoring(start: k.Value, first: k.Value) -> _Operands:
        own = [queries.first + top + run for run in range(0, _ROWS, _RUN)]
        theirs = [start + left + span for span in range(0, _BLOCK, _SPAN)]
        return (
            [
                _read(arrays.queries, [queries.at("queries", first + n, at) for at in own])
                for n in range(_RUN)
            ],
            [_read(arrays.keys, [queries.at("keys", first + n, at) for at in theirs]) for n in range(_RUN)],
        )

    def gathering(start: k.Value, first: k.Value) -> _Operands:
        keys = [k.minimum(start + first + n, sizes.keys - 1) for n in range(_RUN)]
        weights = [_read(board, [(top + row) * _PITCH + first]) for row in range(_ROWS)]
        values = [_read(arrays.values, [queries.at("values", key, at) for at in channels]) for key in keys]
        return zip(*weights, strict=True), values

    def weigh(start: k.Value) -> k.Value:
        """Leaves a block's weights on the board, and returns the factor for the lane's query's earlier sums."""
        tile = _zeros(_BLOCK // _ACROSS)
        _add_product(tile, shape.head, partial(scoring, start))
        k.barrier()
        for down, products in enumerate(tile):
            for at in range(0, len(products), _RUN):
                board.store_wide(
                    (top + down) * _PITCH + left + at * _ACROSS, products[at : at + _RUN], aligned=True
                )
        k.barrier()
        for first in k.loop(0, _BLOCK, 2 * _RUN):
            places = [lane * _PITCH + first, lane * _PITCH + first + _RUN]
            given = enumerate(_read(board, places))
            scores = [softmax.note(queries.masked(x, queries.rows[0], start + first + n)) for n, x in given]
            board.store_wide(places[0], scores[:_RUN], aligned=True)
            board.store_wide(places[1], scores[_RUN:], aligned=True)
        return softmax.weigh(board, lane * _PITCH, _BLOCK)

    for stretch in k.loop(0, queries.reach, _STRETCH):
        parts, faded = _zeros(_RUN * len(channels)), k.var(1.0)
        for start in k.loop(stretch, k.minimum(stretch + _STRETCH, queries.reach), _BLOCK):
            share(fade := weigh(start))
            faded.set(faded * fade)
            for down, row_parts in enumerate(parts):
                for part in row_parts:
                    part.set(part * notes[top + down])
            _add_product(parts, _BLOCK, partial(gathering, start))
        k.barrier()
        share(faded)
        for down, row_parts in enumerate(parts):
            for place, part in enumerate(row_parts, down * len(row_parts)):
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
    queries, keys = (repacked(x.mT, k.f32, _RUN, _BLOCK) for x in (problem.queries, problem.keys))
    problem = problem._replace(queries=queries, keys=keys, values=repacked(problem.values, k.f32, 1, _SPAN))
    if problem.doubts is not None:
        fill(problem.doubts, 0)
    turns = (head / _RUN + 8) / _BLOCK + 0.5
    launch_all(_attend, problem, length, scale, Shape(head, value_head, 1, causal), turns)
