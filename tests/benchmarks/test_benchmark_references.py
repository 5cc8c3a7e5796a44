"""The references accept right answers and notice wrong ones."""

import numpy as np
import pytest

from benchmarks.ops.brute_force import MatchReference, NearestReference
from benchmarks.row import WrongResultError

# Query 1 loses target 0 to query 0, and query 3 fails the ratio test.
QUERIES = np.array([[1], [2], [11], [24.5]], np.float32)
TARGETS = np.array([[0], [10], [20], [30]], np.float32)


def test_right_matches_pass() -> None:
    MatchReference(QUERIES, TARGETS, "l2", 0.8).check([[0, 0], [2, 1]], [1, 1])
    MatchReference(QUERIES, TARGETS, "l2", None).check([[0, 0], [2, 1], [3, 2]], [1, 1, 4.5])


@pytest.mark.parametrize(
    ("pairs", "distances"),
    [
        pytest.param([[0, 0]], [1], id="missing"),
        pytest.param([[0, 0], [1, 0], [2, 1]], [1, 2, 1], id="not mutual"),
        pytest.param([[0, 0], [2, 1], [3, 2]], [1, 1, 4.5], id="ambiguous"),
        pytest.param([[2, 1], [0, 0]], [1, 1], id="unsorted"),
        pytest.param([[0, 0], [2, 1]], [1, np.nan], id="wrong distance"),
    ],
)
def test_wrong_matches_fail(pairs: list[list[int]], distances: list[float]) -> None:
    with pytest.raises(WrongResultError):
        MatchReference(QUERIES, TARGETS, "l2", 0.8).check(pairs, distances)


def test_a_rounding_tie_may_go_either_way() -> None:
    reference = MatchReference(np.array([[0.0], [9]]), np.array([[1], [-1 - 1e-7]]), "l2", None)
    reference.check([[0, 0]])
    reference.check([[0, 1]])


def test_an_exact_tie_goes_to_the_lowest_index() -> None:
    reference = MatchReference(np.uint8([[0], [255]]), np.uint8([[1], [2]]), "hamming", None)
    reference.check([[0, 0]], [1])
    with pytest.raises(WrongResultError):
        reference.check([[0, 1]], [1])


def test_a_wrong_neighbour_fails() -> None:
    reference = NearestReference(QUERIES[:1], TARGETS, "l2", 2)
    reference.check([[1, 9]], [[0, 1]])
    with pytest.raises(WrongResultError):
        reference.check([[1, 19]], [[0, 2]])
