"""Attention for GPUs without tensor cores. Both of its products are built on `algorithms.tiles`."""

from collections.abc import Sequence
from functools import partial

from tensight import kernel as k
from tensight.algorithms.rounding import ceil_div, round_up
from tensight.algorithms.tiles import (
    VECTOR,
    MatrixLoader,
    ThreadTile,
    WorkgroupTiling,
    launch_tiles,
    store_vectors,
)
from tensight.ops.attention.kernels.softmax import (
    AttentionConfig,
    AttentionSizes,
    OnlineSoftmax,
    QueryBlock,
    greater,
    launch_all,
)
from tensight.ops.attention.problem import AttentionProblem, repacked

_KEYS_PER_SUM = 256  # keys whose values go into one partial sum, in registers


class _WeightLoader:
    """An `OperandLoader` for the softmax's weights, which the threads already hold in registers."""

    def __init__(self, thread: ThreadTile, weights: list[list[k.Value]]) -> None:
        self.side, self._thread = thread.tiling.height, thread
        self._columns = list(zip(*weights, strict=True))

    def fetch(self, first: k.Operand) -> list[k.Value]:
        return []

    def stage(self, buffer: k.Ref, first: k.Value, fetched: Sequence[k.Value]) -> None:
        thread, chunk = self._thread, self._thread.tiling.chunk
        for vector in range(0, len(self._columns), VECTOR):
            with k.if_(thread.column(vector) & -chunk == first):
                for number in range(vector, vector + VECTOR):
                    start = (thread.column(number) & chunk - 1) * self.side
                    store_vectors(buffer, [start + row for row in thread.row_starts], self._columns[number])


def _attention_tiled(
    arrays: AttentionProblem, sizes: AttentionSizes, *, config: AttentionConfig, tiling: WorkgroupTiling
) -> None:
    """A workgroup takes one block of queries through all their keys. The queries and keys come transposed.

    The threads that share a query exchange only its maximum for each tile. Each adds up its own weights until the end.
    """
    queries = QueryBlock(arrays, sizes, config)
    width = round_up(config.value_head, tiling.threads_across * VECTOR)
    thread, channels = ThreadTile(tiling, k.f32, width), width // tiling.threads_across
    numbers = [queries.first + thread.row(number) for number in range(tiling.rows)]
    softmaxes, totals = [OnlineSoftmax(k.f32) for _ in numbers], k.local(tiling.rows * channels, k.f32)
    for slot in k.loop(0, tiling.rows * channels):
        totals[slot] = 0

    def loader(
        name: str, side: int, corner: tuple[k.Operand, k.Operand], ends: tuple[k.Operand, k.Operand]
    ) -> MatrixLoader:
        values = getattr(arrays, name).shifted(queries.at(name, *corner))
        return MatrixLoader(
            tiling, side, values, queries.pitch(name), ends[0] - corner[0], ends[1] - corner[1]
        )

    def scores(start: k.Value) -> list[list[k.Value]]:
        query_loader = loader("queries", tiling.height, (0, queries.first), (config.head, sizes.queries))
        key_loader = loader("keys", tiling.width, (0, start), (config.head, sizes.keys))
        thread.multiply(products := thread.zeros(tiling.columns), (query_loader, key_loader), 0, config.head)
        return [
            [queries.masked(product, row, start + thread.column(n)) for n, product in enumerate(row_products)]
            for row, row_products in zip(map(queries.row, numbers), products, strict=True)
        ]

    for block in k.loop(0, queries.visible_keys, _KEYS_PER_SUM):
        parts, block_corrections = thread.zeros(channels), [k.var(1.0) for _ in numbers]
        for start in k.loop(block, k.minimum(block + _KEYS_PER_SUM, queries.visible_keys), tiling.width):
            found, weights = scores(start), []
            maxima = thread.reduce_rows(greater, list(map(OnlineSoftmax.update_max, softmaxes, found)))
            for softmax, maximum, row_scores, row_parts, so_far in zip(
                softmaxes, maxima, found, parts, block_corrections, strict=True
            ):
                softmax.update_max([maximum])
                correction = softmax.rescale()
                weights.append(softmax.exponentiate(row_scores))
                for variable in (*row_parts, so_far):
                    variable.set(variable * correction)
            values = loader("values", width, (start, 0), (sizes.keys, config.value_head))
            loaders = _WeightLoader(thread, weights), values
            thread.multiply(parts, loaders, 0, k.minimum(sizes.keys - start, tiling.width))
        for row, (row_parts, so_far) in enumerate(zip(parts, block_corrections, strict=True)):
            for index, part in enumerate(row_parts, row * channels):
                totals[index] = totals[index] * so_far + part
    weight_totals = thread.reduce_rows(k.Value.__add__, [each.total.get() for each in softmaxes])
    normalisers = list(map(OnlineSoftmax.normaliser, weight_totals))
    flags = [k.var(0.0) for _ in numbers]
    for slot in k.loop(0, channels):
        for row, (number, normaliser) in enumerate(zip(numbers, normalisers, strict=True)):
            with k.if_((number < sizes.queries) & (thread.column(slot) < config.value_head)):
                result = totals[row * channels + slot] * normaliser
                arrays.out[queries.at("out", number, thread.column(slot))] = result
                flags[row].set(k.where(k.is_finite(result), flags[row], 1.0))
    if arrays.flags is not None:
        row_flags = thread.reduce_rows(k.maximum, [x.get() for x in flags])
        for number, flag in zip(numbers, row_flags, strict=True):
            with k.if_((number < sizes.queries) & (thread.thread_column == 0)):
                arrays.flags[queries.at("flags", number, 0)] = flag


def attend(problem: AttentionProblem, scale: float, causal: bool) -> None:
    head, (num_keys, value_head) = problem.queries.shape[-1], problem.values.shape[-2:]
    queries, keys, values = (
        repacked(x, k.f32, VECTOR) for x in (problem.queries.mT, problem.keys.mT, problem.values)
    )
    problem = problem._replace(queries=queries, keys=keys, values=values)
    # The chunk keeps the buffers within the 16 KiB of shared memory that WebGPU guarantees.
    tiling = WorkgroupTiling(16, 8, 4, 8, 16 if value_head <= 128 else 8)
    per_tile = tiling.iterations(head) + tiling.iterations(tiling.width) + 2
    iterations = ceil_div(num_keys, tiling.width) * per_tile
    config = AttentionConfig(head, value_head, tiling.height, causal)
    launch_all(
        partial(launch_tiles, _attention_tiled, tiling=tiling), problem, num_keys, scale, config, iterations
    )
