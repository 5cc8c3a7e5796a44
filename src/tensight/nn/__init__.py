"""Neural networks for inference: layers and their weights."""

from tensight.nn.convolution import Conv2d
from tensight.nn.layers import (
    GELU,
    AvgPool2d,
    BatchNorm2d,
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
    "Weights",
    "load_weights",
]
