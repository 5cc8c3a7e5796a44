"""PyTorch's tensors. On CUDA they bring PyTorch's current stream and its allocator with them."""

from functools import cache, partial, reduce
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

from tensight import locks
from tensight.array.core import Array, Shape
from tensight.array.dtypes import NAMES, named
from tensight.array.guards import Guard
from tensight.array.interop.kinds import Restorer, Viewer, host_result
from tensight.array.recording import NeedsGradient, Trace, recording
from tensight.backends import Allocator, ArraySpec, Buffer, Device, get_device
from tensight.backends.device import SMALL_RESULT

_OURS = {getattr(torch, name): named(name) for name in NAMES if name != "bfloat16"}


class _Storage(Buffer):
    """A tensor's memory. It holds the storage, since `model.half()` and the like give the tensor another.

    `resize_` moves a storage's own memory, so its address is asked for each time.
    """

    __slots__ = ("_end", "_start", "_storage")

    def __init__(self, device: Device, tensor: Any) -> None:
        self.device, self.nbytes, self.owner = device, 0, tensor
        self._storage = tensor.untyped_storage()
        self._start, self._end = (tensor.data_ptr() & -16) - self._storage.data_ptr(), self._storage.nbytes()

    @property
    def handle(self) -> Any:
        if self._storage.nbytes() < self._end:
            raise RuntimeError("this array shares a PyTorch tensor's storage, which has since been shrunk")
        return self._storage.data_ptr() + self._start

    def note_write(self) -> None:
        torch.autograd.graph.increment_version(self.owner)  # so that a backward pass that kept it raises

    def pin(self) -> None:
        if self.device.kind == "cpu":  # PyTorch refuses to resize a storage that NumPy has seen
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(self._storage).numpy()


def _private(path: str) -> Any:
    """One of PyTorch's private functions, which are quicker than its public ones. None in a version without it."""
    return reduce(lambda inside, name: getattr(inside, name, None), path.split("."), torch)


def _allocator(place: Any, nbytes: int, like: ArraySpec | None = None) -> Allocator:
    shape, strides, dtype = like or ((nbytes,), (1,), named("uint8"))
    kind = getattr(torch, dtype.name)
    # What PyTorch's own compiler calls: it takes half the time, but knows only the current GPU.
    if torch.cuda.device_count() == 1 and (quick := _private("_C._dynamo.guards._empty_strided_cuda")):
        take = partial(quick, shape, strides, kind)
    else:
        take = partial(torch.empty(0, dtype=kind, device=place).new_empty_strided, shape, strides)
    return take, torch.Tensor.data_ptr


@cache
def _device(place: Any) -> Device:
    if place.type == "cpu":
        return get_device("cpu")
    if place.type != "cuda":
        raise TypeError(f"a PyTorch tensor on {place} cannot be used; move it to the CPU or to CUDA")
    # The public `current_stream` builds a Python object, which costs as much as our whole launch.
    current = _private("_C._cuda_getCurrentRawStream") or (
        lambda at: torch.cuda.current_stream(at).cuda_stream
    )
    return get_device(f"cuda:{place.index}").with_stream(
        partial(current, place.index), partial(_allocator, place), torch.cuda.OutOfMemoryError
    )


READ_ONLY = "_tensight_read_only"
"""An attribute for tensors that must not be written, because autograd would not see it."""

COMPUTED = "_tensight_computed"
"""An attribute for tensors that need a gradient, and that PyTorch computed while a function was traced."""

_is_wrapper = _private("_C._functorch.is_functorch_wrapped_tensor") or (lambda _: False)
is_autocast_on = _private("_C._is_any_autocast_enabled") or torch.is_autocast_enabled


def is_stand_in(cls: type) -> bool:
    """Whether it is a type of tensor that PyTorch's compiler traces with, which has no memory."""
    return cls.__module__.startswith("torch._subclasses")


def is_transformed(tensor: Any) -> bool:
    """Whether it has a tangent in forward mode, or is inside a transform of `torch.func`."""
    return _is_wrapper(tensor) or (
        forward_ad._current_level >= 0
        and forward_ad._is_fwd_grad_enabled()
        and forward_ad.unpack_dual(tensor).tangent is not None
    )


def needs_gradient(tensor: Any) -> bool:
    return bool(tensor.requires_grad and torch.is_grad_enabled())


def is_being_traced() -> bool:
    """Whether `make_fx` is recording PyTorch's operators, as for `linearize`."""
    return (
        _python_dispatch._is_in_torch_dispatch_mode
        and locks.imported("torch.fx.experimental.proxy_tensor").get_proxy_mode() is not None
    )


def is_special(tensor: Any) -> bool:
    """Whether a call on it must go through PyTorch."""
    is_traced = is_stand_in(type(tensor)) or is_being_traced()
    return needs_gradient(tensor) or is_transformed(tensor) or is_traced or is_autocast_on()


def _held_state(tensor: Any) -> int:
    """Its address, which `tensor.data = other` changes; or -1 if a call would now lose its gradient."""
    return -1 if needs_gradient(tensor) or is_transformed(tensor) else int(tensor.data_ptr())


def _layout(tensor: Any) -> str:
    return repr((tensor.shape, tensor.stride(), tensor.dtype, tensor.device))


def _dtype_of(tensor: Any, operation: str) -> Any:
    dtype = named("bfloat16") if tensor.dtype is torch.bfloat16 else _OURS.get(tensor.dtype)
    if dtype is None:
        raise TypeError(f"{operation}: dtype {tensor.dtype} is not supported")
    return dtype


def _memory_of(tensor: Any, operation: str) -> Array:
    dtype, is_read_only = _dtype_of(tensor, operation), hasattr(tensor, READ_ONLY)
    tensor = tensor.resolve_neg() if tensor.is_neg() else tensor
    buffer, offset = _Storage(_device(tensor.device), tensor), (tensor.data_ptr() & 15) // dtype.itemsize
    return Array(buffer, dtype, tuple(tensor.shape), tensor.stride(), offset, is_read_only)


def described(tensor: Any, operation: str = "compile") -> Array:
    """An `Array` of its layout, whatever it needs. That has no memory if the tensor has none."""
    if not (is_transformed(tensor) or is_stand_in(type(tensor))):
        return _memory_of(tensor, operation)
    shape, strides = (tuple(map(int, sizes)) for sizes in (tensor.shape, tensor.stride()))
    return Array(Buffer(_device(tensor.device), 0), _dtype_of(tensor, operation), shape, strides)


def _entered(trace: Trace, tensor: Any, operation: str) -> Array:
    """A held tensor, in a trace that gives it a gradient. A view such as `weight.T` enters as one of `weight`."""
    base: Any = tensor._base if tensor.grad_fn is not None else None
    is_plain = (
        base is not None and base.is_contiguous() and base.dtype == tensor.dtype and not tensor.is_neg()
    )
    whole = base if is_plain and base.requires_grad else tensor
    if hasattr(whole, COMPUTED) or hasattr(base, COMPUTED):
        raise RuntimeError(
            "compile: the function uses a tensor that PyTorch computed from a parameter, whose gradient would be "
            "lost; pass it as an argument, or compute it with tensight, as in ts.multiply(weight, 2)"
        )
    trace.watch(read := partial(_layout, whole), read())
    if tensor._base is not None:  # a view of a frozen parameter does not lead back to it if that is unfrozen
        trace.watch(partial(getattr, tensor._base, "requires_grad"), tensor._base.requires_grad)
    found: Array = trace.entered(id(whole), whole, described(whole, operation))
    skip = tensor.storage_offset() - whole.storage_offset()
    return found if whole is tensor else found.restrided(tuple(tensor.shape), tensor.stride(), skip)


def wrap(tensor: Any, operation: str) -> Array:
    trace = recording.get()
    if isinstance(trace, Trace) and trace.takes_parameters:
        return _entered(trace, tensor, operation)
    if needs_gradient(tensor) or is_transformed(tensor) or is_stand_in(type(tensor)):
        raise NeedsGradient(
            f"{operation}: this has no gradient, but a tensor requires one; pass tensor.detach(), or call it "
            "under torch.no_grad()"
            if needs_gradient(tensor)
            else f"{operation}: this does not work in forward mode, or under torch.func or torch.export"
        )
    if isinstance(trace, Trace):  # then the function holds it
        trace.watch(partial(_held_state, tensor), _held_state(tensor))
    return _memory_of(tensor, operation)


# The tensors of `torch.func` have no address. Some raise when they are asked for it, and others give 0.
GUARD = Guard(
    "{x}.dtype, {x}.device, {x}_a & 15, host_device()",
    "{x}_a & -16",
    "if {x}.requires_grad and {x}_using[0]() or {x}.is_neg(): return None\n"
    "try: {x}_a = {x}.data_ptr()\n"
    "except RuntimeError: return None\n"
    "if not {x}_a and {x}.numel(): return None",
    (torch.is_grad_enabled, is_autocast_on, forward_ad, _python_dispatch),
    "{x}.stride()",
    once="if {x}_using[2]._current_level >= 0 or {x}_using[3]._is_in_torch_dispatch_mode: return None",
)

AUTOCAST_GUARD = GUARD._replace(once=GUARD.once.replace("if ", "if {x}_using[1]() or ", 1))
"""Asking takes a tenth of a microsecond, so only the operations that follow autocast do."""


def _owner(owner: Any, handle: Any) -> Any:
    return owner


def _view(shape: Shape, strides: Shape, tensor: Any) -> Any:
    return tensor.as_strided(shape, strides)


def result_allocator(result: Buffer) -> Allocator | None:
    """On the CPU, a small result is a tensor from the start, which is quicker than converting a NumPy array."""
    quick = _private("_C._dynamo.guards._empty_strided_cpu")
    if not (quick and result.device.kind == "cpu" and result.owner and 0 < result.nbytes <= SMALL_RESULT):
        return None
    shape, strides, dtype = result.owner
    return partial(quick, shape, strides, getattr(torch, dtype.name)), torch.Tensor.data_ptr


def direct(like: Array) -> Restorer:
    if like.device.kind == "cuda" or result_allocator(like.buffer):
        return _owner
    return host_result(like, _from_numpy if like.dtype.kind == "V" else torch.from_numpy)


def restrider(like: Array) -> Viewer:
    return partial(_view, like.shape, like.strides)


def _from_numpy(host: Any) -> Any:
    """Several times as fast as DLPack."""
    if host.dtype.kind == "V":
        return torch.from_numpy(host.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(host)


def restore(array: Array) -> Any:
    owner = array.buffer.owner
    if not isinstance(owner, torch.Tensor) or _OURS.get(owner.dtype, array.dtype) != array.dtype:
        is_plain = array.device.kind == "cpu" and min(array.strides, default=0) >= 0 and not array.read_only
        return _from_numpy(array.library_view()) if is_plain else torch.from_dlpack(array)
    skip = (array.handle - owner.data_ptr()) // array.dtype.itemsize
    if not skip and owner.shape == array.shape and owner.stride() == array.strides:
        return owner
    if min(array.strides, default=0) < 0:
        return restore(array.copy())
    return owner.as_strided(array.shape, array.strides, owner.storage_offset() + skip if array.size else 0)
