"""Write a kernel once, in Python, and run it on the CPU, CUDA and WebGPU. docs/kernels.md is the guide.

This is the stable surface over `tensight.kernel`, the internal language, which may change with any release.
"""

from tensight.language.api import Kernel, kernel
from tensight.language.arrays import ArrayRef, atomic_add, atomic_max, local
from tensight.language.control import else_, if_, index, loop, var, while_
from tensight.language.functions import (
    arccos,
    arcsin,
    arctan,
    arctan2,
    cast,
    ceil,
    clip,
    copysign,
    cos,
    cosh,
    exp,
    exp2,
    expm1,
    floor,
    hypot,
    isfinite,
    isinf,
    isnan,
    log,
    log1p,
    log2,
    log10,
    maximum,
    minimum,
    rint,
    sign,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
    trunc,
    where,
)
from tensight.language.planning import Output
from tensight.language.values import Value, Variable

__all__ = [
    "ArrayRef", "Kernel", "Output", "Value", "Variable", "arccos", "arcsin", "arctan", "arctan2", "atomic_add",
    "atomic_max", "cast", "ceil", "clip", "copysign", "cos", "cosh", "else_", "exp", "exp2", "expm1", "floor",
    "hypot", "if_", "index", "isfinite", "isinf", "isnan", "kernel", "local", "log", "log1p", "log2", "log10", "loop",
    "maximum", "minimum", "rint", "sign", "sin", "sinh", "sqrt", "tan", "tanh", "trunc", "var", "where", "while_",
]  # fmt: skip
