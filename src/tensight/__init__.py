"""Array operations for computer vision on CUDA, WebGPU and the CPU."""

from tensight import vision
from tensight.array import Array, asarray, on
from tensight.backends import Device, DeviceError, devices, synchronize
from tensight.ops import linalg
from tensight.ops.attention import attention, multi_head_attention
from tensight.ops.compiling import compile
from tensight.ops.conv import conv2d
from tensight.ops.creation import arange, eye, full, full_like, ones, ones_like, zeros, zeros_like
from tensight.ops.cumsum import cumsum
from tensight.ops.einsum import einsum
from tensight.ops.elementwise.functions import (
    absolute,
    add,
    arccos,
    arcsin,
    arctan,
    arctan2,
    astype,
    bitwise_and,
    bitwise_or,
    bitwise_xor,
    ceil,
    clip,
    copysign,
    cos,
    cosh,
    divide,
    equal,
    exp,
    exp2,
    expm1,
    floor,
    floor_divide,
    fuse,
    gelu,
    greater,
    greater_equal,
    hypot,
    invert,
    isfinite,
    isinf,
    isnan,
    left_shift,
    less,
    less_equal,
    log,
    log1p,
    log2,
    log10,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    positive,
    power,
    reciprocal,
    remainder,
    right_shift,
    rint,
    sign,
    sin,
    sinh,
    sqrt,
    square,
    subtract,
    tan,
    tanh,
    trunc,
    where,
)
from tensight.ops.indexing import take
from tensight.ops.joining import concatenate, pad, stack
from tensight.ops.match import Matches, PaddedMatches, match, match_padded
from tensight.ops.matmul import matmul
from tensight.ops.nearest import Nearest, nearest
from tensight.ops.pool import avg_pool2d, avg_pool3d, global_avg_pool, max_pool2d, max_pool3d
from tensight.ops.reductions import all, any, argmax, argmin, max, mean, min, sum
from tensight.ops.resample import grid_sample, resize
from tensight.ops.rows import layer_norm, normalize, softmax
from tensight.ops.shapes import (
    ascontiguousarray,
    broadcast_to,
    copy,
    expand_dims,
    reshape,
    squeeze,
    transpose,
)
from tensight.ops.top_k import TopK, top_k

abs = absolute

__version__ = "0.1.0"

__all__ = [
    "Array", "Device", "DeviceError", "Matches", "Nearest", "PaddedMatches", "TopK", "abs", "absolute", "add",
    "all", "any", "arange", "arccos", "arcsin", "arctan", "arctan2", "argmax", "argmin", "asarray",
    "ascontiguousarray", "astype", "attention", "avg_pool2d", "avg_pool3d", "bitwise_and", "bitwise_or",
    "bitwise_xor", "broadcast_to", "ceil", "clip", "compile", "concatenate", "conv2d", "copy", "copysign",
    "cos", "cosh", "cumsum", "devices", "divide", "einsum", "equal", "exp", "exp2", "expand_dims", "expm1",
    "eye", "floor", "floor_divide", "full", "full_like", "fuse", "gelu", "global_avg_pool", "greater",
    "greater_equal", "grid_sample", "hypot", "invert", "isfinite", "isinf", "isnan", "layer_norm",
    "left_shift", "less", "less_equal", "linalg", "log", "log10", "log1p", "log2", "logical_and",
    "logical_not", "logical_or", "logical_xor", "match", "match_padded", "matmul", "max", "max_pool2d",
    "max_pool3d", "maximum", "mean", "min", "minimum", "multi_head_attention", "multiply", "nearest",
    "negative", "normalize", "not_equal", "on", "ones", "ones_like", "pad", "positive", "power", "reciprocal",
    "remainder", "reshape", "resize", "right_shift", "rint", "sign", "sin", "sinh", "softmax", "sqrt",
    "square", "squeeze", "stack", "subtract", "sum", "synchronize", "take", "tan", "tanh", "top_k",
    "transpose", "trunc", "vision", "where", "zeros", "zeros_like",
]  # fmt: skip
