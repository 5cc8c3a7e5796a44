"""Tests on a kernel's values that treat NaN as NumPy does, on every device."""

import operator
from collections.abc import Callable

from tensight import kernel as k

Rule = Callable[..., k.Value]
"""A function of a kernel's values that gives one value."""


def is_float(x: k.Value) -> bool:
    return x.dtype.kind == "f"


def is_nan(x: k.Value) -> k.Value:
    return k.is_nan(x) if is_float(x) else k.constant(False, k.bool_)


def comparison(operation: Rule) -> Rule:
    """`operation`, made false if either operand is NaN. Only WebGPU does not promise that by itself."""

    def rule(a: k.Value, b: k.Value) -> k.Value:
        return operation(a, b) & ~is_nan(a) & ~is_nan(b) if k.target().kind == "webgpu" else operation(a, b)

    return rule


def truth(x: k.Value) -> k.Value:
    """Whether `x` is nonzero. NaN is."""
    return x if x.dtype == k.bool_ else ~comparison(operator.eq)(x, k.constant(0, x.dtype))
