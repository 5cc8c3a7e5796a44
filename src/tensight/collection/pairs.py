"""Which pairs to match, and how they fall into blocks. Photos are numbered in order of name."""

import os
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Pairs: TypeAlias = NDArray[np.int64]
"""(n, 2), the lower number first."""

MODES = ("exhaustive", "sequential", "retrieval", "spatial")


class Pairing(NamedTuple):
    """`collect`'s `pairs`, `neighbours` and `retrieval_model`."""

    choice: str | os.PathLike[str]
    """One of `MODES`, or a file."""
    neighbours: int
    model: str


def distinct(pairs: ArrayLike) -> Pairs:
    """The pairs without duplicates in either order, self-pairs, or negative numbers, which mark missing photos."""
    ordered = np.sort(np.asarray(pairs, np.int64).reshape(-1, 2), axis=1)
    return np.unique(ordered[(ordered[:, 0] >= 0) & (ordered[:, 0] < ordered[:, 1])], axis=0)


def from_partners(partners: NDArray[Any]) -> Pairs:
    """Pair photo n with each photo in row n."""
    return distinct(np.stack(np.broadcast_arrays(np.arange(len(partners))[:, None], partners), axis=-1))


def sequential(photos: int, neighbours: int) -> Pairs:
    later = np.arange(photos)[:, None] + np.arange(1, min(neighbours, photos) + 1)
    return from_partners(np.where(later < photos, later, -1))


def all_blocks(photos: int, side: int) -> Iterator[Pairs]:
    """Every pair, in blocks between two ranges of `side` photos. Only one block exists at a time."""
    for first in range(0, photos, side):
        for second in range(first, photos, side):
            grid = np.mgrid[first : min(first + side, photos), second : min(second + side, photos)]
            pairs = grid.reshape(2, -1).T.astype(np.int64)
            yield pairs[pairs[:, 0] < pairs[:, 1]]


def blocks_of(pairs: Pairs, photos: int, side: int) -> Iterator[Pairs]:
    """The pairs, in blocks that each involve at most twice `side` photos."""
    tiles = np.sort(_breadth_first_order(pairs, photos)[pairs], axis=1) // side
    pairs, start = pairs[np.lexsort(tiles.T[::-1])], 0
    involved: set[int] = set()
    for number, pair in enumerate(pairs):
        new = set(pair.tolist()) - involved
        if len(involved) + len(new) > 2 * side:
            yield pairs[start:number]
            start, involved, new = number, set(), set(pair.tolist())
        involved |= new
    yield pairs[start:]


def _breadth_first_order(pairs: Pairs, photos: int) -> NDArray[np.int64]:
    """Each photo's position in a breadth-first order, which keeps partners close whatever their names."""
    both = np.concatenate([pairs, pairs[:, ::-1]])
    both = both[np.argsort(both[:, 0], kind="stable")]
    starts = np.searchsorted(both[:, 0], np.arange(photos + 1))
    positions: dict[int, int] = {}
    for root in range(photos):
        waiting = deque([] if root in positions else [root])
        positions.setdefault(root, len(positions))
        while waiting:
            photo = waiting.popleft()
            for partner in both[starts[photo] : starts[photo + 1], 1].tolist():
                if partner not in positions:
                    positions[partner] = len(positions)
                    waiting.append(partner)
    return np.array([positions[photo] for photo in range(photos)], np.int64)
