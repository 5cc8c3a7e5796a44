"""The array API standard, as `array-api-strict` has it."""

import inspect
import warnings
from operator import attrgetter

import numpy as np
import pytest

import tensight as ts

strict = pytest.importorskip("array_api_strict")

LEFT_OUT = {"fft", "complex64", "complex128", "__version__"}
NAMES = [name for name in strict.__all__ if "strict" not in name.lower() and name not in LEFT_OUT]
NAMES += [f"linalg.{name}" for name in strict.linalg.__all__]
FUNCTIONS = [name for name in NAMES if inspect.isfunction(attrgetter(name)(strict))]
DTYPES = ["bool", "int8", "uint8", "int32", "uint32", "int64", "uint64", "float32", "float64"]
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -1.0, 0.5]


def test_every_name_and_every_method_is_there():
    assert all(attrgetter(name)(ts) is not NotImplemented for name in NAMES)
    methods = {
        name for name in vars(type(strict.asarray(0))) if not name.startswith("_") or name.endswith("__")
    }
    assert {name for name in methods if not hasattr(ts.Array, name)} <= {
        "__annotations__", "__buffer__", "__dict__", "__release_buffer__", "__rxor__", "__weakref__",
    }  # fmt: skip
    assert ts.ones(1).__array_namespace__() is ts


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_takes_the_standard_s_keywords(name):
    ours = inspect.signature(attrgetter(name)(ts)).parameters
    wanted = inspect.signature(attrgetter(name)(strict)).parameters.values()
    keywords = [each.name for each in wanted if each.kind in (each.KEYWORD_ONLY, each.POSITIONAL_OR_KEYWORD)]
    assert [keyword for keyword in keywords if keyword not in ours] == []


def test_the_inspection_functions(minimal_webgpu):
    info = ts.__array_namespace_info__()
    assert info.default_device() in info.devices()
    assert info.capabilities() == strict.__array_namespace_info__().capabilities()
    assert set(info.dtypes()) == {
        name for name in strict.__array_namespace_info__().dtypes() if "complex" not in name
    }
    assert list(info.dtypes(device=minimal_webgpu, kind="real floating")) == ["float32"]
    assert info.default_dtypes(device=minimal_webgpu)["indexing"] == ts.int32


def _arguments(rng, dtype, count):
    values = (
        rng.permutation([*SPECIAL, *rng.standard_normal(8)]) if "float" in dtype else rng.integers(0, 6, 16)
    )
    return [rng.permutation(values).astype(dtype).reshape(4, 4) for _ in range(count)]


def _required(name):
    parameters = inspect.signature(attrgetter(name)(strict)).parameters.values()
    return [each.name for each in parameters if each.default is each.empty]


ON_ARRAYS = [name for name in FUNCTIONS if _required(name) in (["x"], ["x1", "x2"]) and "empty" not in name]
# These have their own tests, on arguments that suit them.
ON_ARRAYS = [
    name for name in ON_ARRAYS if not name.startswith("linalg.") and name not in ("from_dlpack", "imag")
]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ON_ARRAYS)
def test_a_function_of_arrays_gives_the_reference_s_results(device, name):
    """For the first of some shuffled dtypes that the standard allows, with special values among the floats."""
    rng = np.random.default_rng(list(name.encode()))
    for dtype in rng.permutation(DTYPES):
        for given in (matrices := _arguments(rng, dtype, len(_required(name))), [x[0] for x in matrices]):
            try:
                with warnings.catch_warnings(action="ignore"):
                    expected = getattr(strict, name)(*map(strict.asarray, given))
            except (TypeError, ValueError):
                continue
            found = getattr(ts, name)(*(ts.asarray(x, device=device) for x in given))
            pairs = zip(found, expected, strict=True) if isinstance(expected, tuple) else [(found, expected)]
            for ours, theirs in (map(np.asarray, (a, np.from_dlpack(b))) for a, b in pairs):
                is_unsigned_sum = theirs.dtype == np.uint64 and dtype != "uint64"  # documented to be int64
                assert ours.dtype == (np.int64 if is_unsigned_sum else theirs.dtype)
                ours, theirs = (np.sort(x) if name == "unique_values" else x for x in (ours, theirs))
                np.testing.assert_allclose(ours.astype(float), theirs.astype(float), 2e-6, 1e-7, strict=True)
            return
    pytest.fail("no dtype suits it")
