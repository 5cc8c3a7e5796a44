"""A stable radix sort of each row, a byte of the keys at a time, from the lowest.

A pass counts each tile's digits, scans the counts, and scatters. A workgroup first sorts its tile by digit in shared
memory, so that neighbouring threads write neighbouring elements.
"""

from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.bitonic_select import SortOrder
from tensight.algorithms.rounding import ceil_div
from tensight.array import Array, empty, launch
from tensight.array.dtypes import fitted
from tensight.ops.reduction.cumsum import cumsum

_DIGIT_BITS = 8
_DIGITS = _THREADS = 1 << _DIGIT_BITS  # each thread also keeps the totals of one digit
_WARPS = _THREADS // k.WARP
_BYTES_PER_THREAD = {"cuda": 64, "webgpu": 16}  # of a tile's values, which must fit in shared memory


class _RadixPass(NamedTuple):
    values: Any
    length: Any
    shift: Any
    flip: Any
    """All the bits of a digit, to sort in descending order; or else 0."""

    def digit(self, value: k.Value) -> k.Value:
        dtype = self.values.dtype
        key = SortOrder(dtype, True).short_key(value)
        if dtype.kind not in "ub" or dtype.itemsize >= 4:  # the key is signed, and negative ones come first
            key = key ^ -(1 << _DIGIT_BITS * _passes(dtype) - 1)
        digit: k.Value = ((key >> self.shift).to(k.i32) & _DIGITS - 1) ^ self.flip.to(k.i32)
        return digit


def _passes(dtype: k.DType) -> int:
    """The bytes of a short key, which for half precision has 19 bits."""
    return dtype.itemsize + (dtype.itemsize == 2 and k.is_float(dtype))


def _lanes_with_digit(digit: k.Value) -> k.Value:
    """A mask of the threads in this one's run of 32 that have the same digit. It includes a barrier."""
    if k.target().kind == "cuda":
        same = k.constant(-1, k.i32)
        for bit in range(_DIGIT_BITS):
            is_set = digit & 1 << bit != 0
            ballot = k.subgroup.ballot(is_set)
            same = same & k.where(is_set, ballot, ~ballot)
        k.barrier()
        return same
    digits, thread = k.shared(_THREADS, k.i32, reused_as="workgroup"), k.workgroup.index()
    digits[thread] = digit
    k.barrier()
    found = k.var(0, k.i32)
    for lane in k.loop(0, k.WARP):
        found.set(found | (digits[(thread & -k.WARP) + lane] == digit).to(k.i32) << lane)
    return found.get()


class _RadixTile:
    """A workgroup's elements, and a counter for each warp and digit.

    A warp holds a contiguous part of the tile. Past the row's end, elements take the last digit, and so come last.
    """

    def __init__(self, source: _RadixPass, per_thread: int) -> None:
        (x, row), self.thread = k.position(), k.workgroup.index()
        lane, warp, size = self.thread & k.WARP - 1, self.thread // k.WARP, per_thread * _THREADS
        self.start, self.row_start = x // _THREADS * size, row * source.length
        self.indices = [self.start + (warp * per_thread + n) * k.WARP + lane for n in range(per_thread)]
        self.values = [source.values.load(self.row_start + at, at < source.length) for at in self.indices]
        self.counters = k.shared(_WARPS * _DIGITS, k.i32, reused_as="counters")
        self.own_counters = [self.thread + warp * _DIGITS for warp in range(_WARPS)]
        """Where each warp's count is of the digit that this thread keeps the totals of."""
        self.count_at = (row * _DIGITS + self.thread) * ceil_div(source.length, size) + x // _THREADS
        for at in self.own_counters:
            self.counters[at] = 0
        k.barrier()
        self._lane, self._first_counter = lane, warp * _DIGITS
        self._digits = [
            k.where(at < source.length, source.digit(value), _DIGITS - 1)
            for at, value in zip(self.indices, self.values, strict=True)
        ]

    def count(self) -> None:
        """Fill the counters. WebGPU has no atomics in shared memory here, so it counts by ranking."""
        if k.target().kind != "cuda":
            self.rank()
            return
        for digit in self._digits:
            self.counters.atomic("add", self._first_counter + digit, 1)
        k.barrier()

    def rank(self) -> list[tuple[k.Value, k.Value]]:
        """Fill the counters. Returns each element's counter, and its rank among the elements that share that."""
        ranks = []
        for digit in self._digits:
            counter = self._first_counter + digit
            before = self.counters[counter]
            same = _lanes_with_digit(digit)
            below = k.popcount(same & ~(k.constant(-1, k.i32) << self._lane))
            with k.if_(below == 0):
                self.counters[counter] = before + k.popcount(same)
            k.barrier()
            ranks.append((counter, before + below))
        return ranks


@k.kernel(block=(_THREADS, 1), padded=True)
def _radix_count(counts: k.Ref, source: _RadixPass, *, per_thread: int) -> None:
    tile = _RadixTile(source, per_thread)
    tile.count()
    counts[tile.count_at] = k.add_up(tile.counters[at] for at in tile.own_counters)


@k.kernel(block=(_THREADS, 1), padded=True)
def _radix_scatter(
    values: k.Ref | None,
    indices: k.Ref | None,
    source: _RadixPass,
    origins: k.Ref | None,
    ends: k.Ref,
    *,
    per_thread: int,
) -> None:
    """`ends` is the inclusive scan of the counts. `origins` is the last pass's `indices`, or None in the first."""
    tile, size = _RadixTile(source, per_thread), per_thread * _THREADS
    ranks = tile.rank()
    counts = [tile.counters[at] for at in tile.own_counters]
    before, _ = k.workgroup.scan(k.add_up(counts))
    for at, count in zip(tile.own_counters, counts, strict=True):
        tile.counters[at], before = before, before + count
    offsets = k.shared(_DIGITS, k.i32)  # by digit, from a place in the sorted tile to that in the row
    offsets[tile.thread] = ends[tile.count_at] - before
    k.barrier()
    places = [tile.counters[counter] + rank for counter, rank in ranks]
    k.barrier()
    sorted_values = k.shared(size, k.register_type(source.values.dtype))
    for place, value in zip(places, tile.values, strict=True):
        sorted_values[place] = value
    if indices is not None:
        sorted_indices = k.shared(size, k.i32, reused_as="counters")
        for place, at in zip(places, tile.indices, strict=True):
            sorted_indices[place] = (
                at if origins is None else origins.load(tile.row_start + at, at < source.length)
            )
    k.barrier()
    for place in (tile.thread + n * _THREADS for n in range(per_thread)):
        with k.if_(tile.start + place < source.length):
            value = sorted_values[place]
            to = tile.row_start + offsets[source.digit(value)] + place
            if values is not None:
                values[to] = value
            if indices is not None:
                indices[to] = sorted_indices[place]


def radix_sort(rows: Array, descending: bool, gives_indices: bool) -> Array:
    """The sorted values of a contiguous matrix's rows, or the indices that sort them."""
    (count, length), device, passes = rows.shape, rows.device, _passes(rows.dtype)
    per_thread = _BYTES_PER_THREAD[device.kind] // max(rows.dtype.itemsize, 4)
    tiles = ceil_div(length, per_thread * _THREADS)
    grid, values, indices = (tiles * _THREADS, count), list[Any]([rows]), list[Any]([None])
    for number in range(passes):
        is_last = number == passes - 1
        source = _RadixPass(values[-1], length, number * _DIGIT_BITS, (_DIGITS - 1) * descending)
        counts = empty((count, _DIGITS * tiles), k.i32, device)
        launch(_radix_count, grid, counts, source, per_thread=per_thread)
        ends, index_type = cumsum(counts, 1, k.i32), fitted(k.i64, device) if is_last else k.i32
        values.append(None if is_last and gives_indices else empty(rows.shape, rows.dtype, device))
        indices.append(empty(rows.shape, index_type, device) if gives_indices else None)
        launch(
            _radix_scatter, grid, values[-1], indices[-1], source, indices[-2], ends, per_thread=per_thread
        )
    result: Array = indices[-1] if gives_indices else values[-1]
    return result
