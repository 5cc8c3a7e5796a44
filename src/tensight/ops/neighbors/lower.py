"""Chooses a search's codes and sizes for a device, and launches its stages."""

from typing import Any, NamedTuple

import numpy as np

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.compact import find_indices, is_set
from tensight.algorithms.copy import copy, copy_into, zero_counters
from tensight.algorithms.rounding import ceil_div, power_of_two, round_up, runs
from tensight.algorithms.tiles import VECTOR, WorkgroupTiling, launch_tiles
from tensight.array import Array, empty, launch, limits
from tensight.backends import Device, TritonKernel
from tensight.ops.neighbors.kernels import any_coarse, any_codes, any_rerank
from tensight.ops.neighbors.problem import (
    GROUP,
    INVALID_SCORE,
    KEYS_PER_BUCKET,
    RADIUS,
    STEP_BITS,
    Buckets,
    CodeType,
    DescriptorRows,
    EncodedRows,
    Metric,
    SearchConfig,
)

_TRITON_KERNEL = TritonKernel(
    "tensight.ops.neighbors.kernels.cuda_coarse_triton", "coarse_search_tensor_cores"
)
_SCRATCH_BYTES = 96 << 20  # for each of the keys, the queries' codes and the targets' codes
_FEWEST_BUCKETS = 16  # with more buckets, one is searched in full more rarely, and that costs less
# On a GPU, where the whole launch waits for any subgroup that has to search a bucket in full.
_BUCKETS_PER_NEIGHBOUR = 16
_MOST_BUCKETS = 512


class CoarseTile(NamedTuple):
    """The Triton kernel's constants, as in `SearchConfig`; the words that it takes at a time; and Triton's options."""

    block: int
    tile_groups: int
    chunk: int
    num_warps: int
    num_stages: int


def tensor_tile(device: Device, dimensions: int) -> CoarseTile:
    """Queries of up to 128 dimensions stay in shared memory, of which Hopper has 227 KiB and other cards 99 or more."""
    padded, hopper = max(32, power_of_two(dimensions)), device.tensor_cores // 10 == 9
    if padded > 128:
        return CoarseTile(128, 16, 64, 4, 3) if hopper else CoarseTile(128, 16, 64, 8, 2)
    return CoarseTile(128, 16, padded, 4, 2) if hopper else CoarseTile(128, 8, padded, 4, 3)


def portable_tiling(device: Device) -> WorkgroupTiling:
    return WorkgroupTiling(8, 4, 4, GROUP) if device.software else WorkgroupTiling(16, 16, 8, GROUP, 8, 8)


def _choose_config(device: Device, metric: Metric, dtype: k.DType, width: int, is_sift: bool) -> SearchConfig:
    is_bytes = dtype.itemsize == 1 and metric != "cosine"
    offset = (128 if dtype == np.uint8 and metric == "l2" else 0) if is_bytes else None
    target, dimensions = device.target, width * 8 if metric == "hamming" else width
    if device.tensor_cores:
        tile = tensor_tile(device, dimensions)
        words = round_up(dimensions, tile.chunk)
        return SearchConfig(metric, width, offset, "float16", words, tile.block, tile.tile_groups, 1)
    code: CodeType = "bits" if metric == "hamming" else "int16" if target.pair_dot else "float32"
    if code == "int16" and target.quad_dot and is_bytes and width <= (RADIUS / 128) ** 2:
        code = "int8"  # the bytes are their own codes, as long as their scale is a whole number
    elif code == "int16" and is_sift and target.lanes == 8 and metric == "l2" and width <= 256:
        # It multiplies twice as fast, but is so coarse that it suits only descriptors which are known to lie far apart.
        code, offset = "uint7", None
    words = round_up(
        ceil_div(width, {"bits": 4, "int8": 4, "uint7": 4, "int16": 2}.get(code, 1)), any_coarse.UNROLL
    )
    if target.is_gpu:
        tiling = portable_tiling(device)
        return SearchConfig(metric, width, offset, code, words, tiling.height, tiling.threads_across, VECTOR)
    return SearchConfig(metric, width, offset, code, words, 2 * target.lanes, 1, GROUP)


class SetPairs(NamedTuple):
    """A batch of pairs, each between two sets of consecutive rows."""

    spans: Array
    """int32, (4, pairs): the first row and the size of each pair's queries, and those of its targets."""
    capacity: int
    """The capacity of a set: none has more rows."""


def pairs_at_once(capacity: int, width: int) -> int:
    """How many pairs of sets fill the scratch memory of one launch."""
    return symbolic.max(1, _SCRATCH_BYTES // (4 * max(width, KEYS_PER_BUCKET * _FEWEST_BUCKETS) * capacity))


class NeighbourSearch:
    """Two non-empty arrays of descriptors, measured and ready to be searched in either direction.

    With `sets`, each of its pairs is searched apart. `spare_counters` gives the caller `spare` zeroed int32s, which
    share the header's allocation.
    """

    def __init__(
        self,
        a: Array,
        b: Array,
        metric: Metric,
        sets: SetPairs | None = None,
        spare: int = 0,
        is_sift: bool = False,
    ) -> None:
        dtype = a.dtype if a.dtype == b.dtype or metric == "hamming" else k.f32
        self._device = device = a.device
        self._config = config = _choose_config(device, metric, dtype, int(a.shape[1]), is_sift)
        self.pairs = pairs = 1 if sets is None else sets.spans.shape[1]
        # The header has two maxima and five lists: each pair's count from `flagged`, and the rows of `spans`.
        self._header = zero_counters(2 + 5 * pairs + spare, a)
        self.spare_counters = self._header[2 + 5 * pairs :]
        sides = []
        for side in (a,) if a is b else (a, b):
            if side.dtype != dtype or (side.strides[1] != 1 and side.shape[1] > 1):
                side = copy(side, dtype)
            lengths = empty((side.shape[0],), k.f32, device) if config.byte_offset is None else None
            sides.append(DescriptorRows(side, side.strides[0], side.shape[0], lengths))
        if config.byte_offset is None:
            subgroups = sum(ceil_div(side.size, GROUP) for side in sides)
            launch(any_codes.measure_descriptors, subgroups, tuple(sides), self._header, width=config.width)
        if metric == "cosine":
            sides = list(map(self._normalised, sides))
        self.a, self.b = sides[0], sides[-1]
        if sets is not None:
            copy_into(self._header[2 + pairs : 2 + 5 * pairs].restrided((4, pairs)), sets.spans)
            self.a = self.a._replace(size=sets.capacity, firsts=2 + pairs, sizes=2 + 2 * pairs)
            self.b = self.b._replace(size=sets.capacity, firsts=2 + 3 * pairs, sizes=2 + 4 * pairs)

    def flagged(self, rows: DescriptorRows, flags: Array, most: int) -> DescriptorRows:
        """Select each pair's rows whose flag is set. A pair has at most `most` of them."""
        selected = empty(flags.shape, k.i32, self._device)
        find_indices(is_set, flags, selected, self._header[2 : 2 + self.pairs])
        return rows._replace(size=symbolic.min(rows.size, most), sizes=2, selected=selected)

    def _normalised(self, rows: DescriptorRows) -> DescriptorRows:
        units = empty(rows.data.shape, k.f32, self._device)
        launch(
            any_codes.normalise_descriptors, (self._config.width, rows.size), units, rows, config=self._config
        )
        return rows._replace(data=units, stride=self._config.width)

    def run(
        self,
        queries: DescriptorRows,
        targets: DescriptorRows,
        wanted: int,
        cutoff: any_rerank.Cutoff | None = None,
    ) -> tuple[Array, Array]:
        """The distances and indices of the `wanted` nearest targets of each query. Unused rows stay unwritten.

        To bound scratch memory, the queries are taken a batch at a time, and the targets a panel at a time.
        """
        device, config = self._device, self._config
        count = queries.data.shape[0] if queries.firsts is None else self.pairs * queries.size
        distances, indices = (empty((count, wanted), dtype, device) for dtype in (k.f32, k.i32))
        buckets = self._choose_buckets(self.pairs * queries.size, targets.size, wanted)
        panel = buckets.total * buckets.steps * GROUP
        row_work = panel * config.words * self.pairs
        most = symbolic.min(
            self._most_rows,
            _SCRATCH_BYTES // (4 * KEYS_PER_BUCKET * buckets.total * self.pairs),
            limits.most_per_launch(device, work=row_work * config.block) * config.block,
        )
        batches = 1 if queries.size <= most else ceil_div(queries.size, symbolic.max(most, 1))
        batch = round_up(ceil_div(queries.size, batches), config.block)
        for start, height in runs(queries.size, batch):
            query_codes = self._encode(queries, start, height, batch)
            # The rerank holds one neighbour in each lane, so more neighbours than lanes take several rounds.
            for first in range(0, wanted, device.target.lanes):
                for column, width in runs(targets.size, panel):
                    if first == 0 or panel < targets.size:
                        target_codes = self._encode(
                            targets, column, width, round_up(panel, config.block), True
                        )
                        keys = self._coarse_search(
                            queries, targets, query_codes, target_codes, buckets, batch * row_work
                        )
                    size = min(device.target.lanes, wanted - first)
                    out = any_rerank.RerankOutput(distances, indices, wanted, first, size, column)
                    launch(
                        any_rerank.rerank, self._extent(query_codes),
                        out, keys, buckets, queries, query_codes, targets, target_codes,
                        self._header, cutoff if panel >= targets.size else None, config=config,
                        work=batch * row_work,  # at worst, when all targets tie
                    )  # fmt: skip
        return distances, indices

    @property
    def _most_rows(self) -> int:
        """How many of each pair's rows can be encoded within the scratch memory."""
        return _SCRATCH_BYTES // (4 * self._config.words * self.pairs)

    def _extent(self, codes: EncodedRows) -> int:
        """The number of encoded rows up to the end of the last pair's."""
        extent: int = (self.pairs - 1) * codes.capacity + codes.size
        return extent

    def _choose_buckets(self, queries: int, targets: int, wanted: int) -> Buckets:
        """Enough buckets to fill the device and to hold the neighbours, each as long as the limits allow."""
        device, config = self._device, self._config
        tile, blocks = config.tile_groups * GROUP, ceil_div(queries, config.block)
        if device.target.is_gpu:
            to_fill_device = device.parallelism // 16 // blocks  # two workgroups on each multiprocessor
        else:
            to_fill_device = ceil_div(8 * device.parallelism, blocks)
        for_neighbours = wanted * (_BUCKETS_PER_NEIGHBOUR if device.target.is_gpu else 2)
        fewest = _FEWEST_BUCKETS * (4 if config.code == "uint7" else 1)  # it leaves more groups in doubt
        buckets = symbolic.min(
            symbolic.max(fewest, to_fill_device * config.tile_groups, for_neighbours), _MOST_BUCKETS
        )
        # At worst the rerank's subgroup searches a whole panel, and loops twice over each group's width.
        per_group = 2 * config.width // device.target.lanes + 2 * GROUP
        groups = limits.most_per_launch(device, iterations=per_group) * 2 // 3
        in_time = limits.most_per_launch(device, work=tile * config.block * config.words * self.pairs)
        most_tiles = symbolic.min(self._most_rows // tile, groups // config.tile_groups, in_time)
        tiles = symbolic.max(1, symbolic.min(ceil_div(targets, tile), most_tiles))
        splits = symbolic.min(ceil_div(buckets, config.tile_groups), tiles)
        per_tile = portable_tiling(device).iterations(config.words) + 1
        longest = min(1 << STEP_BITS, limits.most_per_launch(device, iterations=per_tile))
        widest = tile * symbolic.min(tiles, splits * longest)
        panels = 1 if targets <= widest else ceil_div(targets, widest)
        steps = ceil_div(targets, panels * splits * tile)
        return Buckets(ceil_div(targets, panels * steps * tile) * config.tile_groups, steps)

    def _encode(
        self, rows: DescriptorRows, start: int, size: int, capacity: int, as_targets: bool = False
    ) -> EncodedRows:
        config = self._config
        dtype = {"float32": k.f32, "float16": k.f16}.get(config.code, k.i32)
        total_rows = self.pairs * capacity
        words = empty((total_rows, config.words), dtype, self._device)
        codes = EncodedRows(start, size, capacity, words, empty((total_rows,), k.f32, self._device))
        unsigned = as_targets and config.code == "int8"
        launch(
            any_codes.encode_descriptors,
            total_rows,
            rows,
            codes,
            self._header,
            config=config,
            unsigned=unsigned,
        )
        return codes

    def _coarse_search(
        self,
        queries: DescriptorRows,
        targets: DescriptorRows,
        query_codes: EncodedRows,
        target_codes: EncodedRows,
        buckets: Buckets,
        work: int,
    ) -> Array:
        """The keys, of shape (queries, `KEYS_PER_BUCKET`, buckets), with each bucket's best first."""
        config, blocks = self._config, ceil_div(self._extent(query_codes), self._config.block)
        keys = empty((query_codes.half_squares.size, KEYS_PER_BUCKET, buckets.total), k.i32, self._device)
        splits = buckets.total // config.tile_groups
        if config.code != "float16":
            rows = tuple(DescriptorRows(None, 0, 0, sizes=side.sizes) for side in (queries, targets))
            arguments = (blocks * splits, keys, rows, (query_codes, target_codes), buckets, self._header)
            if self._device.target.is_gpu:
                tiling = portable_tiling(self._device)
                launch_tiles(
                    any_coarse.coarse_search_tiled, *arguments, config=config, tiling=tiling, work=work
                )
            else:
                launch(any_coarse.coarse_search_by_lanes, *arguments, config=config)
            return keys
        tile: dict[str, Any] = tensor_tile(self._device, config.dimensions)._asdict()
        launch(
            _TRITON_KERNEL, (blocks, splits),
            keys, query_codes.words, target_codes.words, target_codes.half_squares, self._header,
            queries.sizes, query_codes.start, query_codes.capacity,
            targets.sizes, target_codes.start, target_codes.capacity, buckets.steps,
            words=config.words, group=GROUP, step_bits=STEP_BITS, invalid_score=int(INVALID_SCORE), **tile,
        )  # fmt: skip
        return keys
