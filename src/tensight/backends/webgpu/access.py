"""Exclusive use of a WebGPU device, with interrupts deferred and wgpu's errors turned into `DeviceError`."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import wgpu

from tensight.backends.device import DeviceError
from tensight.backends.fork import ForkGuard
from tensight.backends.interrupts import uninterrupted

Result = TypeVar("Result")
fork_guard = ForkGuard("WebGPU")


class ExclusiveAccess:
    """The lock of one device. Every call into wgpu goes through `run`.

    Dispatches of calls that have already returned may still be waiting in the queue, and wgpu's own Python holds
    locks and half-built commands. An exception at an arbitrary line would drop them, so interrupts wait.

    wgpu only logs that a device was lost, and then fails in whichever call comes next. Any failure may have
    dropped work that was queued, so after a loss nothing more is done.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.RLock()
        self._lost_message = ""
        self._depth = 0

    @property
    def is_usable(self) -> bool:
        return not (self._lost_message or fork_guard.inherited)

    @property
    def is_nested(self) -> bool:
        """Inside `run`: whether it began inside another `run` on this thread, as one from a finalizer can."""
        return self._depth > 1

    def run(self, action: Callable[..., Result], *args: Any) -> Result:
        fork_guard.check()
        if self._lost_message:
            raise DeviceError(self._lost_message)
        result: Result = uninterrupted(self._locked, action, args)
        return result

    def _locked(self, action: Callable[..., Result], args: tuple[Any, ...]) -> Result:
        with self._lock:
            self._depth += 1
            try:
                return action(*args)
            except (wgpu.GPUError, FailedRead) as error:
                if not is_device_lost(error):
                    raise DeviceError(f"{self._name} failed: {error}") from error
                self._lost_message = f"{self._name} was lost, and its arrays with it; restart the program"
                raise DeviceError(self._lost_message) from error
            finally:
                self._depth -= 1


class FailedRead(Exception):
    """A staging buffer could not be mapped. That happens only when the device is lost."""


def is_device_lost(error: BaseException) -> bool:
    return isinstance(error, FailedRead) or (isinstance(error, wgpu.GPUError) and "is lost" in str(error))
