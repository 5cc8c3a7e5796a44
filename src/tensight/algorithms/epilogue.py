"""Epilogues: the bias, activation and residual that a kernel applies before it stores. Each passes NaN on."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.map.schedule import map_into
from tensight.array import Array, empty
from tensight.kernel.math import elementary


def _relu(x: k.Value) -> k.Value:
    return k.where((x < 0) & ~k.is_nan(x) if k.target().kind == "webgpu" else x < 0, 0, x)


def _sigmoid(x: k.Value) -> k.Value:
    if x.dtype == k.f32 and not k.target().is_gpu:
        # A CPU's `minimum` gives its second argument if that is NaN.
        small = elementary.scaled_decay(k.minimum(106.0, abs(x)), 1.0)
        return k.where(x < 0.0, small, elementary.DECAY_SCALE) / (elementary.DECAY_SCALE + small)
    small = elementary.exp(-abs(x))
    return k.where(x < 0.0, small, 1.0) / (1.0 + small)


def normal_cdf(x: k.Value, rough: bool = False) -> k.Value:
    tail = elementary.gaussian_tail(x, rough)
    return k.where(x < 0.0, tail, 1.0 - tail)


def gelu(x: k.Value, rough: bool = False) -> k.Value:
    """The exact form. `rough` allows a relative error of 1e-4, for a result that goes straight into half precision."""
    return x * normal_cdf(x, rough)


def _clipped(x: k.Value, most: float) -> k.Value:
    above = x > most
    return k.where(above & ~k.is_nan(x) if k.target().kind == "webgpu" else above, most, _relu(x))


def _hardsigmoid(x: k.Value) -> k.Value:
    return _clipped(x + 3.0, 6.0) * (1 / 6)


ACTIVATIONS: dict[str, Callable[[k.Value], k.Value]] = {
    "relu": _relu,
    "gelu": gelu,
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "tanh": elementary.tanh,
    "relu6": lambda x: _clipped(x, 6.0),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
}
# The activations that a caller may name. The passes of `compile` put in the others too.
_NAMED_BY_CALLERS = ("relu", "gelu", "sigmoid", "silu", "tanh")


def check_activation(operation: str, activation: str | None) -> None:
    if activation is not None and activation not in _NAMED_BY_CALLERS:
        names = ", ".join(map(repr, _NAMED_BY_CALLERS))
        raise ValueError(f"{operation}: activation must be None or one of {names}, not {activation!r}")


def activate(x: k.Value, activation: str | None) -> k.Value:
    return x if activation is None else ACTIVATIONS[activation](x)


def accumulator_type(dtype: k.DType) -> k.DType:
    """The dtype in which a kernel does arithmetic on this one: its register type, with bools as integers."""
    return k.i32 if dtype == k.bool_ else k.register_type(dtype)


class Epilogue(NamedTuple):
    """What a matmul or a convolution does to its sums: last_activation(activation(sums + bias) + residual).

    By the time that a kernel gets them, the bias is contiguous and the residual is laid out as the result.
    """

    bias: Any = None
    residual: Any = None
    activation: str | None = None
    last_activation: str | None = None
    """Only for a convolution with a residual."""
    pool: int | None = None
    """Only for a convolution without a residual: 2, to keep the maximum of each 2x2 square."""
    is_fast: bool | None = None
    """True if the sums' operands may be rounded, under `precision("fast")`. It is here to go wherever they do."""

    @property
    def is_empty(self) -> bool:
        return all(part is None for part in self[:-1])

    def before(self, dtype: k.DType) -> k.DType:
        """The dtype in which to keep a result of `dtype` until this epilogue has been applied to it."""
        return dtype if self.is_empty else accumulator_type(dtype)


def _with_epilogue(
    value: k.Value, bias: k.Value | None, residual: k.Value | None, activation: str | None
) -> k.Value:
    value = activate(value if bias is None else value + bias, activation)
    return value if residual is None else value + residual


def store_with_epilogue(
    out: k.Ref, place: k.Value, column: k.Value, value: k.Value, epilogue: Epilogue
) -> None:
    """In a kernel, store a sum at `out[place]` after the epilogue. `column` indexes the bias."""
    bias, residual = (
        None if x is None else x[at] for x, at in zip(epilogue[:2], (column, place), strict=True)
    )
    out[place] = _with_epilogue(value, bias, residual, epilogue.activation)


class _EpilogueFunction(NamedTuple):
    """The map function of `apply_epilogue`. `more` holds the bias, the residual, both or neither."""

    has_bias: bool
    has_residual: bool
    activation: str | None

    def __call__(self, value: k.Value, *more: k.Value) -> list[k.Value]:
        return [
            _with_epilogue(
                value,
                more[0] if self.has_bias else None,
                more[-1] if self.has_residual else None,
                self.activation,
            )
        ]


def apply_epilogue(result: Array, epilogue: Epilogue, dtype: k.DType) -> Array:
    """Apply an epilogue that a matmul's kernel could not, in a launch of its own, and convert to `dtype`."""
    if epilogue.is_empty and result.dtype == dtype:
        return result
    bias, residual, activation = epilogue[:3]
    sources = [
        result,
        *([] if bias is None else [bias]),
        *([] if residual is None else [residual.restrided(result.shape)]),
    ]
    target = empty(result.shape, dtype, result.device)
    map_into([target], _EpilogueFunction(bias is not None, residual is not None, activation), sources)
    return target
