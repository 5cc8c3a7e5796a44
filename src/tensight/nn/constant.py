"""Weights that stay on a device from call to call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numpy.typing import NDArray

from tensight.array import Array, from_host
from tensight.array.launching import recording
from tensight.backends import Device
from tensight.kernel import DType


@contextmanager
def unrecorded() -> Iterator[None]:
    """Launches in the block run now and once, even while a recording is being made."""
    token = recording.set(None)
    try:
        yield
    finally:
        recording.reset(token)


class Constant:
    """A host array that is uploaded once for each device and dtype."""

    def __init__(self, host: NDArray[Any]) -> None:
        self.host = host
        self._copies: dict[tuple[Device, DType], Array] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Constant, (self.host,)

    def on(self, device: Device, dtype: DType) -> Array:
        device = device.physical
        if (device, dtype) not in self._copies:
            array = from_host(self.host.astype(dtype, order="C", copy=False), device)
            device.synchronize()  # it may be read on any stream
            self._copies.setdefault((device, dtype), array)
        return self._copies[device, dtype]

    def like(self, x: Array) -> Array:
        return self.on(x.device, x.dtype)
