"""Sorting and selecting in long rows with NumPy's vectorised quicksort."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensight.backends.builds import thread_count

_FEW_KEYS = 1024  # for so few, NumPy's stable sort is quicker than packing words
_MAX_PARTITIONS = 6  # for more ranks than this, one sort is quicker
_BLOCK_SIZE = 1 << 17  # elements: worth a thread, and few enough to stay in its cache between passes


def _by_blocks(function: Callable[..., None], *matrices: NDArray[Any]) -> None:
    """Call a function on blocks of rows, from several threads. NumPy releases the GIL while it sorts."""
    count, length = matrices[0].shape
    starts = range(0, count, step := -(-_BLOCK_SIZE // length))
    if len(starts) == 1:
        function(*matrices)
        return
    unclaimed = iter(starts)

    def work() -> None:
        for start in unclaimed:
            function(*(x[start : start + step] for x in matrices))

    # The caller works too, since new threads take long to start and at first share its core.
    with ThreadPoolExecutor(thread_count()) as pool:
        jobs = [pool.submit(work) for _ in range(min(thread_count(), len(starts)) - 1)]
        work()
        for job in jobs:
            job.result()


def _sort(rows: NDArray[Any]) -> None:
    """A stable sort. Only the signs of zeros can show that quicksort is not one, so they are put back in order."""
    zeros = None
    if rows.dtype.kind == "f" and rows.view(f"i{rows.itemsize}").min() == -(1 << 8 * rows.itemsize - 1):
        zeros = rows[rows == 0]
    rows.sort(kind="stable" if rows.itemsize == 1 else None)  # for bytes, that is a counting sort
    if zeros is not None:
        rows[rows == 0] = zeros


def _argsort(order: NDArray[Any], keys: NDArray[Any]) -> None:
    """A stable argsort of signed integers, by sorting 64-bit words that hold a key above its index."""
    if keys.size <= _FEW_KEYS:
        order[...] = keys.argsort(kind="stable")
        return
    least, index_bits = keys.min(), (keys.shape[1] - 1).bit_length()
    span = int(keys.max()) - int(least)
    if span < 256:
        order[...] = (keys - least).astype(np.uint8).argsort(kind="stable")
        return
    words = np.subtract(keys, least, out=order, dtype=np.int64).view(np.uint64)
    if dropped_bits := max(span.bit_length() + index_bits - 64, 0):
        words >>= dropped_bits
    words <<= index_bits
    words |= np.arange(keys.shape[1], dtype=np.uint32)
    words.sort()
    ties = (words[:, 1:] ^ words[:, :-1]) < 1 << index_bits if dropped_bits else None
    words &= (1 << index_bits) - 1
    if ties is not None and ties.any():  # the dropped bits decide among these
        is_tied = np.zeros(keys.shape, bool)
        is_tied[:, 1:] = ties
        is_tied[:, :-1] |= ties
        places = np.flatnonzero(is_tied)
        row, tied = places // keys.shape[1], order.take(places)
        order.put(places, tied[np.lexsort((keys[row, tied], row))])


def _partition(ranks: Sequence[int], rows: NDArray[Any]) -> None:
    """The ranks are taken one at a time, since NumPy vectorises only that."""
    ranks = sorted({rank % rows.shape[1] for rank in ranks})
    if len(ranks) > _MAX_PARTITIONS or rows.itemsize == 1:
        _sort(rows)
        return
    for start, rank in zip((0, *(rank + 1 for rank in ranks)), ranks, strict=False):
        rows[:, start:].partition(rank - start)


def _sort_copy(out: NDArray[Any], rows: NDArray[Any]) -> None:
    out[...] = rows
    _sort(out)


sort, sort_copy, argsort = (partial(_by_blocks, each) for each in (_sort, _sort_copy, _argsort))


def partition(ranks: Sequence[int], rows: NDArray[Any]) -> None:
    _by_blocks(partial(_partition, ranks), rows)


def argpartition(ranks: Sequence[int], order: NDArray[Any], rows: NDArray[Any]) -> None:
    _by_blocks(lambda out, block: np.copyto(out, block.argpartition(ranks)), order, rows)


def partition_at_pairs(rows: NDArray[Any], ranks: NDArray[Any]) -> None:
    """Put in place each rank that any row wants, and the one after it."""
    wanted = np.unique(ranks if ranks.strides[0] else ranks[0]).tolist()
    partition([*wanted, *(min(rank + 1, rows.shape[1] - 1) for rank in wanted)], rows)
