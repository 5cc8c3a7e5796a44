"""Pickles that release 0.1.0 wrote still load. make_release_0_1_0.py made them."""

import pickle
import sys
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest

import tensight as ts
from support.processes import run

FILE = Path(__file__).with_name("release_0_1_0.pickle")
OLD = pickle.loads(FILE.read_bytes())


def plain(value):
    if isinstance(value, ts.Array):
        return np.array(value)
    return [plain(each) for each in value] if isinstance(value, tuple | list) else value


def test_an_array():
    pickled, expected = OLD["array"]
    array = pickle.loads(pickled)
    assert (type(array), str(array.device)) == (ts.Array, "cpu")
    np.testing.assert_array_equal(np.asarray(array), expected, strict=True)


@pytest.mark.parametrize("name", OLD["results"])
def test_a_result_has_today_s_class_and_its_values(name):
    pickled, expected = OLD["results"][name]
    result = pickle.loads(pickled)
    (package,) = (each for each in (ts, ts.collection, ts.linalg, ts.nn, ts.vision) if name in each.__all__)
    assert type(result) is getattr(package, name)
    np.testing.assert_equal(plain(result), expected)


def test_a_network_of_every_layer_gives_its_output(device):
    pickled, images, expected = OLD["network"]
    found = pickle.loads(pickled)(ts.asarray(images, device=device))
    np.testing.assert_allclose(np.asarray(found), expected, rtol=1e-5)


def test_a_network_that_is_saved_again_needs_no_old_name():
    again = pickle.dumps(pickle.loads(OLD["network"][0]))
    assert b"tensight.nn.layers" in again
    assert b"old_pickles" not in again


def test_public_functions_which_a_network_may_hold_as_layers():
    for name, function in pickle.loads(OLD["functions"]).items():
        assert function is attrgetter(name)(ts)


def test_a_pickle_loads_before_tensight_is_imported_and_imports_models_only_if_it_needs_them():
    program = f"""
        import pathlib, pickle, sys
        results = pickle.loads(pathlib.Path({str(FILE)!r}).read_bytes())["results"]
        assert "tensight" not in sys.modules
        for name in ("Geometry", "ViTOutput"):
            print(type(pickle.loads(results[name][0])).__name__, "tensight.models.vit" in sys.modules)
    """
    assert run(program).splitlines() == ["Geometry False", "ViTOutput True"]


def test_no_old_name_hides_a_module():
    stubs = [
        name for name, module in sys.modules.items() if name.startswith("tensight.") and not module.__spec__
    ]
    assert "tensight.ops.match" in stubs
    paths = [Path(ts.__file__).parents[1].joinpath(*name.split(".")) for name in stubs]
    assert [
        path for path in paths if path.with_suffix(".py").exists() or (path / "__init__.py").exists()
    ] == []
