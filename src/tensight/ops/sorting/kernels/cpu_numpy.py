"""Sorting and selecting in long rows with NumPy's vectorised quicksort. Each function writes its first argument."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_FEW_KEYS = 1024  # for so few, NumPy's stable sort is quicker than packing words
_MAX_PARTITIONS = 6  # for more ranks than this, one sort is quicker


def sort(rows: NDArray[Any]) -> None:
    rows.sort(kind="stable" if rows.itemsize == 1 else None)  # for bytes, that is a counting sort


def argsort(order: NDArray[Any], keys: NDArray[Any]) -> None:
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


def partition(rows: NDArray[Any], ranks: tuple[int, ...]) -> None:
    """`ranks` ascend. They are taken one at a time, since NumPy vectorises only that."""
    if len(ranks) > _MAX_PARTITIONS or rows.itemsize == 1:
        sort(rows)
        return
    for start, rank in zip((0, *(rank + 1 for rank in ranks)), ranks, strict=False):
        rows[:, start:].partition(rank - start)


def argpartition(order: NDArray[Any], rows: NDArray[Any], ranks: tuple[int, ...]) -> None:
    order[...] = rows.argpartition(ranks)


def partition_at_pairs(rows: NDArray[Any], ranks: NDArray[Any]) -> None:
    """Put in place each rank that any row wants, and the one after it."""
    wanted = np.flatnonzero(np.bincount(ranks.ravel())).tolist()
    partition(rows, tuple(sorted({*wanted, *(min(rank + 1, rows.shape[1] - 1) for rank in wanted)})))
