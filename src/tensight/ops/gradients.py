"""Lets an operation carry gradients for PyTorch tensors, without importing PyTorch for anyone else."""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from tensight.array.recording import recording

Backward = Callable[[Any, Sequence[Any], Sequence[bool]], Sequence[Any]]
"""(gradient of the result, the inputs, which of them need one) -> a gradient or None for each input."""


def needs_gradient(*inputs: Any) -> bool:
    """Whether PyTorch is recording gradients, and one of the inputs is a tensor that requires them.

    Under `compile` no gradient could be carried, so this is false, and the operation then refuses the tensor.
    """
    for x in inputs:
        if getattr(x, "requires_grad", False) and sys.modules.get("torch") and recording.get() is None:
            return bool(sys.modules["torch"].is_grad_enabled())
    return False


@cache
def _autograd_function() -> Any:
    import torch

    class Operation(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, forward: Callable[..., Any], backward: Backward, *inputs: Any) -> Any:
            context.rule = backward
            context.others = [None if torch.is_tensor(x) else x for x in inputs]
            context.save_for_backward(*(x if torch.is_tensor(x) else None for x in inputs))
            result = forward(*inputs)
            if isinstance(result, tuple):
                context.mark_non_differentiable(*result[1:])
            return result

        @staticmethod
        @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
        def backward(context: Any, gradient: Any, *others: Any) -> Any:
            inputs = [
                b if a is None else a for a, b in zip(context.saved_tensors, context.others, strict=True)
            ]
            return None, None, *context.rule(gradient, inputs, context.needs_input_grad[2:])

    return Operation


def with_gradient(forward: Callable[..., Any], backward: Backward, *inputs: Any) -> Any:
    """`forward(*inputs)`, entered in PyTorch's graph. Of a tuple of results, only the first has a gradient.

    Both functions run with grad mode off, so they can call the public operations on the tensors.
    """
    return _autograd_function().apply(forward, backward, *inputs)
