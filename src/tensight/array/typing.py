"""The types in public signatures."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from numpy.typing import NDArray


class AnyArray(Protocol):
    """An array of tensight, NumPy, PyTorch, CuPy or JAX, or of another library that exports DLPack."""

    @property
    def shape(self) -> Any: ...

    @property
    def dtype(self) -> Any: ...


HostData: TypeAlias = NDArray[Any] | float | Sequence[Any]
"""A NumPy array, a Python number, or nested lists of numbers. With only these, a result is a NumPy array.

NumPy's arrays match this rather than `ArrayT`, which would give the result their static dtype and rank too.
"""

ArrayLike: TypeAlias = AnyArray | HostData

if TYPE_CHECKING:  # only type checkers need the default, which `typing` lacks before Python 3.13
    from typing_extensions import TypeVar

    ArrayT = TypeVar("ArrayT", bound=AnyArray, default=NDArray[Any])
    """Marks the argument whose kind of array the result has."""
else:
    from typing import TypeVar

    ArrayT = TypeVar("ArrayT", bound=AnyArray)
