"""ONNX Runtime as a peer, one operator at a time."""

from functools import cache
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

from benchmarks.machine import core_count


@cache
def _session(operator: str, count: int, attributes: tuple[tuple[str, Any], ...]) -> Any:
    names = [f"x{number}" for number in range(count)]
    *inputs, output = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in (*names, "y"))
    graph = helper.make_graph(
        [helper.make_node(operator, names, ["y"], **dict(attributes))], "peer", inputs, [output]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = core_count()
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def run(operator: str, *inputs: np.ndarray, **attributes: Any) -> np.ndarray:
    session = _session(operator, len(inputs), tuple(attributes.items()))
    return session.run(None, {f"x{number}": x for number, x in enumerate(inputs)})[0]
