"""ONNX's own cases pass for every operator that we claim, in the dtypes that we have."""

import os
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import tensight as ts
from support.devices import required
from support.onnx_cases import backend_cases

onnx = pytest.importorskip("onnx", "1.24")

# Its expected values count the taps past the padding, unlike those of ONNX Runtime, PyTorch and ONNX's other cases.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
RANDOM = re.compile(r"test_training_dropout(_default)?(_mask)?")
# `grid_sample` takes points from -1 to 1, so a whole pixel's position is rounded, and an exact 0 comes out as 2e-7.
ABSOLUTE_TOLERANCES = {"test_basic_deform_conv_with_padding": 1e-6}
# The operators whose first case `make test` runs. It has one of each family.
FIRST_CASES = "Add Conv Gather If LayerNormalization MaxPool NonMaxSuppression QuantizeLinear Resize Slice"
PARTS, SAMPLED = 4, 4


def as_array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def check(case, device):
    """Returns whether the case is of dtypes that the device has."""
    try:
        model = ts.onnx.load(case.model.SerializeToString(), device=device)
    except ts.onnx.ModelError as error:
        lacking = str(error).partition("tensight lacks: ")[2].split(", ")
        if any(each.startswith(("the dtype", "an input or output of")) for each in lacking):
            return False
        raise
    ((inputs, outputs),) = ([list(map(as_array, each)) for each in pair] for pair in case.data_sets)
    if not all(required(device).supports(x.dtype) for x in (*inputs, *outputs)):
        return False
    if RANDOM.fullmatch(case.name):
        with pytest.raises(ValueError, match="for training"):
            model(*inputs)
        return True
    feed = dict(zip((x.name for x in model.get_inputs()), inputs, strict=True))
    for found, expected in zip(model.run(None, feed), outputs, strict=True):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        relative = (
            max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
        )  # as in ONNX's runner
        if expected.dtype.kind in "iub":
            np.testing.assert_array_equal(found, expected)
        else:
            absolute = ABSOLUTE_TOLERANCES.get(case.name, case.atol)
            np.testing.assert_allclose(found.astype("f8"), expected.astype("f8"), relative, absolute)
    return True


def check_all(cases, device):
    failures, count = [], 0
    for case in cases:
        try:
            count += check(case, device)
        except (AssertionError, ValueError, TypeError, IndexError) as error:
            failures.append(f"{case.name}: {' '.join(str(error).split())[:300]}")
    assert not failures, "\n".join(failures)
    return count


def sample(cases):
    """Up to `SAMPLED` of each operator's, evenly spread."""
    by_operator = defaultdict(list)
    for case in cases:
        by_operator[case.model.graph.node[0].op_type].append(case)
    return [case for own in by_operator.values() for case in own[:: -(-len(own) // SAMPLED)]]


@pytest.mark.exhaustive
@pytest.mark.slow_in_software
@pytest.mark.parametrize("part", range(PARTS))
def test_every_case_passes(device, part):
    """On the CPU, whose kernels take a minute to compile, that is a sample unless TENSIGHT_TEST_MODELS is set."""
    cases = [case for case in backend_cases() if case.name != DISPUTED]
    if device == "cpu" and "TENSIGHT_TEST_MODELS" not in os.environ:
        cases = sample(cases)
    own = cases[part * len(cases) // PARTS : (part + 1) * len(cases) // PARTS]
    assert check_all(own, device) > len(own) / 2


def test_a_case_of_each_family_passes(device):
    first = {case.model.graph.node[0].op_type: case for case in reversed(backend_cases())}
    assert check_all([first[name] for name in FIRST_CASES.split()], device) >= 8


def test_every_operator_has_a_case_and_is_in_the_docs():
    tested = {node.op_type for case in backend_cases() for node in case.model.graph.node}
    assert set(ts.onnx.operators()) - tested == {
        "ConcatFromSequence",
        "SequenceAt",
        "SequenceConstruct",
    }  # test_graphs.py has those
    page = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text("utf-8")
    listed = page.partition("## Operators\n")[2].strip().partition("\n\n")[0]
    assert re.findall(r"\w+", listed) == ts.onnx.operators()
