"""Running a model's nodes: traced in stages, each of which ends where the host needs values from the device."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import tensight as ts
from tensight import kernel as k
from tensight.array import Array
from tensight.array.recording import recording
from tensight.backends import Device
from tensight.onnx import translations as translations  # importing them fills the table
from tensight.onnx.conversion import NEVER_ROUNDED, Conversion, Rounding
from tensight.onnx.table import TABLE, Node, Operator
from tensight.onnx.translations.indexing import out_of_bounds
from tensight.onnx.values import (
    MOST_ON_HOST,
    Numbers,
    as_numbers,
    as_python,
    device_dtype,
    mapped,
    moved,
    narrowed,
    on_device,
    on_host,
    pinned,
)

JUMP = "If"
"""A node that goes on at node number `to`, unless it has an input that is true."""

Values = dict[str, Any]


class Program(NamedTuple):
    nodes: list[Node]
    constants: Mapping[str, NDArray[Any]]
    inputs: list[str]
    outputs: list[str]
    dtypes: list[np.dtype[Any]]
    """The outputs'."""


def _static_inputs(node: Node) -> list[str]:
    places = (0,) if node.operator == JUMP else TABLE[node.operator].static
    return [name for place, name in enumerate(node.inputs) if name and place in places]


def _each(function: Callable[[Any], Any], x: Any) -> Any:
    return list(map(function, x)) if type(x) is list else None if x is None else function(x)


def _on_host(
    node: Node, entry: Operator, function: Callable[..., Any], inputs: list[Any], data: list[int]
) -> Any:
    """`data` has the places of the inputs that are tensors."""
    if any(type(inputs[place]) is Numbers for place in data):
        if entry.host == "moves":
            return moved(function, inputs, data if node.operator == "Concat" else data[:1])
        if entry.host == "elementwise" and len(data) == len(inputs):
            return mapped(node.operator, function, inputs)
    with np.errstate(all="ignore"):
        return function(*map(pinned, inputs))


def _suits_half(x: Any, is_result_rounded: bool) -> bool:
    """Whether a constant may be rounded. A size, an epsilon or a large factor is not.

    A mask's huge number is, unless it goes only to a softmax: added to a score in half precision, it could overflow.
    """
    if type(x) is Numbers:
        return False
    size = float(np.abs(x).max(initial=0))
    if size > 65504 and not is_result_rounded:
        return False
    return bool(x.size != 1 or size == 0 or 2**-14 <= size <= 65504 or size >= 1e9)


def _on_device(
    node: Node,
    entry: Operator,
    function: Callable[..., Any],
    inputs: list[Any],
    data: list[int],
    rounding: Rounding | None,
) -> Any:
    """`rounding` is None unless the model is converted."""
    half, rounds_constants, rounds_results = rounding or (None, False, False)
    tensors = [inputs[place] for place in data]
    arrays = [x for x in tensors if type(x) is Array]
    narrows = half is not None and entry.half == "narrows"
    follows = half is not None and entry.half == "follows" and any(x.dtype == half for x in arrays)
    rank = max((x.ndim for x in arrays), default=-1)

    def prepared(place: int, x: Any) -> Any:
        if place == NEVER_ROUNDED.get(node.operator):
            return on_device(x)
        if type(x) is Array:
            if half is not None and entry.half == "widens" and x.dtype == half:
                return x.astype(k.f32)
            return x.astype(half) if narrows and x.dtype == k.f32 else x
        is_halved = x.dtype == k.f32 and (
            narrows or (follows and rounds_constants and _suits_half(x, rounds_results))
        )
        dtype = half if half is not None and is_halved else device_dtype(x.dtype)
        if entry.host == "elementwise" and type(x) is np.ndarray and x.size == 1 and x.ndim <= rank:
            return narrowed(x, dtype).reshape(())[()]  # as a number, which the passes can see
        return on_device(x, dtype)

    def finished(x: Any) -> Any:
        is_halved = narrows or (follows and rounds_results)
        return x.astype(half) if is_halved and type(x) is Array and x.dtype == k.f32 else x

    result = function(
        *(_each(partial(prepared, place), x) if place in data else x for place, x in enumerate(inputs))
    )
    return tuple(map(finished, result)) if isinstance(result, tuple) else finished(result)


def evaluate(node: Node, inputs: list[Any], rounding: Rounding | None) -> tuple[Any, ...]:
    """A node's outputs. Its static inputs must be on the host."""
    entry = TABLE[node.operator]
    if node.operator == "Mul" and node.inputs[0] == node.inputs[1]:  # a square, as in a norm
        entry = entry._replace(half="widens")
    function = partial(entry.function, **node.attributes)
    if "node" in entry.parameters:
        function = partial(function, node=node)
    if "dtypes" in entry.parameters:
        function = partial(function, dtypes=[x.dtype for x in inputs])
    data = [place for place, x in enumerate(inputs) if x is not None and place not in entry.static]
    inputs = [
        as_python(x) if x is not None and place in entry.static else x for place, x in enumerate(inputs)
    ]
    if entry.host == "raw":
        result = function(*inputs)
    elif entry.host and all(
        type(inputs[place]) in (np.ndarray, Numbers) and inputs[place].size <= MOST_ON_HOST for place in data
    ):
        result = _on_host(node, entry, function, inputs, data)
    else:
        result = _on_device(node, entry, function, inputs, data, rounding)
    results = result if type(result) is tuple else (result,)
    return tuple(np.asarray(x) if isinstance(x, np.generic) else x for x in results)


def _portable(x: Any) -> Any:
    """A value in a form that a plan can return and take."""
    return as_numbers(x) if type(x) is not Array and x.size <= MOST_ON_HOST else on_device(x)


def _usable(x: Any) -> Any:
    return on_host(*x) if type(x) is Numbers else x


def _described(x: Any) -> str:
    return (
        "none"
        if x is None
        else f"a sequence of {len(x)}"
        if type(x) is list
        else f"{x.dtype} {tuple(x.shape)}"
    )


class _Nodes:
    """A program's nodes as functions of the values that are alive."""

    def __init__(self, program: Program, half: np.dtype[Any] | None) -> None:
        self.program = program
        self._conversion = None if half is None else Conversion(program.nodes, half)
        self._last_use = {name: number for number, node in enumerate(program.nodes) for name in node.inputs}
        self._last_use |= dict.fromkeys(program.outputs, len(program.nodes))

    def get(self, values: Values, name: str) -> Any:
        return None if not name else values[name] if name in values else self.program.constants[name]

    def must_wait(self, node: Node, values: Values) -> bool:
        if node.operator != JUMP and TABLE[node.operator].waits:
            return True
        return any(type(values.get(name)) is Array for name in _static_inputs(node))

    def _step(self, number: int, values: Values) -> int:
        """Run one node, and return the number of the next."""
        node = self.program.nodes[number]
        inputs = [self.get(values, name) for name in node.inputs]
        try:
            if node.operator == JUMP:
                return number + 1 if inputs and pinned(inputs[0]).item() else int(node.attributes["to"])
            results = evaluate(
                node, inputs, self._conversion.rounding(node, inputs) if self._conversion else None
            )
            if any(node.outputs[len(results) :]):
                raise ValueError(f"only {len(results)} of its outputs can be computed")
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
            kind = next((kind for kind in (IndexError, TypeError) if isinstance(error, kind)), ValueError)
            raise kind(f"onnx: {node} failed on {', '.join(map(_described, inputs))}: {error}") from error
        values.update(zip(node.outputs, results, strict=False))
        return number + 1

    def trace(self, start: int, given: Values) -> tuple[int, Values, dict[int, list[Array]]]:
        """Run nodes from `start` until one must wait.

        Returns that node's number, the new values that are still needed, and by node the flags of bad indices.
        """
        nodes, values, number = (
            self.program.nodes,
            {name: _each(_usable, x) for name, x in given.items()},
            start,
        )
        context: Any = recording.get()
        flags: dict[int, list[Array]] = {}
        context.checks = []  # indices are checked by `out_of_bounds` instead, and made safe
        while number < len(nodes) and not self.must_wait(nodes[number], values):
            token = out_of_bounds.set(flags.setdefault(number, []))
            try:
                number = self._step(number, values)
            finally:
                out_of_bounds.reset(token)
        made = {
            name: x for name, x in values.items() if name and name not in given and self.is_live(name, number)
        }
        for name, dtype in zip(self.program.outputs, self.program.dtypes, strict=True):
            if number == len(nodes) and name in made:
                made[name] = ts.ascontiguousarray(on_device(made[name]), device_dtype(dtype))
        return (
            number,
            {name: _each(_portable, x) for name, x in made.items()},
            {n: x for n, x in flags.items() if x},
        )

    def is_live(self, name: str, number: int) -> bool:
        return self._last_use.get(name, -1) >= number

    def wait(self, number: int, values: Values) -> int:
        """Bring a node's static inputs to the host, and run it now if it cannot be traced."""
        node = self.program.nodes[number]
        for name in _static_inputs(node):
            if type(x := values.get(name)) is Array:
                values[name] = as_numbers(np.asarray(x))
        if node.operator == JUMP or not TABLE[node.operator].waits:
            return number
        own = {name: _each(_usable, values[name]) for name in node.inputs if name in values}
        number = self._step(number, own)
        values.update({name: _each(_portable, own[name]) for name in node.outputs if name})
        return number


class Interpreter:
    def __init__(self, program: Program, half: np.dtype[Any] | None, is_dynamic: bool) -> None:
        self._nodes, self._is_dynamic = _Nodes(program, half), is_dynamic
        self._stages: dict[int, Callable[..., Any]] = {}

    def _stage(self, start: int) -> Callable[..., Any]:
        """After the first, sizes may come from the data."""
        if start not in self._stages:
            trace = partial(_Nodes.trace, self._nodes, start)
            self._stages[start] = ts.compile(trace, dynamic=self._is_dynamic or start > 0)
        return self._stages[start]

    def run(self, arrays: list[Array], device: Device) -> list[Array]:
        """The outputs, in new memory. Their dtypes may differ from those that the model declares."""
        nodes, program, number = self._nodes, self._nodes.program, 0
        values: Values = dict(zip(program.inputs, arrays, strict=True))
        with ts.on(device):
            while number < len(program.nodes):
                if nodes.must_wait(program.nodes[number], values):
                    number = nodes.wait(number, values)
                    continue
                values = {name: x for name, x in values.items() if nodes.is_live(name, number)}
                number, made, flags = self._stage(number)(values)
                for at, found in flags.items():
                    if any(found):
                        raise IndexError(
                            f"onnx: {program.nodes[at]} was given an index that is out of bounds"
                        )
                values |= made
            results = list[Array]()
            for name in program.outputs:
                x = nodes.get(values, name)
                is_own = type(x) is Array and not any(
                    x.buffer is other.buffer for other in (*arrays, *results)
                )
                results.append(
                    x if is_own and x.is_contiguous and not x.read_only else on_device(_usable(x)).copy()
                )
        return results
