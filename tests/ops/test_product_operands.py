"""The copies that prepare an operand for a product's kernel, from any layout."""

import numpy as np
import pytest

import tensight as ts
from support.products import LAYOUTS
from tensight.algorithms.split_float import LOW_SCALE, split
from tensight.ops.matmul.kernels.gpu_padding import padded


@pytest.mark.parametrize("layout", LAYOUTS)
def test_split_halves_add_up_to_the_operand(device, layout):
    if device.startswith("webgpu"):
        pytest.skip("only tensor cores take split operands")
    rng = np.random.default_rng(0)
    for depth in 70, 600, 1101, 2100, 9001:
        host = np.float32(rng.uniform(1, 2, (2, 19, depth)) * 10.0 ** rng.integers(-9, 9, (2, 19, 1)))
        host[1, 3, -1] *= 1e-12
        x = LAYOUTS[layout](host, lambda x: ts.asarray(x, device=device))
        high, low, scales, underflows, norms = (np.asarray(part, float) for part in split(x, 1, 2, 64, False))
        joined = (high + low / LOW_SCALE) * scales[..., None]
        assert joined.shape == (2, 19, -(-depth // 64) * 64)
        assert not joined[..., depth:].any()
        assert (abs(joined[..., :depth] - host) <= 2.0**-22 * host.max(-1, keepdims=True)).all()
        assert np.argwhere(underflows).tolist() == [[1, 3]]
        np.testing.assert_allclose(norms * scales, host.sum(-1, float), 1e-5)
    np.testing.assert_array_equal(split(x, 1, 2, 64, True).high, high)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("dtype", "width"), [("f4", 4), ("f2", 8), ("i1", 4), ("i8", 4)])
def test_padded_rows_end_in_zeros(device, layout, dtype, width):
    for shape in (2, 37, 131), (1, 3, 16), (3, 70, 1):
        host = np.random.default_rng(0).integers(1, 90, shape).astype(dtype)
        found = padded(LAYOUTS[layout](host, lambda x: ts.asarray(x, device=device)), width)
        np.testing.assert_array_equal(
            found, np.pad(host, [(0, 0), (0, 0), (0, -shape[2] % width)]), strict=True
        )
