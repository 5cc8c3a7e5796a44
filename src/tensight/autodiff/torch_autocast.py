"""Under `torch.autocast`, an operation gets the dtypes that PyTorch's matching one would."""

from collections.abc import Callable
from typing import Any

import torch

from tensight.array.trees import tree_map

_NARROWED = frozenset(["attention", "conv2d", "conv_transpose2d", "einsum", "matmul", "multi_head_attention"])
_WIDENED = {
    "cuda": frozenset(
        """arccos arcsin cosh cumprod cumsum exp expm1 grid_sample layer_norm log log10 log1p log2 norm normalize power
        prod reciprocal resize sinh softmax sum tan vector_norm""".split()  # noqa: SIM905
    ),
    "cpu": frozenset(
        """avg_pool3d cholesky cond eigh eigvalsh grid_sample inv lstsq matrix_rank max_pool3d nanquantile pinv prod qr
        quantile solve svd svdvals trace""".split()  # noqa: SIM905
    ),
}


def call(function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """A compiled function runs in the dtypes that it is given."""
    name = function.__name__ if function.__module__.startswith("tensight.") else ""

    def cast(x: Any) -> Any:
        kind = x.device.type
        if not (x.is_floating_point() and x.dtype != torch.float64 and torch.is_autocast_enabled(kind)):
            return x
        return (
            x.to(torch.get_autocast_dtype(kind))
            if name in _NARROWED
            else x.float()
            if name in _WIDENED.get(kind, ())
            else x
        )

    args, options = tree_map(cast, torch.is_tensor, (args, options))
    with torch._C._DisableAutocast():
        return function(*args, **options)
