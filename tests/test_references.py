"""The NumPy references that the other tests compare with mean what PyTorch's functions mean."""

from itertools import product

import numpy as np
import pytest

from support import reference
from support.products import reference_attention


@pytest.fixture
def in_pytorch(torch):
    """Calls a function of torch.nn.functional on NumPy arrays."""

    def call(name, *args, **options):
        args = (torch.tensor(arg) if isinstance(arg, np.ndarray) else arg for arg in args)
        return getattr(torch.nn.functional, name)(*args, **options)

    return call


def draw(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape) for shape in shapes]


def assert_same(found, expected, options=None):
    np.testing.assert_allclose(found, expected.numpy(), 1e-12, 1e-12, err_msg=str(options), strict=True)


def test_convolution(in_pytorch):
    for stride, padding, dilation, groups in product([1, (2, 3)], [0, (2, 1)], [1, (3, 2)], [1, 2, 4]):
        x, weight, bias = draw((2, 4, 11, 13), (8, 4 // groups, 2, 3), 8)
        options = (stride, padding, dilation, groups)
        assert_same(
            reference.conv2d(x, weight, bias, *options),
            in_pytorch("conv2d", x, weight, bias, *options),
            options,
        )


def test_convolution_with_uneven_padding_and_special_values(in_pytorch):
    x, weight = draw((1, 2, 9, 9), (3, 2, 3, 3))
    x[0, 0, 0, 0], x[0, 1, 5, 5], x[0, 0, 5, 6] = np.nan, np.inf, -np.inf
    expected = in_pytorch("conv2d", in_pytorch("pad", x, (2, 1, 0, 4)), weight)
    assert_same(reference.conv2d(x, weight, padding=((0, 4), (2, 1))), expected)


@pytest.mark.parametrize("size", [(2, 2), (3, 4), (2, 3, 3)], ids=str)
def test_pooling(in_pytorch, size):
    (x,) = draw((2, 3, *(7, 8, 9)[: len(size)]))
    for stride, padding, ceil_mode in product([None, 1, 2, 3, 5], [0, 1], [False, True]):
        window = (size, stride, padding)
        for dilation in 1, 2:
            options = {"dilation": dilation, "ceil_mode": ceil_mode, "return_indices": True}
            expected = in_pytorch(f"max_pool{len(size)}d", x.round(), *window, **options)  # with ties
            for pair in zip(reference.max_pool(x.round(), *window, **options), expected, strict=True):
                assert_same(*pair, (window, options))
        for counted in False, True:
            options = {"ceil_mode": ceil_mode, "count_include_pad": counted}
            expected = in_pytorch(f"avg_pool{len(size)}d", x, *window, **options)
            assert_same(reference.avg_pool(x, *window, **options), expected, (window, options))


@pytest.mark.parametrize("size", [(31, 40), (5, 8), (1, 1), (12, 21), (6, 64)], ids=str)
def test_resize(in_pytorch, size):
    (x,) = draw((2, 3, 12, 21))
    assert_same(
        reference.resize(x, size, "nearest"), in_pytorch("interpolate", x, size, mode="nearest-exact")
    )
    for mode, corners in product(["bilinear", "bicubic"], [False, True]):
        options = {"mode": mode, "align_corners": corners}
        assert_same(
            reference.resize(x, size, **options), in_pytorch("interpolate", x, size, **options), options
        )


@pytest.mark.parametrize("shape", [(5, 8), (1, 1), (2, 1)], ids=str)
def test_grid_sample(in_pytorch, shape):
    x, grid = draw((2, 3, *shape), (2, 7, 19, 2))
    for options in product(
        ["nearest", "bilinear", "bicubic"], ["zeros", "border", "reflection"], [False, True]
    ):
        expected = in_pytorch("grid_sample", x, 2 * grid, *options)
        assert_same(reference.grid_sample(x, 2 * grid, *options), expected, options)


def test_layers(in_pytorch):
    x, mean, variance, gain, bias, weight = draw((2, 3, 4, 5), 3, 3, 3, 3, (3, 5))
    for name in filter(None, reference.ACTIVATIONS):
        assert_same(reference.ACTIVATIONS[name](3 * x), in_pytorch(name, 3 * x), name)
    statistics = (mean, variance**2, gain, bias)
    assert_same(reference.batch_norm(x, *statistics), in_pytorch("batch_norm", x, *statistics))
    assert_same(reference.linear(x, weight, bias), in_pytorch("linear", x, weight, bias))
    assert_same(reference.layer_norm(x, eps=0.1), in_pytorch("layer_norm", x, (5,), eps=0.1))
    assert_same(reference.softmax(x, 1), in_pytorch("softmax", x, 1))
    assert_same(reference.normalize(x, 1), in_pytorch("normalize", x, dim=1))


def test_attention(in_pytorch):
    q, k, v, bias = draw((2, 4, 9, 8), (2, 2, 7, 8), (2, 2, 7, 5), (9, 7))
    for mask, causal, scale in (None, True, None), (bias, False, 0.3), (bias > -0.5, False, None):
        options = {"is_causal": causal, "scale": scale, "enable_gqa": True}
        expected = in_pytorch("scaled_dot_product_attention", q, k, v, mask, **options)
        assert_same(reference_attention(q, k, v, mask, causal, scale), expected, options)
