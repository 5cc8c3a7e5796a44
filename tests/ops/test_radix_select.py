import numpy as np
import pytest

import tensight as ts
from tensight.algorithms.radix_select import radix_select


@pytest.mark.parametrize(
    ("size", "length", "wanted"),
    [(1, 1, 1), (50, 0, 5), (70, 60, 99), (5000, 4321, 777), (90_000, 90_000, 1)],
)
@pytest.mark.parametrize("distinct", [3, 10**6])
def test_the_largest_are_kept_in_order_and_ties_go_to_the_first(every_path, size, length, wanted, distinct):
    values = (np.random.default_rng(size).integers(-distinct, distinct, size) / 7).astype(np.float32)
    arrays = [ts.asarray(x, device=every_path) for x in (values, np.int32([length]), np.int32([-1]))]
    indices = np.asarray(radix_select(arrays[0], arrays[1], wanted, arrays[2]))[: np.asarray(arrays[2])[0]]
    np.testing.assert_array_equal(indices, np.sort(np.argsort(-values[:length], kind="stable")[:wanted]))
