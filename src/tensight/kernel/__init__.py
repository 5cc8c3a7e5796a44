"""The kernel language: Python functions traced into an IR and printed as CUDA C, WGSL or LLVM IR.

A kernel describes the work of one thread of a two-dimensional grid, as in CUDA. The names are WebGPU's:

| Here | CUDA | WebGPU | CPU |
|---|---|---|---|
| thread | thread | invocation | one lane of a SIMD vector |
| subgroup | warp | a workgroup of 32 | one vector |
| workgroup | block | workgroup | one vector |
| shared memory | shared memory | workgroup memory | the stack |
"""

from tensight.kernel import subgroup, workgroup
from tensight.kernel.control import all_lanes, else_, if_, loop, position, target, var, while_
from tensight.kernel.ir import (
    WARP,
    DType,
    Target,
    Word,
    bfloat16,
    bool_,
    f16,
    f32,
    f64,
    i32,
    i64,
    is_bfloat16,
    is_float,
    register_type,
    u32,
    u64,
)
from tensight.kernel.math.basic import (
    add_up,
    atan2,
    bfloat_dot,
    bfloat_pair,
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
    optimization_barrier,
    pair_dot,
    popcount,
    quad_dot,
    rint,
    rsqrt,
    short_quad_dot,
    sqrt,
    tree_reduce,
    unfused,
    where,
)
from tensight.kernel.math.division import Divisor, divisor
from tensight.kernel.math.elementary import exp, exp2, fast_exp
from tensight.kernel.memory import Ref, barrier, local, shared
from tensight.kernel.tracer import Kernel, Variant, kernel
from tensight.kernel.values import Operand, Value, Var

__all__ = [
    "WARP",
    "DType",
    "Divisor",
    "Kernel",
    "Operand",
    "Ref",
    "Target",
    "Value",
    "Var",
    "Variant",
    "Word",
    "add_up",
    "all_lanes",
    "atan2",
    "barrier",
    "bfloat16",
    "bfloat_dot",
    "bfloat_pair",
    "bool_",
    "clamp",
    "constant",
    "cos_sin",
    "divisor",
    "else_",
    "exp",
    "exp2",
    "f16",
    "f32",
    "f64",
    "fast_exp",
    "floor",
    "fma",
    "i32",
    "i64",
    "if_",
    "is_bfloat16",
    "is_finite",
    "is_float",
    "is_nan",
    "kernel",
    "local",
    "loop",
    "maximum",
    "maximum_or_nan",
    "minimum",
    "optimization_barrier",
    "pair_dot",
    "popcount",
    "position",
    "quad_dot",
    "register_type",
    "rint",
    "rsqrt",
    "shared",
    "short_quad_dot",
    "sqrt",
    "subgroup",
    "target",
    "tree_reduce",
    "u32",
    "u64",
    "unfused",
    "var",
    "where",
    "while_",
    "workgroup",
]  # fmt: skip
