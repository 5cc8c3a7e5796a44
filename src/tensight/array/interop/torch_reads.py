"""Noticing the tensors that a traced function uses through PyTorch itself, whose results the trace takes as fixed."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tensight.array.interop.torch_arrays import COMPUTED, is_transformed, needs_gradient
from tensight.array.recording import Trace
from tensight.array.trees import tree_flatten

_READ_VALUES = frozenset(
    ["item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__index__", "__int__"]
)


def _tensors_in(tree: Any) -> list[Any]:
    tree_flatten(tree, torch.is_tensor, found := list[Any]())
    return found


def _address(tensor: Any) -> int:
    return 0 if is_transformed(tensor) else int(tensor.data_ptr())


def _needs_gradient(reference: Callable[[], Any]) -> bool:
    return (tensor := reference()) is not None and needs_gradient(tensor)


def _version(tensor: Any) -> tuple[int, int]:
    """PyTorch counts the changes in place of any tensor that was not made in inference mode."""
    return _address(tensor), 0 if tensor.is_inference() else tensor._version


def _version_if_alive(reference: Callable[[], Any], last: tuple[int, int]) -> tuple[int, int]:
    return last if (tensor := reference()) is None else _version(tensor)


class WatchedReads(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Has the trace watch each tensor that PyTorch computes from or writes into, so that a change traces again."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace, self._has_gradients = trace, torch.is_grad_enabled()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        given = [x for x in _tensors_in((args, options)) if x.layout == torch.strided]
        before = list(map(_version, given))
        result = function(*args, **(options or {}))
        # A view, such as `weight.T`, is read at each call like the tensor itself.
        is_computed = any(not (x._is_view() or _starts_at(x, before)) for x in _tensors_in(result))
        is_read = is_computed or getattr(function, "__name__", "") in _READ_VALUES
        if (
            is_computed and getattr(function, "__name__", "") != "__get__"
        ):  # as `_base` is, which computes nothing
            for x in _tensors_in(result):
                if x.requires_grad:
                    setattr(x, COMPUTED, True)
            # What is computed from one would come to need a gradient too.
            for x in (x for x in given if not (self._has_gradients and x.requires_grad)):
                self._trace.watch(partial(_needs_gradient, weakref.ref(x)), False)
        for tensor, version in zip(given, before, strict=True):
            if is_read or _version(tensor) != version:
                self._trace.watch(partial(_version_if_alive, weakref.ref(tensor), version), version)
            elif _tensors_in(result):
                self._trace.watch(partial(_address, tensor), version[0])
        return result


def _starts_at(tensor: Any, versions: list[tuple[int, int]]) -> bool:
    return tensor.layout == torch.strided and any(_address(tensor) == address for address, _ in versions)
