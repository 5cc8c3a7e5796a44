"""The float64 brute-force answers that match and nearest are checked against."""

import numpy as np
from numpy.typing import ArrayLike

from benchmarks.row import require

TIE = 2e-6  # Distances this close, relatively, may swap places in float32.
DISTANCE_ERROR = 1e-5
MOST_DISTANCES = 2**24  # Larger problems are checked on a sample of their queries.
SAMPLE_SIZE = 512


class BruteForce:
    """Exact distances between two descriptor sets."""

    def __init__(self, a: np.ndarray, b: np.ndarray, metric: str) -> None:
        self.hamming = metric == "hamming"
        # The Hamming distance is the squared l2 distance between the bits.
        self.a, self.b = ((np.unpackbits(x, axis=1) if self.hamming else x).astype(float) for x in (a, b))
        self.sample = np.arange(len(a))
        if len(a) * len(b) > MOST_DISTANCES:
            self.sample = np.random.default_rng(0).permutation(self.sample)[:SAMPLE_SIZE]

    def search(self, queries: np.ndarray, targets: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Distances and indices, each (queries, k), with ties going to the lowest index."""
        scores = -2 * queries @ targets.T
        scores += (targets**2).sum(1)
        indices = np.empty((len(queries), k), int)
        for rank in range(k):
            indices[:, rank] = scores.argmin(1)
            scores[np.arange(len(queries)), indices[:, rank]] = np.inf
        return self.distance(queries[:, None], targets[indices]), indices

    def distance(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        squared = ((x - y) ** 2).sum(-1)
        return squared if self.hamming else np.sqrt(squared)


class MatchReference(BruteForce):
    """The mutual matches that pass the ratio test, if there is one."""

    def __init__(self, a: np.ndarray, b: np.ndarray, metric: str, ratio: float | None) -> None:
        super().__init__(a, b, metric)
        forward, targets = self.search(self.a[self.sample], self.b, 2)
        backward, queries = self.search(self.b[targets[:, 0]], self.a, 2)
        keep = queries[:, 0] == self.sample
        self.unsure = _nearly_tied(forward) | _nearly_tied(backward)
        if ratio is not None:
            keep &= forward[:, 0] < ratio * forward[:, 1]
            self.unsure |= np.isclose(forward[:, 0], ratio * forward[:, 1], rtol=TIE, atol=0)
        self.partners = np.where(keep, targets[:, 0], -1)

    def check(self, pairs: ArrayLike, distances: ArrayLike | None = None) -> None:
        queries, targets = np.asarray(pairs).T
        require((np.diff(queries) > 0).all(), "pairs are not sorted by query")
        partners = np.full(len(self.a), -1)
        partners[queries] = targets
        wrong = (partners[self.sample] != self.partners) & ~self.unsure
        require(not wrong.any(), f"{wrong.sum()} of {len(wrong)} queries differ")
        if distances is not None:
            _check_distances(np.asarray(distances), self.distance(self.a[queries], self.b[targets]))


class NearestReference(BruteForce):
    """The k nearest targets of each query."""

    def __init__(self, a: np.ndarray, b: np.ndarray, metric: str, k: int) -> None:
        super().__init__(a, b, metric)
        self.distances, _ = self.search(self.a[self.sample], self.b, k)

    def check(self, distances: ArrayLike, indices: ArrayLike) -> None:
        indices = np.asarray(indices)
        require(indices.shape == (len(self.a), self.distances.shape[1]), f"the shape is {indices.shape}")
        require(np.diff(np.sort(indices)).all(), "a query has the same neighbour twice")
        reached = self.distance(self.a[self.sample, None], self.b[indices[self.sample]])
        wrong = ~np.isclose(reached, self.distances, rtol=TIE, atol=0).all(1)
        require(not wrong.any(), f"{wrong.sum()} of {len(wrong)} queries differ")
        _check_distances(np.asarray(distances)[self.sample], reached)


def _nearly_tied(two_nearest: np.ndarray) -> np.ndarray:
    """An exact tie leaves no doubt: it goes to the lowest index."""
    first, second = two_nearest.T
    return (first != second) & np.isclose(first, second, rtol=TIE, atol=0)


def _check_distances(reported: np.ndarray, exact: np.ndarray) -> None:
    close = reported.shape == exact.shape and np.allclose(reported, exact, rtol=DISTANCE_ERROR, atol=0)
    require(close, "distances differ")
