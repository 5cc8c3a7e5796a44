"""`load`, and the `Model` that it gives: the checks of a call, and the way in and out for the caller's arrays."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from tensight import kernel as k
from tensight import locks
from tensight.array import Array, from_host, operands
from tensight.array.dtypes import fitted, named
from tensight.array.recording import host_device, recording
from tensight.array.typing import ArrayLike
from tensight.backends import Device, get_device
from tensight.onnx.interpreter import Interpreter

if TYPE_CHECKING:
    from tensight.onnx.reading import Contents, Declared


class TensorInfo(NamedTuple):
    """An input or an output of a model, with the fields of ONNX Runtime's `NodeArg`."""

    name: str
    """Its name in the model, by which a call or `run` takes it."""
    shape: list[int | str | None] | None
    """An axis of any length has a name, or None. The whole is None if the model does not say."""
    type: str
    """Such as "tensor(float)"."""


class Model:
    """An ONNX model on a device. Call it with its inputs, by position or by name.

    It takes any library's arrays, and gives new ones of the same kind: one alone, or a tuple of several.
    """

    def __init__(self, contents: "Contents", device: Device, half: np.dtype[Any] | None) -> None:
        self.device, self._half = device, half
        self._inputs, self._outputs = contents.inputs, contents.outputs
        self._initialized = contents.initialized
        is_fixed = all(x.shape is not None and all(type(n) is int for n in x.shape) for x in self._inputs)
        self._interpreter = Interpreter(contents.program, half, is_dynamic=not is_fixed)

    def get_inputs(self) -> list[TensorInfo]:
        """The inputs, in order."""
        return [TensorInfo(x.name, x.shape and list(x.shape), x.type) for x in self._inputs]

    def get_outputs(self) -> list[TensorInfo]:
        """The outputs, in order."""
        return [TensorInfo(x.name, x.shape and list(x.shape), x.type) for x in self._outputs]

    def __call__(self, /, *arrays: ArrayLike, **named: ArrayLike) -> Any:
        names = [x.name for x in self._inputs]
        if any(isinstance(x, Mapping) for x in arrays):
            raise TypeError("onnx: for a dict of inputs, write model(**feed) or model.run(None, feed)")
        if len(arrays) > len(names) or not named.keys().isdisjoint(names[: len(arrays)]):
            raise ValueError(
                f"onnx: the model's inputs are {names}, but it was given {len(arrays)} by position and {list(named)}"
            )
        results = self.run(None, dict(zip(names, arrays, strict=False)) | named)
        return results[0] if len(results) == 1 else tuple(results)

    def run(self, output_names: Sequence[str] | None, feed: Mapping[str, ArrayLike]) -> list[Any]:
        """As ONNX Runtime's: a list of the outputs of these names, or with None of all, for the inputs in `feed`."""
        inputs, outputs = [x.name for x in self._inputs], [x.name for x in self._outputs]
        if fixed := sorted(self._initialized.intersection(feed)):
            raise ValueError(
                f"onnx: an input that has an initializer is compiled in as a constant, so {fixed} cannot be given; "
                "remove the initializer from the model to make it an input"
            )
        if feed.keys() != set(inputs):
            raise ValueError(f"onnx: the model's inputs are {inputs}, but it was given {list(feed)}")
        if output_names and not set(output_names) <= set(outputs):
            raise ValueError(
                f"onnx: the model's outputs are {outputs}, but it was asked for {output_names!r}"
            )
        if recording.get() is not None:
            raise RuntimeError("onnx: a model compiles itself, and cannot be called under compile or grad")
        token = host_device.set(None)  # the model's own device decides, not `ts.on`
        try:
            given = [self._checked(x, feed[x.name]) for x in self._inputs]
            arrays = [operands("onnx", x).arrays[0] for x in given]
            # The inputs that are on the model's device, if any are, decide the stream and the results' kind.
            deciding = [n for n, x in enumerate(arrays) if x.device == self.device] or range(len(arrays))
            together, restore = operands("onnx", *(given[n] for n in deciding))
            for number, x in zip(deciding, together, strict=True):
                arrays[number] = x
            home = together[0].device if together else get_device("cpu")
            device = home if home == self.device else self.device
            results = self._interpreter.run(
                [
                    _converted(name, x, fitted(x.dtype, device), device)
                    for name, x in zip(inputs, arrays, strict=True)
                ],
                device,
            )
            chosen = map(outputs.index, output_names) if output_names else range(len(outputs))
            return [
                restore(_converted(outputs[n], results[n], fitted(self._outputs[n].dtype, home), home))
                for n in chosen
            ]
        finally:
            host_device.reset(token)

    def _checked(self, declared: "Declared", x: Any) -> Any:
        """Python's numbers and lists have no dtype, so they take the input's."""
        name, dtype, _, shape = declared
        if not hasattr(x, "dtype"):
            problem = f"onnx: input {name!r} must be {dtype}, which cannot hold this {type(x).__name__}"
            try:
                given, x = np.asarray(x), np.asarray(x, dtype)
            except (TypeError, ValueError, OverflowError) as error:
                raise TypeError(f"{problem}: {error}") from error
            if not np.can_cast(given.dtype, dtype, "same_kind") and x.tolist() != given.tolist():
                raise TypeError(problem)
        (array,), _ = operands(f"onnx: input {name!r}", x)
        is_converted = self._half is not None and (dtype, array.dtype) == (k.f32, self._half)
        if array.dtype not in (dtype, fitted(dtype, array.device)) and not is_converted:
            raise TypeError(f"onnx: input {name!r} must be {dtype}, not {array.dtype}")
        if shape is not None and (
            array.ndim != len(shape)
            or any(
                type(wanted) is int and wanted != size
                for wanted, size in zip(shape, array.shape, strict=True)
            )
        ):
            raise ValueError(f"onnx: input {name!r} must have shape {shape}, not {list(array.shape)}")
        return x

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(x.name for x in each) for each in (self._inputs, self._outputs))
        return f"<ONNX model on {self.device}: {inputs} -> {outputs}>"


def _converted(name: str, x: Array, dtype: np.dtype[Any], device: Device) -> Array:
    """The dtype changes wherever both exist: not every device has 64 bits."""
    if x.dtype == dtype:
        return x.to(device)
    if x.device == device:
        return x.astype(dtype)  # type: ignore[no-any-return]
    host = np.asarray(x)
    changed = host.astype(dtype)
    if dtype.kind in "iu" and (changed != host).any():
        raise ValueError(f"onnx: {device} has no {x.dtype}, and {name!r} does not fit {dtype}")
    return from_host(changed, device)


def load(
    path: str | os.PathLike[str] | bytes, *, device: str | Device = "auto", dtype: DTypeLike | None = None
) -> Model:
    """Read an ONNX model. It needs the `onnx` extra, and raises `ModelError` for a model that it cannot run.

    Args:
        path: The model's file, or its bytes. External data must be in the file's folder.
        device: Where it runs: "auto", "cpu", "cuda", "webgpu", or a name such as "cuda:1".
        dtype: "float16" or "bfloat16" converts a float32 model. Sums and norms stay in float32, and so do its inputs
            and outputs.

    Returns:
        A `Model`. It is traced once, and a new size plans only the layers that need other kernels.

    >>> import onnx.parser
    >>> text = '<ir_version: 8, opset_import: ["": 17]> g (float[n] x) => (float[n] y) { y = Relu(x) }'
    >>> ts.onnx.load(onnx.parser.parse_model(text).SerializeToString(), device="cpu")(np.float32([-1, 2]))
    array([0., 2.], dtype=float32)
    """
    half = None if dtype is None or named(dtype) == k.f32 else named(dtype)
    if half is not None and not (k.is_float(half) and half.itemsize == 2):
        raise ValueError(f'onnx.load: dtype must be None, "float32", "float16" or "bfloat16", not {dtype!r}')
    try:
        reading = locks.imported("tensight.onnx.reading")
    except ModuleNotFoundError as error:
        raise ImportError(
            f"onnx.load needs the onnx package ({error}); install tensight's `onnx` extra"
        ) from error
    return Model(reading.read(path if isinstance(path, bytes) else Path(path)), get_device(device), half)
