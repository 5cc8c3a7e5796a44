"""What the language's functions know about the kernel that is being traced."""

from contextvars import ContextVar
from typing import NamedTuple

from tensight import kernel as k
from tensight.language.bounds import BoundsCheck


class Scope(NamedTuple):
    lacking: tuple[k.DType, ...]
    """The 64-bit types that the device does not have."""
    place: tuple[k.Value, ...]
    """The thread's place in the grid."""
    float_type: k.DType
    """That of Python's floats, and of a quotient of integers."""
    bounds: BoundsCheck | None


active: ContextVar[Scope | None] = ContextVar("active", default=None)


def scope() -> Scope:
    if (found := active.get()) is None:
        raise RuntimeError(
            "tensight.language's functions work only inside a function decorated with its kernel"
        )
    return found
