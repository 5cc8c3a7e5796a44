"""Attention for GPUs without tensor cores. A workgroup takes a block of queries, and both products are tiles."""

from collections.abc import Sequence
from functools import partial

from tensight import kernel as k
from tensight.algorithms.rounding import ceil_div, round_up
from tensight.algorithms.tiles import RUN, Item, Panel, Tiling, launch_tiles, write
from tensight.ops.attention.kernels.softmax import Queries, Shape, Sizes, Softmax, greater, launch_all
from tensight.ops.attention.problem import Problem, repacked

_STRETCH = 256  # keys whose values are added in a row, in registers


class _Weights:
    """The first operand of the second product, which the items already hold."""

    def __init__(self, item: Item, weights: list[list[k.Value]]) -> None:
        self.side, self._item, self._columns = item.tiling.height, item, list(zip(*weights, strict=True))

    def fetch(self, first: k.Operand) -> list[k.Value]:
        return []

    def put(self, board: k.Ref, first: k.Value, fetched: Sequence[k.Value]) -> None:
        item, chunk = self._item, self._item.tiling.chunk
        for run in range(0, len(self._columns), RUN):
            with k.if_(item.column(run) & -chunk == first):
                for number in range(run, run + RUN):
                    start = (item.column(number) & chunk - 1) * self.side
                    write(board, [start + row for row in item.row_starts], self._columns[number])


def _attend(arrays: Problem, sizes: Sizes, *, shape: Shape, tiling: Tiling) -> None:
    """The queries and keys come transposed. Each item adds up its own weights, and shares only their level."""
    queries, width = Queries(arrays, sizes, shape), round_up(shape.value_head, tiling.across * RUN)
    item, channels = Item(tiling, k.f32, width), width // tiling.across
    numbers = [queries.first + item.row(number) for number in range(tiling.rows)]
    softmaxes, totals = [Softmax(k.f32) for _ in numbers], k.local(tiling.rows * channels, k.f32)
    for slot in k.loop(0, tiling.rows * channels):
        totals[slot] = 0

    def panel(
        name: str, side: int, corner: tuple[k.Operand, k.Operand], ends: tuple[k.Operand, k.Operand]
    ) -> Panel:
        values = getattr(arrays, name).shifted(queries.at(name, *corner))
        return Panel(tiling, side, values, queries.pitch(name), ends[0] - corner[0], ends[1] - corner[1])

    def scores(start: k.Value) -> list[list[k.Value]]:
        own = panel("queries", tiling.height, (0, queries.first), (shape.head, sizes.queries))
        theirs = panel("keys", tiling.width, (0, start), (shape.head, sizes.keys))
        item.multiply(products := item.zeros(tiling.columns), (own, theirs), 0, shape.head)
        return [
            [queries.masked(product, row, start + item.column(n)) for n, product in enumerate(row_products)]
            for row, row_products in zip(map(queries.row, numbers), products, strict=True)
        ]

    for stretch in k.loop(0, queries.reach, _STRETCH):
        parts, faded = item.zeros(channels), [k.var(1.0) for _ in numbers]
        for start in k.loop(stretch, k.minimum(stretch + _STRETCH, queries.reach), tiling.width):
            found, weights = scores(start), []
            tops = item.across(greater, list(map(Softmax.note, softmaxes, found)))
            for softmax, top, row_scores, row_parts, so_far in zip(
                softmaxes, tops, found, parts, faded, strict=True
            ):
                softmax.note([top])
                fade = softmax.settle()
                weights.append(softmax.weigh(row_scores))
                for variable in (*row_parts, so_far):
                    variable.set(variable * fade)
            values = panel("values", width, (start, 0), (sizes.keys, shape.value_head))
            item.multiply(
                parts, (_Weights(item, weights), values), 0, k.minimum(sizes.keys - start, tiling.width)
            )
        for row, (row_parts, so_far) in enumerate(zip(parts, faded, strict=True)):
            for place, part in enumerate(row_parts, row * channels):
                totals[place] = totals[place] * so_far + part
    shares = list(map(Softmax.share, item.across(k.Value.__add__, [each.total.get() for each in softmaxes])))
    spoilt = [k.var(0.0) for _ in numbers]
    for slot in k.loop(0, channels):
        for row, (number, share) in enumerate(zip(numbers, shares, strict=True)):
            with k.if_((number < sizes.queries) & (item.column(slot) < shape.value_head)):
                result = totals[row * channels + slot] * share
                arrays.out[queries.at("out", number, item.column(slot))] = result
                spoilt[row].set(k.where(k.is_finite(result), spoilt[row], 1.0))
    if arrays.doubts is not None:
        for number, flag in zip(numbers, item.across(k.maximum, [x.get() for x in spoilt]), strict=True):
            with k.if_((number < sizes.queries) & (item.place == 0)):
                arrays.doubts[queries.at("doubts", number, 0)] = flag


def attend(problem: Problem, scale: float, causal: bool) -> None:
    head, (length, value_head) = problem.queries.shape[-1], problem.values.shape[-2:]
    queries, keys, values = (
        repacked(x, k.f32, RUN) for x in (problem.queries.mT, problem.keys.mT, problem.values)
    )
    problem = problem._replace(queries=queries, keys=keys, values=values)
    tiling = Tiling(16, 8, 4, 8, 16 if value_head <= 128 else 8)  # within 16 KiB of workgroup memory
    turns = ceil_div(length, tiling.width) * (tiling.turns(head) + tiling.turns(tiling.width) + 2)
    shape = Shape(head, value_head, tiling.height, causal)
    launch_all(partial(launch_tiles, _attend, tiling=tiling), problem, length, scale, shape, turns)
