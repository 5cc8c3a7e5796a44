"""NumPy's `array` and the array API standard's `from_dlpack`, which are forms of `asarray`."""

import numpy as np
from numpy.typing import DTypeLike

from tensight.array.core import Array
from tensight.array.docstrings import as_in_numpy
from tensight.array.interop.kinds import asarray, default_device
from tensight.array.typing import AnyArray, ArrayLike
from tensight.backends import Device


@as_in_numpy
def array(
    x: ArrayLike, dtype: DTypeLike | None = None, *, copy: bool | None = True, ndmin: int = 0,
    device: str | Device | None = None,
) -> Array:  # fmt: skip
    """`asarray`, which by default copies, and puts host data on the device of `ts.on`.

    >>> ts.array([1, 2]).tolist()
    [1, 2]
    """
    is_host_data = isinstance(x, np.ndarray) or not hasattr(x, "device")
    result = asarray(x, dtype, device or (default_device() if is_host_data else None), copy=copy)
    return result[(None,) * (ndmin - result.ndim)]


@as_in_numpy
def from_dlpack(x: AnyArray, /, *, device: str | Device | None = None, copy: bool | None = None) -> Array:
    """`asarray`, by the array API standard's name for taking another library's array.

    >>> ts.from_dlpack(np.arange(2)).tolist()
    [0, 1]
    """
    return asarray(x, device=device, copy=copy)
