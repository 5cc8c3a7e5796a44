"""The gradient rules, a module for each family of primitives. Importing them registers them."""

from tensight.autodiff.rules import (
    activations,
    attention,
    convolution,
    elementwise,
    indexing,
    linalg,
    pooling,
    products,
    reduction,
    resample,
    shape,
    sorting,
)

__all__ = [
    "activations", "attention", "convolution", "elementwise", "indexing", "linalg", "pooling", "products", "reduction",
    "resample", "shape", "sorting",
]  # fmt: skip
