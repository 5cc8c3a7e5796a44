"""Attention in which all lanes read the same key and value at once. It suits CPUs, and float64 on GPUs."""

from functools import partial

from tensight import kernel as k
from tensight.algorithms.rounding import ceil_div, round_up
from tensight.array import launch
from tensight.ops.attention.kernels.gpu_few_keys import redo
from tensight.ops.attention.kernels.softmax import Queries, Shape, Sizes, Softmax, launch_all
from tensight.ops.attention.problem import Problem, repacked

_BLOCK = 64  # keys between two updates of the softmax
_GROUP = 8  # keys, or channels, whose sums a lane holds in registers


class _Lanes(Queries):
    """Each lane has some queries of its own."""

    def __init__(self, arrays: Problem, sizes: Sizes, shape: Shape) -> None:
        super().__init__(arrays, sizes, shape)
        self.numbers = [
            self.first + first + k.position()[0] for first in range(0, shape.block, k.target().lanes)
        ]
        self.rows = list(map(self.row, self.numbers))

    def all_rows(self, number: int) -> list[k.Value]:
        """Every lane's `rows[number]`."""
        lanes = k.target().lanes
        return [self.row(self.first + number * lanes + lane) for lane in range(lanes)]


def _prefetch(queries: _Lanes, name: str, first: k.Value, size: int) -> None:
    """A group of rows. In a short sequence, they are new to the cache."""
    for row in k.loop(first, first + _GROUP):
        for channel in range(0, size, 64 // queries.dtype.itemsize):
            getattr(queries.arrays, name).prefetch(queries.at(name, row, channel))


def _score(
    queries: _Lanes, heads: list[k.Ref], start: k.Value, weights: list[k.Ref], softmaxes: list[Softmax]
) -> k.Value:
    """Leaves a block's scores in `weights`, and returns how many it has, in whole groups."""
    count: k.Value = round_up(k.minimum(queries.reach - start, _BLOCK), _GROUP)
    for group in k.loop(0, count, _GROUP):
        keys = [start + group + member for member in range(_GROUP)]
        places = [queries.at("keys", k.minimum(key, queries.sizes.keys - 1), 0) for key in keys]
        if not k.target().is_gpu:
            with k.if_(queries.first == 0):
                _prefetch(queries, "keys", start + group + _GROUP, queries.shape.head)
                _prefetch(queries, "values", start + group, queries.shape.value_head)
        products = [[k.var(0, queries.dtype) for _ in keys] for _ in heads]
        for channel in k.loop(0, queries.shape.head):
            own = [head[channel] for head in heads]
            for member, place in enumerate(places):
                theirs = queries.arrays.keys[place + channel]
                for row_products, mine in zip(products, own, strict=True):
                    row_products[member].set(row_products[member] + mine * theirs)
        for row, row_products, scores, softmax in zip(
            queries.rows, products, weights, softmaxes, strict=True
        ):
            found = [
                queries.masked(product, row, key) for key, product in zip(keys, row_products, strict=True)
            ]
            scores.store_wide(group, found)
            softmax.note(found)
    return count


def _weigh(softmax: Softmax, scores: k.Ref, count: k.Value) -> k.Value:
    """Turn a block's scores into weights. Returns the factor for earlier sums."""
    fade, added = softmax.settle(), k.var(0, scores.dtype)
    for first in k.loop(0, count, _GROUP):
        scores.store_wide(first, softmax.weigh(scores.load_wide(first, _GROUP), added))
    softmax.total.set(softmax.total + added)
    return fade


def _gather(
    queries: _Lanes, start: k.Value, weights: list[k.Ref], sums: list[k.Ref], fades: list[k.Value]
) -> None:
    for channel in k.loop(0, queries.shape.value_head, _GROUP):
        parts = [[k.var(0, queries.dtype) for _ in range(_GROUP)] for _ in sums]
        for member in k.loop(0, k.minimum(queries.reach - start, _BLOCK)):
            values = queries.arrays.values.load_wide(queries.at("values", start + member, channel), _GROUP)
            for row_parts, weight in zip(parts, [row[member] for row in weights], strict=True):
                for part, value in zip(row_parts, values, strict=True):
                    part.set(part + weight * value)
        for row_sums, row_parts, fade in zip(sums, parts, fades, strict=True):
            for number, part in enumerate(row_parts):
                row_sums[channel + number] = row_sums[channel + number] * fade + part


def _read(queries: _Lanes, number: int, head: k.Ref) -> None:
    """Fill each lane's `head` with its query of that number."""
    (lane, _), lanes, source = k.position(), k.target().lanes, queries.arrays.queries
    if k.target().is_gpu:
        for channel in k.loop(0, queries.shape.head):
            head[channel] = source[queries.at("queries", queries.rows[number], channel)]
        return
    for first in k.loop(0, queries.shape.head, lanes):
        places = (queries.at("queries", row, first + lane) for row in queries.all_rows(number))
        turned = k.subgroup.transposed([source.load(at, lane < queries.shape.head - first) for at in places])
        head.store_wide(first, turned)


def _write(queries: _Lanes, number: int, sums: k.Ref, share: k.Value) -> None:
    (lane, _), lanes, out = k.position(), k.target().lanes, queries.arrays.out
    if k.target().is_gpu:
        for channel in k.loop(0, queries.shape.value_head):
            out[queries.at("out", queries.rows[number], channel)] = sums[channel] * share
        return
    for first in k.loop(0, queries.shape.value_head, lanes):
        turned = k.subgroup.transposed([total * share for total in sums.load_wide(first, lanes)])
        with k.if_(lane < queries.shape.value_head - first):
            for row, result in zip(queries.all_rows(number), turned, strict=True):
                out[queries.at("out", row, first + lane)] = result


@k.kernel(subgroup=True)
def _attend(arrays: Problem, sizes: Sizes, *, shape: Shape) -> None:
    """It is fast because both products keep a tile of sums in registers, and the softmax needs nothing from
    another lane.
    """
    queries = _Lanes(arrays, sizes, shape)
    wanted = [number < sizes.queries for number in queries.numbers]
    with k.if_(queries.first < sizes.queries):
        unit = max(_GROUP, 1 if k.target().is_gpu else k.target().lanes)
        head_room, room = (round_up(size, unit) for size in (shape.head, shape.value_head))
        heads, sums, weights = (
            [k.local(size, queries.dtype) for _ in wanted] for size in (head_room, room, _BLOCK)
        )
        softmaxes = [Softmax(queries.dtype) for _ in wanted]
        for number, (head, row_sums) in enumerate(zip(heads, sums, strict=True)):
            _read(queries, number, head)
            for channel in k.loop(0, room):
                row_sums[channel] = 0
        for start in k.loop(0, queries.reach, _BLOCK):
            count = _score(queries, heads, start, weights, softmaxes)
            fades = [
                _weigh(softmax, scores, count) for softmax, scores in zip(softmaxes, weights, strict=True)
            ]
            _gather(queries, start, weights, sums, fades)
        spoilt = k.var(0, k.i32)  # a bit for each of the lane's queries
        for number, (row_sums, softmax) in enumerate(zip(sums, softmaxes, strict=True)):
            _write(queries, number, row_sums, share := Softmax.share(softmax.total.get()))
            # The share is at most 1, so the results are finite if this sum is.
            check = k.tree_reduce(k.Value.__add__, [share, *row_sums.load_wide(0, shape.value_head)])
            spoilt.set(spoilt | (wanted[number] & ~k.is_finite(check)) << number)
        if k.target().is_gpu:  # another thread's store to the same place must wait for the next launch
            with k.if_(wanted[0]):
                arrays.doubts[queries.at("doubts", queries.rows[0], 0)] = spoilt
        else:
            for own in k.loop(0, len(wanted)):
                redo(queries, queries.first + own * k.target().lanes, spoilt >> own & 1 != 0)


def _queries_in_a_lane(target: k.Target, dtype: k.DType, count: int) -> int:
    """More of them need fewer loads for each product, but leave more lanes idle at the end."""
    # Each takes eight registers, and x86 has 16 without AVX-512.
    most = 1 if target.is_gpu or target.lanes == 8 or dtype == k.f64 else 3
    return min(range(most, 0, -1), key=lambda own: ceil_div(count, own * target.lanes) * (own + 0.25))


def attend(problem: Problem, scale: float, causal: bool) -> None:
    target, dtype = problem.out.device.target, k.register_type(problem.out.dtype)
    (count, head), (length, value_head) = problem.queries.shape[-2:], problem.values.shape[-2:]
    problem = problem._replace(
        keys=repacked(problem.keys, dtype, 1), values=repacked(problem.values, dtype, _GROUP)
    )
    own = _queries_in_a_lane(target, dtype, count)
    turns = (length + _BLOCK) * (head // _GROUP + ceil_div(value_head, _GROUP) + 2)
    shape = Shape(head, value_head, own * target.lanes, causal)
    launch_all(partial(launch, _attend), problem, length, scale, shape, turns)
