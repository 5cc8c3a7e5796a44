"""The test cases that ONNX generates for its operators."""

import pkgutil
import warnings
from functools import cache
from importlib import import_module
from typing import NamedTuple

import pytest

import tensight as ts

_OTHER_MODULES = {"batchnorm", "instancenorm", "rangeop"}  # that are not named as their operators are


class Case(NamedTuple):
    name: str
    attributes: dict
    inputs: list
    """NumPy arrays in the operator's order, with None for an optional one that is left out."""
    outputs: list


@cache
def onnx_cases(operator):
    """The cases of one operator, such as "MaxPool". Call it inside a test: it skips where ONNX is missing."""
    onnx = pytest.importorskip("onnx")
    registry = import_module("onnx.backend.test.case.node")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import_module(f"{registry.__name__}.{operator.lower()}")  # importing it makes the cases

    def value(attribute):
        found = onnx.helper.get_attribute_value(attribute)
        return found.decode() if isinstance(found, bytes) else found

    def in_order(names, arrays):
        given = iter(arrays)
        return [next(given) if name else None for name in names]

    cases = []
    for case in registry._NodeTestCases:
        node, *others = case.model.graph.node
        if node.op_type == operator and not others and "_expanded" not in case.name:
            ((inputs, outputs),) = case.data_sets
            attributes = {attribute.name: value(attribute) for attribute in node.attribute}
            cases.append(
                Case(case.name, attributes, in_order(node.input, inputs), in_order(node.output, outputs))
            )
    return cases


@cache
def backend_cases():
    """Every case whose operators we claim, as ONNX's own `TestCase`, but for those that spell a function out."""
    pytest.importorskip("onnx")
    registry, claimed = import_module("onnx.backend.test.case.node"), set(ts.onnx.operators())
    names = {name.lower() for name in claimed} | _OTHER_MODULES
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for module in pkgutil.iter_modules(registry.__path__):
            if module.name.replace("_", "") in names:
                import_module(f"{registry.__name__}.{module.name}")
    return [
        case
        for case in registry._NodeTestCases
        if "_expanded" not in case.name and {node.op_type for node in case.model.graph.node} <= claimed
    ]


def onnx_padding(attributes, lengths, sizes):
    """A case's `pads` or `auto_pad` as our `padding`, for spatial `lengths` and a window of `sizes`."""
    count, automatic = len(sizes), attributes.get("auto_pad", "NOTSET")
    if automatic == "NOTSET":
        pads = attributes.get("pads", [0] * 2 * count)
        return list(zip(pads[:count], pads[count:], strict=True))
    if automatic != "SAME_LOWER":
        return {"SAME_UPPER": "same", "VALID": "valid"}[automatic]
    strides, dilations = (attributes.get(name, [1] * count) for name in ("strides", "dilations"))
    totals = [
        max(0, (length - 1) // stride * stride + (size - 1) * dilation + 1 - length)
        for length, size, stride, dilation in zip(lengths, sizes, strides, dilations, strict=True)
    ]
    return [(total - total // 2, total // 2) for total in totals]
