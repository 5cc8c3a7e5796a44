"""A plan: a function's launches, recorded once on placeholders, to be run on any arrays of the same layout."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tensight.array.core import Array, Shape
from tensight.array.recording import Recording, recording, recording_into
from tensight.array.trees import tree_flatten
from tensight.backends import Allocator, ArraySpec, Buffer, Device, Program
from tensight.kernel import DType


class ResultView(NamedTuple):
    """One array of a plan's result, in a form that a symbolic plan can print."""

    source: int | None
    """Which of the inputs and then the outputs it views. None for a constant."""
    buffer: Buffer
    """The constant, or else a placeholder."""
    nbytes: int
    dtype: DType
    shape: Shape
    strides: Shape
    offset: int
    read_only: bool
    is_fetched: bool


class Plan(NamedTuple):
    program: Program
    treedef: Any
    """Of the result."""
    arrays: list[Array]
    """The result's, as placeholders."""
    sources: list[int | None]
    """See `ResultView.source`."""
    inputs: int

    @property
    def is_fresh(self) -> bool:
        """Whether the result's arrays are the program's outputs, one each."""
        return bool(self.arrays) and self.sources == list(range(self.inputs, self.inputs + len(self.arrays)))

    @property
    def views(self) -> tuple[ResultView, ...]:
        return tuple(
            ResultView(
                source, x.buffer, x.buffer.nbytes, x.dtype, x.shape, x.strides, x.offset, x.read_only,
                type(x) is Fetched,
            )
            for x, source in zip(self.arrays, self.sources, strict=True)
        )  # fmt: skip


def results_of(
    views: tuple[ResultView, ...],
    inputs: int,
    outputs: list[tuple[Any, Any]],
    given: Callable[[], list[Array]],
) -> list[Any]:
    """A run's arrays, from the handle and the owner of each output. The inputs are `given` only if it views one."""
    buffers, results, wholes = dict[Buffer, Buffer](), [], list[Array]()
    for source, buffer, nbytes, dtype, shape, strides, offset, read_only, is_fetched in views:
        if source is not None and source >= inputs:
            buffer = buffers.setdefault(buffer, Buffer(buffer.device, nbytes, *outputs[source - inputs]))
        elif source is not None:
            wholes = wholes or given()
            whole = wholes[source]
            buffer, read_only = whole.buffer, read_only or whole.read_only
            offset += (whole.offset - whole.remainder) * whole.dtype.itemsize // dtype.itemsize
        result = Array(buffer, dtype, shape, strides, offset, read_only)
        results.append(result.__array__() if is_fetched else result)
    return results


class Fetched(Array):
    """While recording, a result that comes back as a NumPy array."""

    __slots__ = ()


def fetched(array: Array) -> Any:
    """A count or a few flags, in NumPy. A recorded function may return one of these, but cannot read it."""
    if type(context := recording.get()) is not Recording:
        return array.__array__() if context is None else array
    return Fetched(array.buffer, array.dtype, array.shape, array.strides, array.offset)


def is_array(x: object) -> bool:
    return isinstance(x, Array)


def placeholder_for(array: Array) -> Array:
    """An array of the same layout and alignment, without memory."""
    return Array(Buffer(array.device, 0), array.dtype, array.shape, array.strides, array.remainder)


def record(
    function: Callable[[list[Array]], Any],
    arrays: list[Array],
    device: Device,
    floats: int = 0,
    result_allocator: Callable[[Buffer], Allocator | None] = lambda result: None,
    is_symbolic: bool = False,
) -> Plan:
    """The plan of a function of placeholders for `arrays`. Its program is run with so many `floats` too."""
    inputs = list(map(placeholder_for, arrays))
    with recording_into(made := Recording(device)):
        treedef = tree_flatten(function(inputs), is_array, results := list[Array]())
    numbers = {x.buffer: number for number, x in enumerate(inputs)}
    sources = [
        numbers.setdefault(x.buffer, len(numbers)) if x.buffer.handle is None else None for x in results
    ]
    outputs = list(numbers)[len(inputs) :]
    for x in results:  # so that the caller's library can make each as it will be returned
        if x.buffer in outputs and x.fills_buffer:
            x.buffer.owner = ArraySpec(x.shape, x.strides, x.dtype)
    wanted = [x for x in results if type(x) is Fetched]
    is_direct = len(wanted) == 1 and sum(x.buffer is wanted[0].buffer for x in results) == 1
    read = wanted[0].buffer if is_direct and wanted[0].is_contiguous and wanted[0].fills_buffer else None
    allocators = {
        x: device.readback_allocator(x.nbytes) if x is read else result_allocator(x) for x in outputs
    }
    program = Program(device, made.steps, [x.buffer for x in inputs], allocators, floats, is_symbolic)
    return Plan(program, treedef, results, sources, len(inputs))
