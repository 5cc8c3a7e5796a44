"""Neural networks for inference: layers, Vision Transformers and their weights."""

from tensight.nn.convolution import Conv2d
from tensight.nn.dense import Dense
from tensight.nn.layers import (
    GELU,
    AvgPool2d,
    BatchNorm2d,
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
from tensight.nn.vit import ViT, ViTOutput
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
    "ViT",
    "ViTOutput",
    "Weights",
    "load_weights",
]
