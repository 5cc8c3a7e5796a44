"""The kernel language: Python functions traced into an IR and printed as CUDA C, WGSL or LLVM IR."""

from tensight.kernel import team
from tensight.kernel.control import else_, every, if_, loop, position, target, var, while_
from tensight.kernel.elementary import exp, exp2
from tensight.kernel.ir import (
    DType,
    Target,
    Word,
    bf16,
    bool_,
    f16,
    f32,
    f64,
    i32,
    i64,
    is_float,
    register_type,
    u32,
)
from tensight.kernel.maths import (
    add_up,
    atan2,
    clamp,
    constant,
    cos_sin,
    floor,
    fma,
    is_finite,
    is_nan,
    maximum,
    maximum_or_nan,
    minimum,
    pair_dot,
    pinned,
    popcount,
    rint,
    rsqrt,
    sqrt,
    where,
)
from tensight.kernel.memory import Ref, barrier, local, shared
from tensight.kernel.tracer import Kernel, Variant, kernel
from tensight.kernel.values import Operand, Value, Var

__all__ = [
    "DType", "Kernel", "Operand", "Ref", "Target", "Value", "Var", "Variant", "Word", "add_up", "atan2",
    "barrier", "bf16", "bool_", "clamp", "constant", "cos_sin", "else_", "every", "exp", "exp2", "f16", "f32",
    "f64", "floor", "fma", "i32", "i64", "if_", "is_finite", "is_float", "is_nan", "kernel", "local", "loop",
    "maximum", "maximum_or_nan", "minimum", "pair_dot", "pinned", "popcount",
    "position", "register_type", "rint", "rsqrt",
    "shared", "sqrt", "target", "team", "u32", "var", "where", "while_",
]  # fmt: skip
