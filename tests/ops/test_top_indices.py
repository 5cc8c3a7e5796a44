import numpy as np
import pytest

import tensight as ts
from tensight.ops.sorting import top_indices


@pytest.mark.sweep(keep=lambda every_path, size: size < 10_000 or every_path == "cpu")
@pytest.mark.parametrize(
    ("size", "length", "wanted"),
    [
        (1, 1, 1),
        (50, 0, 5),
        (70, 60, 99),
        (5000, 4321, 777),
        (90_000, 80_000, 5000),
        (40_000, 39_000, 20_000),
    ],
)
@pytest.mark.parametrize("distinct", [3, 10**6])
def test_the_largest_are_kept_in_order_and_ties_go_to_the_first(every_path, size, length, wanted, distinct):
    values = (np.random.default_rng(size).integers(-distinct, distinct, size) / 7).astype(np.float32)
    arrays = [ts.asarray(x, device=every_path) for x in (values, np.int32([length]), np.int32([-1]))]
    indices = np.asarray(top_indices(arrays[0], arrays[1], wanted, arrays[2]))[: np.asarray(arrays[2])[0]]
    np.testing.assert_array_equal(indices, np.sort(np.argsort(-values[:length], kind="stable")[:wanted]))
