"""Neural networks for inference: layers, Vision Transformers and their weights."""

from typing import TYPE_CHECKING, Any

from tensight import locks
from tensight.nn.layers import (
    GELU,
    AvgPool2d,
    BatchNorm2d,
    Conv2d,
    Dense,
    Flatten,
    GlobalAvgPool,
    MaxPool2d,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Tanh,
)
from tensight.nn.sequential import Sequential
from tensight.nn.weights import Weights, load_weights

if TYPE_CHECKING:
    from tensight.models.vit import ViT, ViTOutput

__all__ = [
    "GELU",
    "AvgPool2d",
    "BatchNorm2d",
    "Conv2d",
    "Dense",
    "Flatten",
    "GlobalAvgPool",
    "MaxPool2d",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Tanh",
    "ViT",
    "ViTOutput",
    "Weights",
    "load_weights",
]


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    """Users find the models here, but they are built from this package, so it loads them only when asked."""
    if name not in ("ViT", "ViTOutput"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(locks.imported("tensight.models.vit"), name)
