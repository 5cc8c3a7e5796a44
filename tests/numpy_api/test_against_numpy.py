"""Each case of `support.numpy_cases` gives NumPy's values, shapes and dtypes, by every way of calling it."""

import warnings
from operator import attrgetter

import numpy as np
import pytest

import tensight as ts
from support.numpy_cases import all_cases

CASES = [
    pytest.param(case, id=case.name, marks=[pytest.mark.exhaustive] * case.is_sweep) for case in all_cases()
]


def mapped(convert, x):
    if isinstance(x, dict):
        return {name: mapped(convert, item) for name, item in x.items()}
    if isinstance(x, list | tuple):
        return (list if isinstance(x, list) else tuple)(mapped(convert, item) for item in x)
    return convert(x) if isinstance(x, np.ndarray) else x


def called(function, case, convert):
    args, options = mapped(lambda x: convert(x.copy()), (case.args, case.options))
    return function(*args, **options)


def assert_same(found, expected, tolerance):
    if isinstance(expected, list | tuple):
        assert len(found) == len(expected)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair, tolerance)
        return
    found, expected = np.asarray(found), np.asarray(expected)
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(found, expected, strict=True)
        return
    bound = 16 * tolerance * np.finfo(expected.dtype).eps
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(found, expected, bound, bound * scale / 4, strict=True)


def check(case, function, convert):
    with warnings.catch_warnings(action="ignore"):
        expected = called(case.reference or attrgetter(case.name)(np), case, np.asarray)
    found = called(function, case, convert)
    assert_same(case.compared(found), case.compared(expected), case.tolerance)
    return found


# A shader takes long to compile, so the short tests take one case in four on WebGPU.
@pytest.mark.sweep("webgpu", keep=lambda case: sum(case.name.encode()) % 4 == 0)
@pytest.mark.parametrize("case", CASES)
def test_on_a_device(device, case):
    with ts.on(device):
        check(case, attrgetter(case.name)(ts), lambda x: ts.asarray(x, device=device))


@pytest.mark.parametrize("case", CASES)
def test_on_numpy_s_arrays_and_through_numpy_s_function(case):
    found = check(case, attrgetter(case.name)(ts), np.asarray)
    if any(isinstance(x, np.ndarray) for x in case.args) and case.name not in (
        "full",
        "linspace",
        "from_dlpack",
    ):
        assert not any(isinstance(x, ts.Array) for x in (found if isinstance(found, tuple) else [found]))
    if case.reference is None:
        check(case, attrgetter(case.name)(np), ts.asarray)
