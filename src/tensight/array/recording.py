"""What happens to an operation that is called: it runs at once, has its launches recorded, or joins a graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from numpy.typing import NDArray

from tensight.backends import Device, Step
from tensight.kernel import DType


class NotRecordable(RuntimeError):
    """A function needs an array's values, but it is only being recorded or traced."""

    def __init__(self, *message: str) -> None:
        super().__init__(
            *message
            or [
                "an array's values cannot be read on the host while its launches are being recorded, as they are "
                "in ts.compile; return the array, or use a form that does not wait, such as "
                'ts.take(mode="clip") for indexing, ts.where for a mask, match_padded or inv_ex; '
                "a result whose size depends on the values, as those of unique, nonzero and bincount do, must be "
                "made outside"
            ]
        )


class NeedsGradient(RuntimeError):
    """A PyTorch tensor that requires a gradient was about to be used as plain memory."""


class Recording:
    """Collects launches. If it `is_dry`, it drops them uncompiled, and only the results' shapes are of use."""

    def __init__(self, device: Device, is_dry: bool = False) -> None:
        self.device, self.is_dry = device, is_dry
        self.steps: list[Step] = []
        self.names: list[str] = []
        """Each step's kernel or library function."""


class Trace(ABC):
    """Collects primitives. The graph layer implements it; arrays need only these parts of it."""

    device: Device
    takes_parameters = False
    """Whether the tensors that the function holds may need gradients. If so, they must be `entered`."""

    def entered(self, key: Hashable, source: Any, array: Any) -> Any:
        """What stands for a held tensor, whose layout `array` has."""
        raise NotImplementedError

    @abstractmethod
    def constant(self, host: NDArray[Any], device: Device, dtype: DType | None = None) -> Any:
        """An `Array` that stands for the values that a NumPy array has now."""

    def moved(self, array: Any, device: Device) -> Any:
        """An `Array` that stands for `array` on another device."""
        raise NotRecordable

    def watch(self, read: Callable[[], Any], value: Any) -> None:  # noqa: B027 (a pass's trace has no state to watch)
        """The function must be traced again once `read()` no longer gives this value."""

    def evaluated(self, array: Any) -> Any:
        """A real array with the values of a traced one."""
        raise NotRecordable

    def defers(self, flags: Any) -> bool:
        """Whether the trace takes over the check that none of these flags is set, so that none need be read now."""
        return False

    def can_replace(self, array: Any) -> bool:
        """Whether it is the whole of an array that the traced function made."""
        return False

    def replace(self, array: Any, value: Any) -> None:
        """From now on, `array` and all views of it read the memory of `value`, which has its layout."""
        raise NotImplementedError


recording: ContextVar[Recording | Trace | None] = ContextVar("recording", default=None)

host_device: ContextVar[Device | None] = ContextVar("host_device", default=None)
"""Where `ts.on` has host arrays computed."""


def is_deferred(flags: Any) -> bool:
    """See `Trace.defers`."""
    return (context := recording.get()) is not None and isinstance(context, Trace) and context.defers(flags)


@contextmanager
def recording_into(context: Recording | Trace | None) -> Iterator[None]:
    """With None, operations in the block run now and once, even while a function is being traced."""
    token = recording.set(context)
    try:
        yield
    finally:
        recording.reset(token)
