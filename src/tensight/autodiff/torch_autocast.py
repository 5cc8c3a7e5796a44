"""Under `torch.autocast`, an operation gets the dtypes that PyTorch's matching one would."""

from collections.abc import Callable
from typing import Any

import torch

from tensight.array.interop.autocast import NARROWED, WIDENED
from tensight.array.trees import tree_map


def call(function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """A compiled function runs in the dtypes that it is given."""
    name = function.__name__ if function.__module__.startswith("tensight.") else ""

    def cast(x: Any) -> Any:
        kind = x.device.type
        if not (x.is_floating_point() and x.dtype != torch.float64 and torch.is_autocast_enabled(kind)):
            return x
        return (
            x.to(torch.get_autocast_dtype(kind))
            if name in NARROWED
            else x.float()
            if name in WIDENED.get(kind, ())
            else x
        )

    args, options = tree_map(cast, torch.is_tensor, (args, options))
    with torch._C._DisableAutocast():
        return function(*args, **options)
