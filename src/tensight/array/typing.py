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


Numbers: TypeAlias = float | Sequence[Any]
"""A Python number, or nested lists of them. Where no array is given beside them, the result is NumPy's."""

ArrayLike: TypeAlias = AnyArray | Numbers

if TYPE_CHECKING:  # only type checkers need the default, which `typing` lacks before Python 3.13
    from typing_extensions import TypeVar

    ArrayT = TypeVar("ArrayT", bound=AnyArray, default=NDArray[Any])
    """Marks the argument whose kind of array the result has."""
else:
    from typing import TypeVar

    ArrayT = TypeVar("ArrayT", bound=AnyArray)
