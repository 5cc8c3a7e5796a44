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


def _any_special(items: Any) -> bool:
    is_data = len(items) > _LONGEST and isinstance(items[0], int | float)
    for x in () if is_data else items:  # noqa: SIM110 (a generator would double the cost of this, at every call)
        if (test := _test_for(type(x))) is not None and test(x):
            return True
    return False


def _find_test(cls: type) -> Callable[[Any], bool] | None:
    if issubclass(cls, dict):
        return lambda x: _any_special(tuple(x.values()))
    if issubclass(cls, tuple | list):
        return _any_special
    is_tensor = issubclass(cls, getattr(sys.modules.get("torch"), "Tensor", ()))
    return _module("tensight.array.interop.torch_arrays").is_special if is_tensor else None


_test_for: Callable[[type], Callable[[Any], bool] | None] = functools.cache(_find_test)


def needs_torch(args: tuple[Any, ...], options: dict[str, Any]) -> bool:
    """Whether an argument is a tensor whose memory is not all that counts, as when it requires a gradient."""
    return "torch" in sys.modules and _any_special((*args, *options.values()) if options else args)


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
