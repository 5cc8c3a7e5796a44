"""Attention over a few keys on a GPU, where a tile would be nearly all padding. A team takes one query."""

from functools import partial

from tensight import kernel as k
from tensight.array import launch
from tensight.ops.attention.problem import Problem
from tensight.ops.attention.softmax import Queries, Shape, Sizes, Softmax, is_nothing, launch_all

_GROUP = 8  # keys whose loads are in flight together


@k.kernel(team=True)
def _attend(arrays: Problem, sizes: Sizes, *, shape: Shape) -> None:
    """The lanes share the channels. What is masked out stays out of the sums, so nothing is left to mend."""
    queries, (lane, _), lanes = Queries(arrays, sizes, shape), k.position(), k.target().lanes

    def read(name: str, row: k.Value, size: int) -> list[k.Value]:
        channels = (first + lane for first in range(0, size, lanes))
        return [getattr(arrays, name).load(queries.at(name, row, at), at < size) for at in channels]

    own, softmax = read("queries", queries.first, shape.head), Softmax(queries.dtype)
    sums = [k.var(0, queries.dtype) for _ in range(0, shape.value_head, lanes)]
    for start in k.loop(0, queries.reach, _GROUP):
        rows = [k.minimum(start + member, sizes.keys - 1) for member in range(_GROUP)]
        keys = [read("keys", row, shape.head) for row in rows]
        values = [read("values", row, shape.value_head) for row in rows]
        product = k.team.totals([k.add_up(map(k.Value.__mul__, own, key)) for key in keys])
        score = queries.masked(product, queries.first, start + (lane & _GROUP - 1))
        scores = [k.team.from_lane(score, k.constant(member, k.i32)) for member in range(_GROUP)]
        softmax.note(scores)
        fade, weights = softmax.settle(), softmax.weigh(scores)
        for total, column in zip(sums, zip(*values, strict=True), strict=True):
            terms = zip(scores, weights, column, strict=True)
            total.set(
                total * fade + k.add_up(k.where(is_nothing(s), 0.0, w * value) for s, w, value in terms)
            )
    share = Softmax.share(softmax.total.get())
    for number, total in enumerate(sums):
        with k.if_(number * lanes + lane < shape.value_head):
            arrays.out[queries.at("out", queries.first, number * lanes + lane)] = total * share


def attend(problem: Problem, scale: float, causal: bool) -> None:
    head, (length, value_head) = problem.queries.shape[-1], problem.values.shape[-2:]
    launch_all(partial(launch, _attend), problem, length, scale, Shape(head, value_head, 1, causal), length)
