"""Each rule's first and second derivatives agree with finite differences."""

import numpy as np
import pytest

import tensight as ts
from support.gradient_cases import BINARY, CASES, UNARY
from tensight.autodiff.rules.elementwise import DERIVATIVES
from tensight.ops.elementwise.rules import RULES

STEP = 1e-6


def projected(arrays):
    """A number that depends on every element, and not linearly."""
    arrays = arrays if isinstance(arrays, tuple | list) else [arrays]
    return sum(ts.sum(x * (x / 8 + np.cos(np.arange(x.size)).reshape(x.shape))) for x in arrays)


def check_slope(function, arrays, device):
    """Along a random direction in each argument. Returns the function that gives the gradients."""
    rng, gradient = np.random.default_rng(1), ts.grad(function, range(len(arrays)))

    def at(number=None, step=0):
        return [ts.asarray(x + step if n == number else x, device=device) for n, x in enumerate(arrays)]

    for number, found in enumerate(gradient(*at())):
        direction = rng.standard_normal(arrays[number].shape)
        high, low = (float(function(*at(number, sign * STEP * direction))) for sign in (1, -1))
        assert (found.shape, found.dtype) == (direction.shape, direction.dtype)
        assert np.vdot(np.asarray(found), direction) == pytest.approx((high - low) / (2 * STEP), 1e-5, 1e-6)
    return gradient


# Shaders take long to compile, so a software adapter gets only the float32 programs of test_grad.py.
@pytest.mark.slow_in_software
@pytest.mark.parametrize("name", CASES)
def test_the_gradient_is_the_slope(device, name):
    function, arrays = CASES[name]
    check_slope(lambda *args: projected(function(*args)), arrays, device)


@pytest.mark.parametrize("name", CASES)
def test_pytorch_checks_the_first_and_second_derivatives(torch, name):
    function, arrays = CASES[name]
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    assert torch.autograd.gradcheck(function, tensors, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True)


def test_every_elementwise_rule_of_floats_has_a_derivative():
    of_others = ("equal", "less", "greater", "logical", "bitwise", "invert", "shift", "signbit", "whole_part")
    floats = {name for name in RULES if not name.startswith(("is", "unfused_", "half_"))}
    assert {name for name in floats if not any(part in name for part in of_others)} == DERIVATIVES.keys()
    inner = {
        "astype",
        "stored",
        "imag",
        "nextafter",
        "where",
        "rest_part",
        "difference",
        "normal_cdf",
        "arccosh",
    }
    assert DERIVATIVES.keys() - inner == {*UNARY, *BINARY}
