"""Running ONNX models on any device.

`reading` turns a file into a flat list of nodes. `interpreter` traces those through the `translations` that
`table` lists, and `model` compiles that trace and checks the caller's arrays.
"""

from tensight.onnx.model import Model, TensorInfo, load
from tensight.onnx.table import ModelError, operators

__all__ = ["Model", "ModelError", "TensorInfo", "load", "operators"]
