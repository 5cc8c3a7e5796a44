"""Arithmetic, comparisons, conversions and activations."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

import tensight as ts
from tensight import kernel as k
from tensight.array import Array
from tensight.onnx.table import Tensor, operator
from tensight.onnx.values import device_dtype, widened

_UFUNCS: dict[str, Callable[..., Tensor]] = {
    "Abs": np.absolute, "Acos": np.arccos, "Acosh": np.arccosh, "Add": np.add, "And": np.logical_and, "Asin": np.arcsin,
    "Asinh": np.arcsinh, "Atan": np.arctan, "Atanh": np.arctanh, "BitwiseAnd": np.bitwise_and, "BitwiseNot": np.invert,
    "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor, "Ceil": np.ceil, "Cos": np.cos, "Cosh": np.cosh,
    "Equal": np.equal, "Expm1": np.expm1, "Floor": np.floor, "Greater": np.greater, "GreaterOrEqual": np.greater_equal,
    "IsNaN": np.isnan, "Less": np.less, "LessOrEqual": np.less_equal, "Log": np.log, "Log1p": np.log1p,
    "Mul": np.multiply, "Neg": np.negative, "Not": np.logical_not, "Or": np.logical_or, "Reciprocal": np.reciprocal,
    "Round": np.rint, "Sign": np.sign, "Sin": np.sin, "Sinh": np.sinh, "Sqrt": np.sqrt, "Sub": np.subtract,
    "Tan": np.tan, "Tanh": np.tanh, "Where": np.where, "Xor": np.logical_xor,
}  # fmt: skip


def _applying(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *inputs: function(*inputs)


def _folding(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *inputs: reduce(function, inputs)


for _name, _function in _UFUNCS.items():
    operator(_name, host="elementwise")(_applying(_function))
for _name, _function in {"Max": np.maximum, "Min": np.minimum, "Sum": np.add}.items():
    operator(_name, host="elementwise")(_folding(_function))
for _name in ("Erf", "HardSwish", "Mish", "Relu", "Sigmoid", "Softplus"):
    operator(_name)(_applying(getattr(ts, _name.lower())))
operator("Exp", host="elementwise", half="widens")(_applying(np.exp))


@operator("Mean", host="elementwise")
def mean(*inputs: Tensor) -> Tensor:
    return reduce(np.add, inputs) / len(inputs)


@operator("Div", host="elementwise")
def divide(a: Tensor, b: Tensor) -> Tensor:
    return (
        a / b if k.is_float(a.dtype) else np.floor_divide(a - np.fmod(a, b), b)
    )  # integers round toward zero


@operator("Mod", host="elementwise")
def modulo(a: Tensor, b: Tensor, *, fmod: int) -> Tensor:
    return np.fmod(a, b) if fmod else np.remainder(a, b)


@operator("Pow", host="elementwise", half="widens")
def power(x: Tensor, y: Tensor) -> Tensor:
    if type(x) is Array and isinstance(y, np.generic) and k.is_float(x.dtype):
        return x * x * x if y == 3 else x ** float(y)
    return np.power(x, y).astype(x.dtype, copy=False)


@operator("BitShift", host="elementwise")
def shift(x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    return np.left_shift(x, y) if direction == "LEFT" else np.right_shift(x, y)


@operator("IsInf", host="elementwise")
def is_infinite(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    return np.isinf(x) & np.where(x < 0, bool(detect_negative), bool(detect_positive))


@operator("Cast", host="elementwise")
def cast(x: Tensor, *, to: Any, saturate: int = 1, round_mode: str = "") -> Tensor:
    """The last two attributes are for 8-bit floats."""
    return x.astype(device_dtype(to) if type(x) is Array else to, copy=False)


@operator("Clip", host="elementwise")
def clip(x: Tensor, min: Tensor = None, max: Tensor = None) -> Tensor:
    x = x if min is None else np.maximum(x, min)
    return x if max is None else np.minimum(x, max)


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float) -> Tensor:
    return ts.leaky_relu(x, alpha)


@operator("PRelu")
def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    return ts.where(x > 0, x, x * slope)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float) -> Tensor:
    return ts.where(x > alpha, x, 0)


@operator("Elu")
def elu(x: Tensor, *, alpha: float) -> Tensor:
    return ts.elu(x, alpha)


@operator("Selu")
def selu(x: Tensor, *, alpha: float, gamma: float) -> Tensor:
    return ts.elu(x, alpha) * gamma


@operator("Celu")
def celu(x: Tensor, *, alpha: float) -> Tensor:
    return ts.where(x > 0, x, ts.expm1(x / alpha) * alpha)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return ts.clip(x * alpha + beta, 0, 1)


@operator("Softsign")
def softsign(x: Tensor) -> Tensor:
    return x / (1 + abs(x))


@operator("Shrink")
def shrink(x: Tensor, *, bias: float, lambd: float) -> Tensor:
    return ts.where(x < -lambd, x + bias, ts.where(x > lambd, x - bias, 0)).astype(x.dtype, copy=False)


@operator("Swish")
def swish(x: Tensor, *, alpha: float) -> Tensor:
    return ts.silu(x) if alpha == 1 else x * ts.sigmoid(x * alpha)


@operator("Gelu")
def gelu(x: Tensor, *, approximate: str) -> Tensor:
    if approximate != "tanh":
        return ts.gelu(x)
    wide = widened(x)
    inner = (wide + 0.044715 * (wide * wide * wide)) * math.sqrt(8 / math.pi)
    return (wide * ts.sigmoid(inner)).astype(x.dtype, copy=False)  # (1 + tanh(t)) / 2 is sigmoid(2 t)
