"""Chooses a search's codes and sizes for a device, and launches its stages."""

from typing import Any, NamedTuple

import numpy as np

from tensight import kernel as k
from tensight.algorithms.compact import find_items, is_set
from tensight.algorithms.copy import copy, copy_into, zero_counters
from tensight.algorithms.rounding import ceil_div, power_of_two, round_up
from tensight.algorithms.tiles import RUN, Tiling, launch_tiles
from tensight.array import Array, empty, launch, limits
from tensight.backends import Device, TritonKernel
from tensight.ops.neighbors.kernels import any_coarse, any_codes, any_rerank
from tensight.ops.neighbors.problem import (
    DEPTH,
    GROUP,
    NEVER,
    RADIUS,
    STEP_BITS,
    Code,
    Metric,
    Piece,
    Rows,
    Scheme,
    Streams,
)

_TENSOR_SCREEN = TritonKernel("tensight.ops.neighbors.kernels.cuda_coarse_triton", "screen")
_SCRATCH_BYTES = 96 << 20  # for each of the keys, the queries' codes and the targets' codes
_FEWEST_STREAMS = 16  # the more there are, the more rarely one overflows, and the less it costs
_STREAMS_A_NEIGHBOUR = 16  # on a GPU, where all wait for the one subgroup that goes through a whole stream
_MOST_STREAMS = 512


class TensorTile(NamedTuple):
    block: int
    classes: int
    chunk: int
    num_warps: int
    num_stages: int


def tensor_tile(device: Device, dimensions: int) -> TensorTile:
    """Narrow queries stay in shared memory, of which Hopper has 227 KiB and other cards 99 or more."""
    whole, hopper = max(32, power_of_two(dimensions)), device.tensor_cores // 10 == 9
    if whole > 128:
        return TensorTile(128, 16, 64, 4, 3) if hopper else TensorTile(128, 16, 64, 8, 2)
    return TensorTile(128, 16, whole, 4, 2) if hopper else TensorTile(128, 8, whole, 4, 3)


def portable_tiling(device: Device) -> Tiling:
    return Tiling(8, 4, 4, GROUP) if device.software else Tiling(16, 16, 8, GROUP, unroll=16)


def _choose_scheme(device: Device, metric: Metric, dtype: k.DType, width: int) -> Scheme:
    is_bytes = dtype.itemsize == 1 and metric != "cosine"
    offset = (128 if dtype == np.uint8 and metric == "l2" else 0) if is_bytes else None
    target, dimensions = device.target, width * 8 if metric == "hamming" else width
    if device.tensor_cores:
        tile = tensor_tile(device, dimensions)
        return Scheme(
            metric, width, offset, "float16", round_up(dimensions, tile.chunk), tile.block, tile.classes, 1
        )
    code: Code = "bits" if metric == "hamming" else "int16" if target.pair_dot else "float32"
    if code == "int16" and target.quad_dot and is_bytes and width <= (RADIUS / 128) ** 2:
        code = "int8"  # the bytes themselves, as long as their scale is a whole number
    words = round_up(ceil_div(width, {"bits": 4, "int8": 4, "int16": 2}.get(code, 1)), any_coarse.UNROLL)
    if target.is_gpu:
        tiling = portable_tiling(device)
        return Scheme(metric, width, offset, code, words, tiling.height, tiling.across, RUN)
    # Queries in a lane, each of which takes a group's worth of registers. x86 has 16 without AVX-512.
    per_lane = 1 if target.pair_dot and target.lanes == 8 else 2
    return Scheme(metric, width, offset, code, words, per_lane * target.lanes, 1, GROUP)


class Sets(NamedTuple):
    """A batch of pairs, each between two sets of consecutive rows."""

    spans: Array
    """int32, (4, pairs): the first row and the size of each pair's queries, and those of its targets."""
    room: int
    """No set is larger."""


def pairs_at_once(room: int, width: int) -> int:
    """How many pairs of sets fill the scratch memory of one launch."""
    return max(1, _SCRATCH_BYTES // (4 * max(width, DEPTH * _FEWEST_STREAMS) * room))


class Search:
    """Two non-empty arrays of descriptors, measured and ready to be searched in either direction."""

    def __init__(self, a: Array, b: Array, metric: Metric, sets: Sets | None = None, spare: int = 0) -> None:
        dtype = a.dtype if a.dtype == b.dtype or metric == "hamming" else k.f32
        self._device = device = a.device
        self._scheme = scheme = _choose_scheme(device, metric, dtype, a.shape[1])
        self.pairs = pairs = 1 if sets is None else sets.spans.shape[1]
        self._header = zero_counters(1 + 5 * pairs + spare, a)
        self.spare_counters = self._header[1 + 5 * pairs :]
        sides = []
        for side in (a,) if a is b else (a, b):
            if side.dtype != dtype or (side.strides[1] != 1 and side.shape[1] > 1):
                side = copy(side, dtype)
            lengths = empty((len(side),), k.f32, device) if scheme.byte_offset is None else None
            sides.append(Rows(side, side.strides[0], len(side), lengths))
        if scheme.byte_offset is None:
            subgroups = sum(ceil_div(side.size, GROUP) for side in sides)
            launch(any_codes.measure, subgroups, tuple(sides), self._header, width=scheme.width)
        if metric == "cosine":
            sides = list(map(self._normalised, sides))
        self.a, self.b = sides[0], sides[-1]
        if sets is not None:
            copy_into(self._header[1 + pairs : 1 + 5 * pairs].restrided((4, pairs)), sets.spans)
            self.a = self.a._replace(size=sets.room, firsts=1 + pairs, sizes=1 + 2 * pairs)
            self.b = self.b._replace(size=sets.room, firsts=1 + 3 * pairs, sizes=1 + 4 * pairs)

    def flagged(self, rows: Rows, flags: Array, most: int) -> Rows:
        """Those of each pair's rows whose flag is set, of which there are at most `most`."""
        picks = empty(flags.shape, k.i32, self._device)
        find_items(is_set, flags, picks, self._header[1 : 1 + self.pairs])
        return rows._replace(size=min(rows.size, most), sizes=1, picks=picks)

    def _normalised(self, rows: Rows) -> Rows:
        units = empty(rows.data.shape, k.f32, self._device)
        launch(any_codes.normalise, (self._scheme.width, rows.size), units, rows, scheme=self._scheme)
        return rows._replace(data=units, stride=self._scheme.width)

    def run(
        self, queries: Rows, targets: Rows, wanted: int, cutoff: any_rerank.Cutoff | None = None
    ) -> tuple[Array, Array]:
        """Distances and indices, `wanted` for each row of the queries' set or sets. Unused rows stay unwritten."""
        device, scheme = self._device, self._scheme
        count = len(queries.data) if queries.firsts is None else self.pairs * queries.size
        distances, indices = (empty((count, wanted), dtype, device) for dtype in (k.f32, k.i32))
        streams = self._deal(self.pairs * queries.size, targets.size, wanted)
        panel = streams.total * streams.steps * GROUP
        most = min(self._most_rows, _SCRATCH_BYTES // (4 * DEPTH * streams.total * self.pairs))
        row_work = panel * scheme.words * self.pairs
        most = min(most, limits.most_per_launch(device, work=row_work * scheme.block) * scheme.block)
        batch = round_up(ceil_div(queries.size, ceil_div(queries.size, max(most, 1))), scheme.block)
        for start in range(0, queries.size, batch):
            own = self._encode(queries, start, min(batch, queries.size - start), batch)
            # A subgroup holds one neighbour a lane, so a long list takes several rounds.
            for first in range(0, wanted, device.target.lanes):
                for column in range(0, targets.size, panel):
                    if first == 0 or panel < targets.size:
                        size = min(panel, targets.size - column)
                        theirs = self._encode(targets, column, size, round_up(panel, scheme.block), True)
                        keys = self._screen(queries, targets, own, theirs, streams, batch * row_work)
                    size = min(device.target.lanes, wanted - first)
                    out = any_rerank.Neighbours(distances, indices, wanted, first, size, column)
                    launch(
                        any_rerank.settle, self._extent(own), out, keys, streams, queries, own, targets, theirs,
                        self._header, cutoff if panel >= targets.size else None, scheme=scheme,
                        work=batch * row_work,  # at worst, when all targets tie
                    )  # fmt: skip
        return distances, indices

    @property
    def _most_rows(self) -> int:
        return _SCRATCH_BYTES // (4 * self._scheme.words * self.pairs)

    def _extent(self, piece: Piece) -> int:
        """Where the last pair's rows end."""
        return int((self.pairs - 1) * piece.room + piece.size)

    def _deal(self, queries: int, targets: int, wanted: int) -> Streams:
        """Enough streams to fill the device and to hold the neighbours, each as long as the limits allow."""
        device, scheme = self._device, self._scheme
        tile, blocks = scheme.classes * GROUP, ceil_div(queries, scheme.block)
        if device.target.is_gpu:
            filling = device.parallelism // 16 // blocks  # two workgroups on each multiprocessor
        else:
            filling = ceil_div(8 * device.parallelism, blocks)
        roomy = wanted * (_STREAMS_A_NEIGHBOUR if device.target.is_gpu else 2)
        streams = min(max(_FEWEST_STREAMS, filling * scheme.classes, roomy), _MOST_STREAMS)
        # At worst the settling subgroup goes through a whole panel, twice across each group.
        groups = (
            limits.most_per_launch(device, iterations=2 * scheme.width // device.target.lanes + 2 * GROUP)
            * 2
            // 3
        )
        tiles = max(1, min(ceil_div(targets, tile), self._most_rows // tile, groups // scheme.classes))
        splits = min(ceil_div(streams, scheme.classes), tiles)
        per_tile = portable_tiling(device).turns(scheme.words) + 1
        longest = min(1 << STEP_BITS, limits.most_per_launch(device, iterations=per_tile))
        panels = ceil_div(targets, tile * min(tiles, splits * longest))
        steps = ceil_div(targets, panels * splits * tile)
        return Streams(ceil_div(targets, panels * steps * tile) * scheme.classes, steps)

    def _encode(self, rows: Rows, start: int, size: int, room: int, as_targets: bool = False) -> Piece:
        scheme = self._scheme
        dtype = {"float32": k.f32, "float16": k.f16}.get(scheme.code, k.i32)
        rooms = self.pairs * room
        words = empty((rooms, scheme.words), dtype, self._device)
        piece = Piece(start, size, room, words, empty((rooms,), k.f32, self._device))
        unsigned = as_targets and scheme.code == "int8"
        launch(any_codes.encode, rooms, rows, piece, self._header, scheme=scheme, unsigned=unsigned)
        return piece

    def _screen(
        self, queries: Rows, targets: Rows, own: Piece, theirs: Piece, streams: Streams, work: int
    ) -> Array:
        scheme, blocks = self._scheme, ceil_div(self._extent(own), self._scheme.block)
        keys = empty((len(own.halves), DEPTH, streams.total), k.i32, self._device)
        splits = streams.total // scheme.classes
        if scheme.code != "float16":
            rows = tuple(Rows(None, 0, 0, sizes=side.sizes) for side in (queries, targets))
            arguments, count = (keys, rows, (own, theirs), streams, self._header), blocks * splits
            if self._device.target.is_gpu:
                launch_tiles(
                    any_coarse.by_tiles,
                    count,
                    *arguments,
                    scheme=scheme,
                    tiling=portable_tiling(self._device),
                    work=work,
                )
            else:
                launch(any_coarse.by_lanes, count, *arguments, scheme=scheme)
            return keys
        tile: dict[str, Any] = tensor_tile(self._device, scheme.dimensions)._asdict()
        launch(
            _TENSOR_SCREEN, (blocks, splits),
            keys, own.words, theirs.words, theirs.halves, self._header,
            queries.sizes, own.start, own.room, targets.sizes, theirs.start, theirs.room, streams.steps,
            words=scheme.words, group=GROUP, step_bits=STEP_BITS, never=int(NEVER), **tile,
        )  # fmt: skip
        return keys
