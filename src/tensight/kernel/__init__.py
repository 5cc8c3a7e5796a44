"""The kernel language: Python functions traced into an IR and printed as CUDA C, WGSL or LLVM IR."""

from tensight.kernel import team
from tensight.kernel.control import else_, every, if_, loop, position, target, var, while_
from tensight.kernel.ir import DType, Target, bool_, f16, f32, f64, i32, i64, u32
from tensight.kernel.maths import (
    add_up,
    atan2,
    clamp,
    constant,
    cos_sin,
    exp2,
    floor,
    is_finite,
    is_nan,
    maximum,
    minimum,
    pair_dot,
    popcount,
    rint,
    sqrt,
    where,
)
from tensight.kernel.memory import Ref, barrier, local, shared
from tensight.kernel.tracer import Kernel, Variant, kernel
from tensight.kernel.values import Operand, Value, Var

__all__ = [
    "DType", "Kernel", "Operand", "Ref", "Target", "Value", "Var", "Variant", "add_up", "atan2", "barrier",
    "bool_", "clamp", "constant", "cos_sin", "else_", "every", "exp2", "f16", "f32", "f64", "floor", "i32",
    "i64", "if_", "is_finite", "is_nan", "kernel", "local", "loop", "maximum", "minimum", "pair_dot", "popcount",
    "position", "rint", "shared", "sqrt", "target", "team", "u32", "var", "where", "while_",
]  # fmt: skip
