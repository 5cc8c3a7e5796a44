"""ONNX Runtime as a peer, one operator at a time or a chain of them."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from benchmarks.machine import core_count


@cache
def _session(operator: str, count: int, attributes: tuple[tuple[str, Any], ...]) -> Any:
    names = [f"x{number}" for number in range(count)]
    *inputs, output = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in (*names, "y"))
    graph = helper.make_graph(
        [helper.make_node(operator, names, ["y"], **dict(attributes))], "peer", inputs, [output]
    )
    return _start(graph)


def _start(graph: Any) -> Any:
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = core_count()
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def chain(
    shape: Sequence[int], steps: Sequence[tuple[str, Sequence[np.ndarray], dict[str, Any]]]
) -> Callable[[np.ndarray], np.ndarray]:
    """Operators in a row, each with its weights and attributes. The weights are constants, packed once."""
    nodes, constants = [], []
    for number, (operator, weights, attributes) in enumerate(steps):
        names = [f"w{number}.{place}" for place in range(len(weights))]
        constants += map(numpy_helper.from_array, weights, names)
        nodes.append(helper.make_node(operator, [f"x{number}", *names], [f"x{number + 1}"], **attributes))
    x = helper.make_tensor_value_info("x0", TensorProto.FLOAT, shape)
    y = helper.make_tensor_value_info(f"x{len(steps)}", TensorProto.FLOAT, None)
    session = _start(helper.make_graph(nodes, "peer", [x], [y], constants))
    return lambda x: session.run(None, {"x0": x})[0]


def run(operator: str, *inputs: np.ndarray, **attributes: Any) -> np.ndarray:
    session = _session(operator, len(inputs), tuple(attributes.items()))
    return session.run(None, {f"x{number}": x for number, x in enumerate(inputs)})[0]
