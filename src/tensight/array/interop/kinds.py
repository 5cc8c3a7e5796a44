"""Taking the caller's arrays in, and giving the same kind back."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import DTypeLike

from tensight import locks
from tensight.array import dlpack
from tensight.array.core import Array, Shape, from_host
from tensight.array.dtypes import NAMES, as_dtype, fitted, named
from tensight.array.guards import ARRAY_GUARD, REFUSED, Guard
from tensight.array.operators import operations
from tensight.array.recording import Trace, host_device, recording
from tensight.array.scalars import Scalar
from tensight.array.trees import tree_flatten
from tensight.array.typing import ArrayLike
from tensight.backends import Allocator, Buffer, Device, address_of, get_device
from tensight.kernel import DType
from tensight.symbolic import Real, Size


@contextmanager
def on(device: str | Device) -> Iterator[Device]:
    """Within the block, operations on host arrays are computed on `device`, and return host arrays.

    It is also where `zeros` and the like make their arrays.

    Args:
        device: "auto", "cpu", "cuda", "webgpu", or a name such as "cuda:1".

    Returns:
        A context manager, which gives the `Device`.

    >>> with ts.on("auto"):
    ...     ts.add(np.float32([1, 2]), 1)
    array([2., 3.], dtype=float32)
    """
    device = get_device(device)
    token = host_device.set(device)
    try:
        yield device
    finally:
        host_device.reset(token)


def default_device() -> Device:
    """Where host data is computed on."""
    active = recording.get()
    return active.device if active else host_device.get() or get_device("cpu")


Restorer = Callable[[Any, Any], Any]
"""From the owner and the handle of fresh memory to the caller's kind of array.

Like a `Viewer`, it holds sizes only as the arguments of a `partial`, where a symbolic plan can print them.
"""
Viewer = Callable[[Any], Any]


def _fresh_array(
    device: Device,
    nbytes: int,
    dtype: DType,
    shape: Shape,
    strides: Shape,
    offset: int,
    owner: Any,
    handle: Any,
) -> Array:
    return Array(Buffer(device, nbytes, handle, owner), dtype, shape, strides, offset)


def _as_ours(like: Array) -> Restorer:
    return partial(
        _fresh_array, like.device, like.buffer.nbytes, like.dtype, like.shape, like.strides, like.offset
    )


def converted(convert: Callable[[Any], Any], restorer: Restorer, owner: Any, handle: Any) -> Any:
    return convert(restorer(owner, handle))


class Kind(NamedTuple):
    """How one library's arrays become `Array`s, and back."""

    wrap: Callable[[Any, str], Any]
    """Takes the value and, for errors, the operation's name."""
    restore: Callable[[Array], Any]
    rank: int
    """A result is of the operands' highest-ranking kind."""
    guard: Guard | None = None
    direct: Callable[[Array], Restorer | None] = lambda like: None
    """Quicker than `restore`, for memory that was allocated in the form of `like`."""
    restrider: Callable[[Array], Viewer | None] = lambda like: None
    """Gives one of its arrays the shape and the strides of `like`."""
    result_allocator: Callable[[Buffer], Allocator | None] = lambda result: None
    """For a plan's output, in place of the device's allocator."""
    autocast_guard: Guard | None = None
    """In place of `guard`, for an operation that follows `torch.autocast`."""
    keeps_channels_last: bool = False
    """Whether its users expect a result to keep the order in memory of an image's axes."""

    def restorer(self, like: Array) -> Restorer:
        is_whole = like.buffer.owner == (like.shape, like.strides, like.dtype) and not like.offset
        if is_whole and (direct := self.direct(like)):
            return direct
        return partial(converted, self.restore, _as_ours(like))

    def viewer(self, given: Array, like: Array) -> Viewer | None:
        """A function that takes the same view of the caller's array as `like` is of the placeholder for `given`."""
        if (like.dtype, like.offset) != (given.dtype, given.remainder) or min(like.strides, default=0) < 0:
            return None
        return _same if (like.shape, like.strides) == (given.shape, given.strides) else self.restrider(like)


def _host_array(convert: Any, view: Callable[..., Any], layout: Any, owner: Any, handle: Any) -> Any:
    array = owner if type(owner) is np.ndarray else view(handle, layout, owner)
    return array if convert is None else convert(array)


def host_result(like: Array, convert: Callable[[Any], Any] | None = None) -> Restorer:
    """From fresh memory on the CPU to a NumPy array, or to what `convert` makes of one."""
    return partial(_host_array, convert, like.device.view, tuple(like.layout))


def _numpy_view(dtype: DType, shape: Shape, strides: Shape, x: Any) -> Any:
    return np.ndarray(shape, dtype, x, 0, strides) if x.flags.c_contiguous else as_strided(x, shape, strides)


def _array_view(shape: Shape, strides: Shape, x: Array) -> Array:
    return Array(x.buffer, x.dtype, shape, strides, x.offset, x.read_only)


def _same(x: Any, operation: str = "") -> Any:
    return x


def _as_numpy(x: Any, operation: str, dtype: Any = None) -> Any:
    if type(x) is not np.ndarray and isinstance(x, np.ndarray) and hasattr(x, "mask"):
        raise TypeError(f"{operation}: a masked array would lose its mask; pass x.filled(...)")
    return np.asarray(x, dtype)


def _from_numpy(x: Any, operation: str) -> Array:
    return from_host(_as_numpy(x, operation), get_device("cpu"))


def _from_dlpack(x: Any, operation: str) -> Any:
    place = "cuda" if hasattr(x, "__cuda_array_interface__") else dlpack.place_of(x, operation)
    if place == "cpu":
        return _from_numpy(np.from_dlpack(x), operation)
    get_device("cuda")  # says what is missing, if CuPy is
    return locks.imported("tensight.array.interop.cupy_arrays").wrap(x, operation)


_NUMBER = Kind(_same, np.asarray, 0)
_LIST = Kind(_same, np.asarray, 1)
_NUMPY = Kind(
    _from_numpy,
    Array.__array__,
    2,
    Guard(
        "{x}.dtype, {x}_a & 15, host_device()",
        "{x}_a & -16",
        "{x}_a = {x}_using({x})",
        address_of,
        "{x}.strides",
        strides_in_bytes=True,
    ),
    host_result,
    lambda like: partial(_numpy_view, *like.layout),
)
_OURS = Kind(
    _same,
    _same,
    4,
    ARRAY_GUARD,
    _as_ours,
    lambda like: partial(_array_view, like.shape, like.strides),
)


def _classify(cls: type) -> Kind:
    if cls is Array:
        return _OURS
    if issubclass(cls, int | float | np.generic | Scalar | Size | Real):
        return _NUMBER
    # A library that was never imported cannot have made the array, so none is imported here.
    for library, name in (("torch", "Tensor"), ("cupy", "ndarray"), ("jax", "Array")):
        is_jax_tracer = library == "jax" and cls.__module__.startswith("jax")
        # The entry may be None, which blocks the import, or a module that another thread is still loading.
        if is_jax_tracer or issubclass(cls, getattr(sys.modules.get(library), name, ())):
            module = locks.imported(f"tensight.array.interop.{library}_arrays")
            kind = Kind(module.wrap, module.restore, 3, module.GUARD, module.direct, module.restrider)
            if library != "torch":
                return kind
            if module.is_stand_in(cls):
                return kind._replace(guard=REFUSED)
            return kind._replace(
                result_allocator=module.result_allocator,
                autocast_guard=module.AUTOCAST_GUARD,
                keeps_channels_last=True,
            )
    if not issubclass(cls, np.ndarray) and (
        hasattr(cls, "__dlpack__") or hasattr(cls, "__cuda_array_interface__")
    ):
        return Kind(_from_dlpack, _same, 3)
    if cls is np.ndarray:
        return _NUMPY
    return _LIST if issubclass(cls, list | tuple | range) else _NUMPY._replace(guard=None)


kind_of: Callable[[type], Kind] = cache(_classify)


def _holds_traced(x: Any) -> bool:
    """Whether it is a list with arrays in it, during a trace, which cannot read them."""
    if not (isinstance(x, list | tuple) and isinstance(recording.get(), Trace)):
        return False
    return any(type(item) is Array or _holds_traced(item) for item in x)


def _stacked(x: Any, dtype: DTypeLike | None, device: Device) -> Array:
    """Nested lists that hold arrays, with the dtype that they would get outside a trace."""
    if dtype is None:
        tree_flatten(x, lambda _: True, leaves := list[Any]())
        dtypes = [(leaf if type(leaf) is Array else np.asarray(leaf)).dtype for leaf in leaves]
        dtype = fitted(np.result_type(*dtypes), device)
    parts = [asarray(item, dtype, device) for item in x]
    result: Array = operations["stack"](parts)
    return result


def _from_python(x: Any, device: Device) -> Array:
    """Numbers and lists have no dtype of their own, so they take one that the device has."""
    if _holds_traced(x):
        return _stacked(x, None, device)
    host = np.asarray(x)
    if host.dtype.name in NAMES and not isinstance(x, np.generic):
        host = np.asarray(x, fitted(host.dtype, device))
    return from_host(host, device)


def _is_shared(array: Array, x: Any, kind: Kind) -> bool:
    if kind.rank > _NUMPY.rank:
        given: Array = kind.wrap(x, "asarray")
        return (array.dtype, array.device) == (given.dtype, given.device)
    is_on_host = kind.rank == _NUMPY.rank and array.device.kind == "cpu"
    return is_on_host and (not array.size or np.may_share_memory(array.library_view(), x))


def _uploaded(host: Any, device: Device) -> Array:
    """A NumPy array beside one of ours on a GPU. Like a list, it takes a dtype of the device's, if that holds it."""
    narrow = host.astype(fitted(host.dtype, device), copy=False)
    return from_host(
        narrow if narrow is host or host.dtype.kind == "f" or (narrow == host).all() else host, device
    )


def asarray(
    x: ArrayLike,
    dtype: DTypeLike | None = None,
    device: str | Device | None = None,
    *,
    copy: bool | None = None,
) -> Array:
    """`x` as an `Array`, sharing its memory where neither the dtype nor the device changes.

    Args:
        x: An `Array`; a NumPy, PyTorch, CuPy, JAX or other DLPack array; or nested lists.
        dtype: The dtype to convert to.
        device: "auto", "cpu", "cuda", "webgpu", a name such as "cuda:1", or None for where `x` is.
        copy: True always copies, and False raises `ValueError` rather than copy.

    Returns:
        The array. It is read-only if it shares memory that is.

    >>> ts.asarray([[1, 2]], "float32")
    Array([[1., 2.]], shape=(1, 2), dtype=float32, device='cpu')
    """
    kind, active = kind_of(type(x)), recording.get()
    if copy is not None:
        result = asarray(x, dtype, device)
        if not (copy or _is_shared(result, x, kind)):
            raise ValueError(
                f"asarray: this {type(x).__name__} cannot be {result.dtype} on {result.device} without a copy"
            )
        return result.copy() if copy else result
    if kind.rank > _NUMPY.rank:
        array: Array = kind.wrap(x, "asarray")
        if device is None or get_device(device) == array.device:
            return array if dtype is None or named(dtype) == array.dtype else array.astype(dtype)
        if isinstance(active, Trace):
            return asarray(array.to(device), dtype)
        x = array.__array__()
    place = get_device(device) if device is not None else active.device if active else get_device("cpu")
    if dtype is None and kind.rank < _NUMPY.rank:
        array = _from_python(x, place)
    elif _holds_traced(x):
        array = _stacked(x, dtype, place)
    elif isinstance(active, Trace) and type(x) is np.ndarray and x.dtype.kind == "f" and dtype is not None:
        array = active.constant(x, place, as_dtype(dtype, place))  # converted only if its values are needed
    else:
        array = from_host(_as_numpy(x, "asarray", None if dtype is None else as_dtype(dtype, place)), place)
    # A constant cannot be written. If the function does not write into this copy either, it is never made.
    return array.copy() if isinstance(active, Trace) else array


class Operands(NamedTuple):
    arrays: list[Any]
    restore: Callable[[Array], Any]
    """Turns a result into the caller's kind of array."""


def operands(operation: str, *given: Any, numbers: bool = False) -> Operands:
    """An operation's arguments as arrays on one device. With `numbers`, scalars beside an array stay as they are."""
    arrays: list[Any] = []
    best, device, simple = _NUMBER, None, host_device.get() is None and recording.get() is None
    for x in given:
        kind = _OURS if type(x) is Array else kind_of(type(x))
        if kind.rank > best.rank:
            best = kind
        arrays.append(array := kind.wrap(x, operation))
        if type(array) is not Array:
            simple = simple and numbers and kind is _NUMBER
        elif device is None:
            device = array.buffer.device
        elif array.buffer.device is not device:
            simple = False
    if simple and device is not None:
        return Operands(arrays, best.restore)
    return _gathered(operation, given, arrays, best.restore, numbers)


def _gathered(
    operation: str, given: tuple[Any, ...], arrays: list[Any], restore: Callable[[Array], Any], numbers: bool
) -> Operands:
    """The general case: host data may move, and one GPU may be seen through two libraries."""
    active, moves = recording.get(), recording.get() is not None or host_device.get() is not None
    gpu = next((x.device for x in given if type(x) is Array and x.device.target.is_gpu), None)
    for number, (x, array) in enumerate(zip(given, arrays, strict=True)):
        if gpu and active is None and isinstance(x, np.ndarray):
            arrays[number] = _uploaded(array.library_view(), gpu)
        elif moves and type(array) is Array and type(x) is not Array and array.device.kind == "cpu":
            arrays[number] = array.to(default_device())
            if active is None and restore is not _same and array.device != default_device():
                restore = partial(_restore_on_host, restore)
    devices = [array.device for array in arrays if type(array) is Array] or [default_device()]
    if other := next((device for device in devices if device != devices[0]), None):
        raise ValueError(
            f"{operation}: the arrays are on different devices, {devices[0]} and {other}; "
            "move one with ts.asarray(x, device=...)"
        )
    device = next((device for device in devices if device is not device.physical), devices[0])
    keeps_numbers = numbers and any(kind_of(type(x)) is not _NUMBER for x in given)
    for number, array in enumerate(arrays):
        if type(array) is not Array:
            if not (keeps_numbers and kind_of(type(array)) is _NUMBER):
                arrays[number] = _from_python(array, device)
        elif array.device is not device and active is None:
            shared = Buffer(device, 0, array.buffer.handle, device.share_across_streams(array.buffer))
            arrays[number] = Array(
                shared, array.dtype, array.shape, array.strides, array.offset, array.read_only
            )
    return Operands(arrays, _same if active else restore)


def _restore_on_host(restore: Callable[[Array], Any], array: Array) -> Any:
    return restore(array.to("cpu"))
