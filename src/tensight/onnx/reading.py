"""Reading a model's file into a flat list of nodes. Everything that can be checked without inputs is checked here."""

import itertools
import math
import os
import stat
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from tensight.array.dtypes import NAMES
from tensight.onnx.interpreter import JUMP, Program
from tensight.onnx.table import NEWEST_OPSET, OLDEST_OPSET, TABLE, ModelError, Node, choices

MOST_BYTES = 2**31 - 1  # of the model's own file, which is Protocol Buffers' limit
MOST_NODES = 100_000  # once functions are expanded
MOST_GROWTH = 16  # the tensors' bytes over the files'
DEEPEST_NESTING = 16  # of branches and functions
_DEFAULT_DOMAINS = ("", "ai.onnx")
_DTYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "precision", "softmax_precision")


class Declared(NamedTuple):
    """An input or an output as the file declares it."""

    name: str
    dtype: np.dtype[Any]
    type: str
    shape: list[int | str | None] | None


class Contents(NamedTuple):
    program: Program
    inputs: list[Declared]
    """Those without an initializer."""
    outputs: list[Declared]
    initialized: frozenset[str]
    """The names of the other inputs."""


class _Scope(NamedTuple):
    """What a list of nodes is read in."""

    names: ChainMap[str, str]
    """From the file's names for values to ours, which are unique."""
    opsets: Mapping[str, int]
    attributes: Mapping[str, Any]
    """Those that the function which it is in was called with."""
    depth: int = 0


class _Reader:
    def __init__(self, model: Any, path: Path | None, size: int) -> None:
        self._sizes, self._held = {path: size}, 0  # the bytes of each file, and of the tensors so far
        self._path, self._numbers, self._count = path, itertools.count(), 0
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._external: dict[tuple[Path, int, int], bytes] = {}
        self.nodes: list[Node] = []
        self.constants: dict[str, NDArray[Any]] = {}
        self.lacking: set[str] = set()

    def dtype(self, code: int) -> np.dtype[Any]:
        name = onnx.TensorProto.DataType.Name(code)
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code) if code else object)
        if dtype.name not in NAMES:
            self.lacking.add(f"the dtype {name.lower()}")
        return dtype

    def declared(self, info: Any) -> Declared:
        if (kind := info.type.WhichOneof("value")) != "tensor_type":
            self.lacking.add(f"an input or output of {kind or 'no type'} ({info.name!r})")
            return Declared(info.name, np.dtype(object), "", None)
        tensor = info.type.tensor_type
        shape = [
            axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else axis.dim_param or None
            for axis in tensor.shape.dim
        ]
        text = f"tensor({onnx.TensorProto.DataType.Name(tensor.elem_type).lower()})"
        return Declared(
            info.name, self.dtype(tensor.elem_type), text, shape if tensor.HasField("shape") else None
        )

    def _hold(self, size: int) -> None:
        """Functions and overlapping ranges could make a small file read as any amount of memory."""
        self._held += size
        if self._held > MOST_GROWTH * sum(self._sizes.values()) + (1 << 20):
            raise ModelError(f"its tensors are over {MOST_GROWTH} times as large as its files")

    def _external_bytes(self, tensor: Any, size: int) -> bytes:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = entries.get("location", ""), int(entries.get("offset", 0))
        subject = f"tensor {tensor.name!r} has its data in {location!r}"
        if self._path is None:
            raise ModelError(f"{subject}; load the model by its path")
        file = Path(os.path.realpath(self._path.parent / location))
        # The Hugging Face cache links both the model and its data into one other folder.
        is_beside_target = self._path.is_symlink() and file.parent == self._path.resolve().parent
        is_inside = file.is_relative_to(self._path.parent.resolve()) or is_beside_target
        if Path(location).is_absolute() or ".." in Path(location).parts or not is_inside:
            raise ModelError(f"{subject}, which is outside the model's folder")
        if not os.path.isfile(file):  # noqa: PTH113 (Path's raises on a name that is too long)
            raise ModelError(f"{subject}, which is not a file in {self._path.parent}")
        if int(entries.get("length", size)) != size or not 0 <= offset <= file.stat().st_size - size:
            raise ModelError(f"{subject}, which does not have its {size:,} bytes at offset {offset:,}")
        if (file, offset, size) not in self._external:
            self._sizes[file] = file.stat().st_size
            self._hold(size)
            with file.open("rb") as stream:
                stream.seek(offset)
                self._external[file, offset, size] = stream.read(size)
        return self._external[file, offset, size]

    def tensor(self, tensor: Any) -> NDArray[Any]:
        """Its values over `bytes`, which a trace neither copies nor hashes."""
        dtype, shape = self.dtype(tensor.data_type), tuple(tensor.dims)
        if dtype.name not in NAMES:
            return np.zeros(())
        if min(shape, default=0) < 0:
            raise ModelError(f"tensor {tensor.name!r} has shape {shape}")
        size = math.prod(shape) * dtype.itemsize
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            data = self._external_bytes(tensor, size)
        else:
            data = tensor.raw_data or onnx.numpy_helper.to_array(tensor).tobytes()
            self._hold(len(data))
        if len(data) != size:
            raise ModelError(
                f"tensor {tensor.name!r} of shape {shape} needs {size:,} bytes, and has {len(data):,}"
            )
        return np.frombuffer(data, dtype).reshape(shape)

    def _attribute(self, name: str, attribute: Any) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if name in _DTYPE_ATTRIBUTES:
            return self.dtype(value) if value else None
        if attribute.type == onnx.AttributeProto.TENSOR:
            return self.tensor(value)
        return value.decode() if isinstance(value, bytes) else value

    def define(self, name: str, scope: _Scope) -> str:
        if name and name in scope.names.maps[0]:
            raise ModelError(f"the value {name!r} is defined twice")
        scope.names[name] = name and f"{name}#{next(self._numbers)}"
        return scope.names[name]

    def find(self, name: str, scope: _Scope) -> str:
        if name and name not in scope.names:
            raise ModelError(f"the value {name!r} is used before any node defines it")
        return name and scope.names[name]

    def graph(self, graph: Any, scope: _Scope) -> list[str]:
        """Add a graph whose inputs are in `scope`. Returns its outputs."""
        if graph.sparse_initializer:
            self.lacking.add("sparse initializers")
            for sparse in graph.sparse_initializer:
                self.define(sparse.values.name, scope)
        for tensor in graph.initializer:
            self.constants[self.define(tensor.name, scope)] = self.tensor(tensor)
        for node in graph.node:
            self._node(node, scope)
        return [self.find(output.name, scope) for output in graph.output]

    def _node(self, node: Any, scope: _Scope) -> None:
        self._count += 1
        if self._count > MOST_NODES or scope.depth > DEEPEST_NESTING:
            raise ModelError(
                f"a model may have {MOST_NODES:,} nodes, with branches and functions nested {DEEPEST_NESTING} deep"
            )
        inputs = [self.find(name, scope) for name in node.input]
        found = {
            x.name: scope.attributes.get(x.ref_attr_name) if x.ref_attr_name else x for x in node.attribute
        }
        given = {name: attribute for name, attribute in found.items() if attribute is not None}
        if function := self._functions.get((node.domain, node.op_type, node.overload)):
            return self._call(function, node, inputs, given, scope)
        is_known = node.domain in _DEFAULT_DOMAINS and (
            node.op_type in TABLE or node.op_type in ("Constant", "If")
        )
        if is_known and node.op_type == "If":
            return self._branches(node, inputs, given, scope)
        if not is_known:
            self.lacking.add(".".join(filter(None, (node.domain, node.op_type))))
            for attribute in given.values():  # so that what its body lacks is listed too
                if attribute.type == onnx.AttributeProto.GRAPH:
                    inner = scope._replace(names=scope.names.new_child(), depth=scope.depth + 1)
                    for each in attribute.g.input:
                        self.define(each.name, inner)
                    self.graph(attribute.g, inner)
        outputs = [self.define(name, scope) for name in node.output]
        if is_known and node.op_type == "Constant":
            ((name, attribute),), (output,) = given.items(), outputs
            self.constants[output] = self._constant(name, attribute)
        elif is_known:
            self._operation(
                node, inputs, outputs, given, scope.opsets.get("", scope.opsets.get("ai.onnx", 0))
            )
        return None

    def _constant(self, name: str, attribute: Any) -> NDArray[Any]:
        if name == "value":
            return self.tensor(attribute.t)
        if name.removesuffix("s") not in ("value_float", "value_int"):
            self.lacking.add(f"Constant with {name}")
            return np.zeros(())
        return np.array(self._attribute(name, attribute), np.int64 if "int" in name else np.float32)

    def _operation(
        self, node: Any, inputs: list[str], outputs: list[str], given: dict[str, Any], opset: int
    ) -> None:
        schema = onnx.defs.get_schema(node.op_type, opset)
        if schema.since_version < onnx.defs.get_schema(node.op_type, max(opset, OLDEST_OPSET)).since_version:
            self.lacking.add(f"{node.op_type} from before opset {OLDEST_OPSET}")
            return
        if schema.since_version > NEWEST_OPSET or opset > onnx.defs.onnx_opset_version():
            self.lacking.add(
                f"opset {opset} (the newest is {min(NEWEST_OPSET, onnx.defs.onnx_opset_version())})"
            )
            return
        # The checker would look for a tensor's external data itself, so it does not see tensors.
        checked = onnx.helper.make_node(node.op_type, node.input, node.output, node.name)
        for name, attribute in given.items():
            if attribute.type != onnx.AttributeProto.TENSOR or (node.op_type, name) != (
                "ConstantOfShape",
                "value",
            ):
                if attribute.type not in _PLAIN_ATTRIBUTES:
                    raise ModelError(
                        f"{node.op_type} node {node.name!r} has an attribute {name!r} of the wrong type"
                    )
                checked.attribute.append(attribute)
                checked.attribute[-1].name = name
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
        onnx.checker.check_node(checked, context)
        defaults = {name: x.default_value for name, x in schema.attributes.items() if x.default_value.name}
        attributes = {name: self._attribute(name, x) for name, x in (defaults | given).items()}
        self.lacking |= {
            f"{node.op_type} with {name} {attributes[name]!r}"
            for name, known in choices(node.op_type).items()
            if name in attributes and attributes[name] not in known.split()
        }
        unknown = attributes.keys() - set(TABLE[node.op_type].parameters)
        self.lacking |= {f"{node.op_type} with {name}" for name in unknown}
        if node.op_type == "Identity" and inputs[0] in self.constants:
            self.constants[outputs[0]] = self.constants[inputs[0]]
        else:
            self.nodes.append(Node(node.op_type, node.name, tuple(inputs), tuple(outputs), attributes, opset))

    def _call(
        self, function: Any, node: Any, inputs: list[str], given: dict[str, Any], scope: _Scope
    ) -> None:
        names = dict.fromkeys(function.input, "") | dict(zip(function.input, inputs, strict=False))
        opsets = {entry.domain: entry.version for entry in function.opset_import}
        defaults = {attribute.name: attribute for attribute in function.attribute_proto}
        inner = _Scope(ChainMap(names), {**scope.opsets, **opsets}, defaults | given, scope.depth + 1)
        for each in function.node:
            self._node(each, inner)
        for name, own in zip(node.output, function.output, strict=False):
            scope.names[name] = self.find(own, inner)

    def _branches(self, node: Any, inputs: list[str], given: dict[str, Any], scope: _Scope) -> None:
        """An If becomes jumps, so that a trace can stop and go on anywhere, even inside a branch."""
        outputs = [f"{name}#{next(self._numbers)}" for name in node.output]
        (condition,), jumps = inputs, list[dict[str, int]]()
        for branch, jump_inputs in (("then_branch", (condition,)), ("else_branch", ())):
            jumps.append({})
            self.nodes.append(Node(JUMP, node.name, jump_inputs, (), jumps[-1], 0))
            if not jump_inputs:
                jumps[0]["to"] = len(self.nodes)
            inner = scope._replace(names=scope.names.new_child(), depth=scope.depth + 1)
            for source, target in zip(self.graph(given[branch].g, inner), outputs, strict=True):
                self.nodes.append(Node("Identity", node.name, (source,), (target,), {}, NEWEST_OPSET))
        jumps[1]["to"] = len(self.nodes)
        scope.names.update(zip(node.output, outputs, strict=True))


_PLAIN_ATTRIBUTES = [
    getattr(onnx.AttributeProto, kind + ending) for kind in ("INT", "FLOAT", "STRING") for ending in ("", "S")
]


def _contents(data: bytes, path: Path | None) -> Contents:
    model = onnx.load_model_from_string(data)
    if not model.HasField("graph") or not model.graph.output:
        raise ModelError("it holds no graph with outputs")
    reader, graph = _Reader(model, path, len(data)), model.graph
    scope = _Scope(ChainMap(), {entry.domain: entry.version for entry in model.opset_import}, {})
    initialized = {tensor.name for tensor in graph.initializer}
    inputs = [reader.declared(info) for info in graph.input if info.name not in initialized]
    names = [reader.define(info.name, scope) for info in inputs]
    results, outputs = reader.graph(graph, scope), list(map(reader.declared, graph.output))
    if reader.lacking:
        raise ModelError(f"it needs what tensight lacks: {', '.join(sorted(reader.lacking))}")
    if not all(results):
        raise ModelError("an output has no name")
    return Contents(
        Program(reader.nodes, reader.constants, names, results, [x.dtype for x in outputs]),
        inputs,
        outputs,
        frozenset(info.name for info in graph.input if info.name in initialized),
    )


def read(source: Path | bytes) -> Contents:
    path = source if isinstance(source, Path) else None
    try:
        if path and path.is_dir():
            raise ModelError("it is a folder; pass the model's file")
        if path and (not stat.S_ISREG(path.stat().st_mode) or path.stat().st_size > MOST_BYTES):
            raise ModelError("it must be a file of under 2 GiB; larger weights go in external data")
        data = source.read_bytes() if isinstance(source, Path) else source
        return _contents(data, path)
    except ModelError as error:
        raise ModelError(f"onnx.load: cannot load {path or 'the model'}: {error}") from None
    except _DAMAGE as error:
        reason = str(error).partition("\n\n")[0]
        raise ModelError(f"onnx.load: {path or 'the model'} is damaged, or is not ONNX: {reason}") from error


# What parsing, checking and converting raise for contents that make no sense.
_DAMAGE = (DecodeError, onnx.checker.ValidationError, onnx.defs.SchemaError, ValueError, TypeError, KeyError)
