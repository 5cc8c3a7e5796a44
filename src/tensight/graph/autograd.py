"""Hands a call to PyTorch's autograd, transforms or compiler if its tensors need that, without importing PyTorch."""

import functools
import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

from tensight import locks
from tensight.array.recording import NeedsGradient, recording

Function = TypeVar("Function", bound=Callable[..., Any])

functions: weakref.WeakValueDictionary[int, Callable[..., Any]] = weakref.WeakValueDictionary()
"""By a number, which unlike a function can be an argument in PyTorch's graphs."""
_numbers, _module = itertools.count(), functools.cache(locks.imported)
_LONGEST = 64  # items; a longer list that starts with a number is data


def _has_special(items: Any, tensor_type: type) -> bool:
    for x in items:
        if isinstance(x, tensor_type):
            if _module("tensight.array.interop.torch_arrays").is_special(x):
                return True
        elif isinstance(x, dict):
            if _has_special(x.values(), tensor_type):
                return True
        elif isinstance(x, tuple | list):
            is_data = len(x) > _LONGEST and isinstance(x[0], int | float)
            if not is_data and _has_special(x, tensor_type):
                return True
    return False


def needs_torch(args: tuple[Any, ...], options: dict[str, Any]) -> bool:
    """Whether an argument is a tensor whose memory is not all that counts, as when it requires a gradient."""
    tensor_type = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor_type is not None and _has_special((*args, *options.values()), tensor_type)


def is_grad_enabled() -> bool:
    return bool(sys.modules["torch"].is_grad_enabled())


def through_torch(
    function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any], is_users: bool
) -> Any:
    """A function that `is_users` may hold tensors, which then get gradients too."""
    return _module("tensight.autodiff.torch_autograd").call(function, args, options, is_users)


def kept_with(function: Callable[..., Any], name: str, make: Callable[[], Any]) -> Any:
    """Something that is made once for each function, and lives as long as that does."""
    owner, kept = vars(function).get("_kept", (None, None))
    if owner != id(function):  # `functools.wraps` copies a function's attributes to its wrapper
        vars(function)["_kept"] = id(function), (kept := {})
    return kept[name] if name in kept else kept.setdefault(name, make())


def make_traceable(function: Callable[..., Any]) -> None:
    """Tell `torch.compile` to put a call of the function in its graph, and not to look inside."""
    functions[number := next(_numbers)] = function

    def traced(*args: Any, **options: Any) -> Any:
        from tensight.autodiff import torch_library

        return torch_library.in_dynamo(number, args, options)

    vars(function)["_torchdynamo_inline"] = traced


def differentiable(function: Function, is_users: bool = False) -> Function:
    """Let a plain function of other operations carry PyTorch's gradients, as each `operation` does."""
    holds_parameters = False

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        nonlocal holds_parameters
        if recording.get() is not None:
            return function(*args, **options)
        if not (needs_torch(args, options) or (holds_parameters and is_grad_enabled())):
            try:
                return function(*args, **options)
            except NeedsGradient:
                if not is_users:
                    raise
                holds_parameters = True
        return through_torch(call, args, options, is_users)

    make_traceable(call)
    return cast(Function, call)
