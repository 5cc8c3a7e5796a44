"""A plan: a function's launches, recorded once on placeholders, to be run on any arrays of the same layout."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tensight.array.core import Array
from tensight.array.recording import Recording, recording, recording_into
from tensight.array.trees import tree_flatten
from tensight.backends import ArraySpec, Buffer, Device, Program


class Plan(NamedTuple):
    program: Program
    treedef: Any
    """Of the result."""
    arrays: list[Array]
    """The result's, as placeholders."""
    sources: list[int | None]
    """For each of those, which of the inputs and then the outputs it views. None for a constant."""
    inputs: int

    @property
    def is_fresh(self) -> bool:
        """Whether the result's arrays are the program's outputs, one each."""
        return bool(self.arrays) and self.sources == list(range(self.inputs, self.inputs + len(self.arrays)))

    def run(self, handles: list[Any], inputs: Callable[[], list[Array]]) -> list[Any]:
        """The result's arrays. The `inputs` are asked for only if it views one."""
        program, count = self.program, self.inputs
        owners, buffers, results = program.run(handles), dict[Buffer, Buffer](), []
        given: list[Array] = []
        for array, source in zip(self.arrays, self.sources, strict=True):
            buffer, offset, read_only = array.buffer, array.offset, array.read_only
            if source is not None and source >= count:
                back = source - count - program.outputs
                fresh = Buffer(program.device, buffer.nbytes, handles[back], owners[back])
                buffer = buffers.setdefault(buffer, fresh)
            elif source is not None:
                given = given or inputs()
                whole = given[source]
                buffer, read_only = whole.buffer, read_only or whole.read_only
                offset += (whole.offset - whole.remainder) * whole.dtype.itemsize // array.dtype.itemsize
            result = Array(buffer, array.dtype, array.shape, array.strides, offset, read_only)
            results.append(result.__array__() if type(array) is Fetched else result)
        return results


class Fetched(Array):
    """While recording, a result that comes back as a NumPy array."""

    __slots__ = ()


def fetched(array: Array) -> Any:
    """A count or a few flags, in NumPy. A recorded function may return one of these, but cannot read it."""
    if type(recording.get()) is not Recording:
        return array.__array__()
    return Fetched(array.buffer, array.dtype, array.shape, array.strides, array.offset)


def is_array(x: object) -> bool:
    return isinstance(x, Array)


def placeholder_for(array: Array) -> Array:
    """An array of the same layout and alignment, without memory."""
    return Array(
        Buffer(array.device, array.buffer.nbytes), array.dtype, array.shape, array.strides, array.remainder
    )


def record(
    function: Callable[[list[Array]], Any], arrays: list[Array], device: Device, floats: int = 0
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
    program = Program(device, made.steps, [x.buffer for x in inputs], outputs, read, floats)
    return Plan(program, treedef, results, sources, len(inputs))
