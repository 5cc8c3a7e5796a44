"""Under `torch.autocast`, an operation gets the dtypes that PyTorch's matching one would."""

from collections.abc import Callable
from typing import Any

import torch

from tensight.array.interop.autocast import NARROWED, PROMOTED, WIDENED
from tensight.array.trees import tree_flatten, tree_unflatten


def call(function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """A compiled function runs in the dtypes that it is given."""
    name = function.__name__ if function.__module__.startswith("tensight.") else ""
    treedef = tree_flatten((args, options), torch.is_tensor, tensors := list[Any]())

    def cast(x: Any) -> Any:
        kind = x.device.type
        if not (x.is_floating_point() and x.dtype != torch.float64 and torch.is_autocast_enabled(kind)):
            return x
        if name in NARROWED:
            return x.to(torch.get_autocast_dtype(kind))
        is_promoted = name in PROMOTED.get(kind, ()) and any(y.dtype == torch.float32 for y in tensors)
        return x.float() if is_promoted or name in WIDENED.get(kind, ()) else x

    args, options = tree_unflatten(treedef, map(cast, tensors))
    with torch._C._DisableAutocast():
        return function(*args, **options)
