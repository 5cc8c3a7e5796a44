"""The choice between exact and fast float32 products. It is part of the key of every plan."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

import numpy as np

from tensight.backends.device import Device

is_fast: ContextVar[bool] = ContextVar("is_fast", default=False)


@contextmanager
def precision(mode: Literal["exact", "fast"]) -> Iterator[None]:
    """Within the block, choose how float32 convolutions, matrix products and attention are multiplied.

    Args:
        mode: "exact", the default, keeps float32's accuracy. "fast" lets tensor cores round the operands to 11 bits,
            as TF32 does, and keeps float32's range and sums. It is exact on a device without tensor cores.

    Returns:
        A context manager. It holds for the thread or the task that enters it.

    >>> with ts.precision("fast"):
    ...     ts.matmul(np.float32([[1, 2]]), np.float32([[3], [4]]))
    array([[11.]], dtype=float32)
    """
    if mode not in ("exact", "fast"):
        raise ValueError(f'precision: mode must be "exact" or "fast", not {mode!r}')
    token = is_fast.set(mode == "fast")
    try:
        yield
    finally:
        is_fast.reset(token)


def may_round(device: Device, *dtypes: np.dtype[np.generic]) -> Literal[True] | None:
    """Whether a product of these dtypes may round its operands now; as `Epilogue.is_fast` takes it."""
    return (is_fast.get() and bool(device.tensor_cores) and all(x == np.float32 for x in dtypes)) or None
