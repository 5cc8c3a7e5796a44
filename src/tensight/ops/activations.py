"""Activations, traced into the kernels that fuse them. Each passes NaN on."""

from collections.abc import Callable

from tensight import kernel as k
from tensight.kernel import elementary


def _relu(x: k.Value) -> k.Value:
    return k.where((x < 0) & ~k.is_nan(x) if k.target().kind == "webgpu" else x < 0, 0, x)


def _sigmoid(x: k.Value) -> k.Value:
    small = elementary.exp(-abs(x))
    return k.where(x < 0.0, small, 1.0) / (1.0 + small)


def gelu(x: k.Value, rough: bool = False) -> k.Value:
    """`rough` is for a result that goes straight into half precision."""
    tail = elementary.gaussian_tail(x, rough)
    return x * k.where(x < 0.0, tail, 1.0 - tail)


ACTIVATIONS: dict[str, Callable[[k.Value], k.Value]] = {
    "relu": _relu,
    "gelu": gelu,
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "tanh": elementary.tanh,
}


def check_activation(operation: str, activation: str | None) -> None:
    if activation is not None and activation not in ACTIVATIONS:
        names = ", ".join(map(repr, ACTIVATIONS))
        raise ValueError(f"{operation}: activation must be None or one of {names}, not {activation!r}")


def activate(x: k.Value, activation: str | None) -> k.Value:
    return x if activation is None else ACTIVATIONS[activation](x)
