"""Recording a function's launches once, and replaying them on other arrays of the same layout."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, ParamSpec, TypeVar

from tensight.array.core import Array
from tensight.array.guards import BY_VALUE, OURS, Guard, Long, Reader, item_by_item, plain_guard
from tensight.array.launching import Recording, recording
from tensight.array.trees import tree_flatten, tree_unflatten
from tensight.backends import ArraySpec, Buffer, Device, Program

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Kept = TypeVar("Kept")

PLANS_KEPT = 256
"""For each function. A plan holds no scratch memory."""


class Plan(NamedTuple):
    program: Program
    outline: Any
    """Of the result."""
    arrays: list[Array]
    sources: list[int | None]
    """For each of the result's arrays, which of the inputs and then the outputs it views. None for a constant."""

    def run(self, handles: list[Any], inputs: Callable[[], list[Array]]) -> list[Any]:
        """The result's arrays. The `inputs` are asked for only if it views one."""
        program, count = self.program, len(handles)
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
    if recording.get() is None:
        return array.__array__()
    return Fetched(array.buffer, array.dtype, array.shape, array.strides, array.offset)


def keep(plans: dict[Hashable, Kept], key: Hashable, plan: Kept) -> Kept:
    """It takes no lock, which a fork could copy while it is held: each step is atomic by itself."""
    for old in list(plans)[: max(0, len(plans) + 1 - PLANS_KEPT)]:
        plans.pop(old, None)
    plans[key] = plan
    return plan


def _is_array(x: object) -> bool:
    return isinstance(x, Array)


def _fills(array: Array) -> bool:
    """Whether it is its whole buffer, with the axes in some order."""
    order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    is_dense = min(array.strides, default=0) >= 0 and array.permuted(order).is_contiguous
    return is_dense and not array.offset and array.nbytes == array.buffer.nbytes


def record(function: Callable[..., Any], outline: Any, arrays: list[Array], device: Device) -> Plan:
    """`outline` is that of the arguments and the options, with `arrays` taken out."""
    stand_ins = [
        Array(Buffer(x.device, x.buffer.nbytes), x.dtype, x.shape, x.strides, x.remainder) for x in arrays
    ]
    args, options = tree_unflatten(outline, iter(stand_ins))
    token = recording.set(made := Recording(device, []))
    try:
        result = tree_flatten(function(*args, **options), _is_array, results := list[Array]())
    finally:
        recording.reset(token)
    numbers = {x.buffer: number for number, x in enumerate(stand_ins)}
    sources = [
        numbers.setdefault(x.buffer, len(numbers)) if x.buffer.handle is None else None for x in results
    ]
    inputs, outputs = list(numbers)[: len(arrays)], list(numbers)[len(arrays) :]
    for x in results:  # so that the caller's library can make each as it will be returned
        if x.buffer in outputs and _fills(x):
            x.buffer.owner = ArraySpec(x.shape, x.strides, x.dtype)
    wanted = [x for x in results if type(x) is Fetched]
    is_direct = len(wanted) == 1 and sum(x.buffer is wanted[0].buffer for x in results) == 1
    read = wanted[0].buffer if is_direct and wanted[0].is_contiguous and _fills(wanted[0]) else None
    return Plan(Program(device, made.steps, inputs, outputs, read), result, results, sources)


def _inputs(args: tuple[Any, ...], options: dict[str, Any]) -> list[Array]:
    tree_flatten((args, options), _is_array, arrays := list[Array]())
    return arrays


def _guard_of(cls: type) -> Guard:
    if cls is Long:
        return item_by_item(_guard_of)
    return OURS if cls is Array else plain_guard(cls) or BY_VALUE


def replayed(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run a function's Python once for each layout of its arrays; after that, only replay its launches.

    Arrays come and return alone or in tuples, lists and dicts; without any, one positional argument is the device.
    Other arguments must be hashable. The function must not read values on the host.
    """
    plans: dict[Hashable, Plan] = {}
    reader = Reader(_guard_of)

    @functools.wraps(function)
    def run(*args: Any, **options: Any) -> Any:
        if recording.get() is not None or (found := reader.read(args, options)) is None:
            return function(*args, **options)
        key, handles = found
        plan = plans.get(key)
        if plan is None:
            outline = tree_flatten((args, options), _is_array, arrays := list[Array]())
            device = arrays[0].device if arrays else next(arg for arg in args if isinstance(arg, Device))
            plan = keep(plans, key, record(function, outline, arrays, device))
        return tree_unflatten(plan.outline, iter(plan.run(handles, lambda: _inputs(args, options))))

    return run
