"""ONNX's operators in terms of ours, a module for each family. Importing them fills the table.

A function that also runs on the host calls NumPy's names, which an `Array` answers with our operations.
"""

from tensight.onnx.translations import (
    attention,
    detection,
    elementwise,
    indexing,
    norms,
    products,
    quantization,
    reductions,
    resampling,
    shapes,
    windows,
)

__all__ = [
    "attention", "detection", "elementwise", "indexing", "norms", "products", "quantization", "reductions",
    "resampling", "shapes", "windows",
]  # fmt: skip
