"""Nearest neighbours and mutual matches by FAISS and OpenCV."""

from collections.abc import Callable

import numpy as np

from benchmarks.ops.descriptors import Descriptors

# (queries, targets, k, metric) -> (distances, not squared; indices)
Search = Callable[[np.ndarray, np.ndarray, int, str], tuple[np.ndarray, np.ndarray]]
MOST_OPENCV_TERMS = 2**31  # OpenCV uses no matmul, and past this takes about a second on two cores.


def searches(data: Descriptors) -> dict[str, Search]:
    if data.queries * data.targets * data.width > MOST_OPENCV_TERMS:
        return {"FAISS": faiss_search}
    return {"FAISS": faiss_search, "OpenCV": opencv_search}


def faiss_search(a: np.ndarray, b: np.ndarray, k: int, metric: str) -> tuple[np.ndarray, np.ndarray]:
    import faiss

    if metric == "hamming":
        index = faiss.IndexBinaryFlat(8 * b.shape[1])
        index.add(b)
        return index.search(a, k)
    squared, indices = faiss.knn(np.asarray(a, np.float32), np.asarray(b, np.float32), k)
    return np.sqrt(squared), indices


def opencv_search(a: np.ndarray, b: np.ndarray, k: int, metric: str) -> tuple[np.ndarray, np.ndarray]:
    """BFMatcher's search, without the cost of a Python object for each match."""
    import cv2

    if metric == "hamming":
        return cv2.batchDistance(a, b, cv2.CV_32S, normType=cv2.NORM_HAMMING, K=k)
    a, b = np.asarray(a, np.float32), np.asarray(b, np.float32)
    return cv2.batchDistance(a, b, cv2.CV_32F, normType=cv2.NORM_L2, K=k)


def mutual_pairs(
    search: Search, a: np.ndarray, b: np.ndarray, metric: str, ratio: float | None
) -> np.ndarray:
    distances, forward = search(a, b, 1 if ratio is None else 2, metric)
    _, backward = search(b, a, 1, metric)
    keep = backward[forward[:, 0], 0] == np.arange(len(a))
    if ratio is not None:
        keep &= distances[:, 0] < ratio * distances[:, 1]
    return np.column_stack([np.flatnonzero(keep), forward[keep, 0]])
