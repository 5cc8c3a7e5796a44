"""Weights that stay on a device from call to call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from numpy.typing import NDArray

from tensight.array import Array, from_host
from tensight.array.launching import recording
from tensight.backends import Device
from tensight.kernel import DType

Made = TypeVar("Made")


@contextmanager
def unrecorded() -> Iterator[None]:
    """Launches in the block run now and once, even while a recording is being made."""
    token = recording.set(None)
    try:
        yield
    finally:
        recording.reset(token)


def prepared(kept: dict[Any, Made], key: Any, device: Device, make: Callable[[], Made]) -> Made:
    """`kept[key]`, made on first use: outside any recording, and finished, since any stream may read it."""
    if key not in kept:
        with unrecorded():
            made = make()
        device.synchronize()
        kept.setdefault(key, made)
    return kept[key]


class Constant:
    """A host array that is uploaded once for each device and dtype."""

    def __init__(self, host: NDArray[Any]) -> None:
        self.host = host
        self._copies: dict[tuple[Device, DType], Array] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Constant, (self.host,)

    def on(self, device: Device, dtype: DType) -> Array:
        device = device.physical

        def upload() -> Array:
            return from_host(self.host.astype(dtype, order="C", copy=False), device)

        return prepared(self._copies, (device, dtype), device, upload)

    def like(self, x: Array) -> Array:
        return self.on(x.device, x.dtype)
