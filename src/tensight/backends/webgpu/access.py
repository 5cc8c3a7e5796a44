"""One thread's turn with a WebGPU device, and what becomes of wgpu's errors in it."""

import threading

import wgpu

from tensight.backends.device import DeviceError
from tensight.backends.fork import ForkGuard

fork_guard = ForkGuard("WebGPU")


class Access:
    """A block around each use of a device.

    wgpu only logs that a device was lost, and then fails in whichever call comes next. Any failure may have
    dropped work that was queued, so after a loss nothing more is done.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.RLock()
        self._loss = ""

    def __enter__(self) -> None:
        fork_guard.check()
        if self._loss:
            raise DeviceError(self._loss)
        self._lock.acquire()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._lock.release()
        if error is None:
            return
        if is_loss(error):
            self._loss = f"{self._name} was lost, and its arrays with it; restart the program"
            raise DeviceError(self._loss) from error
        if isinstance(error, wgpu.GPUError):
            raise DeviceError(f"{self._name} failed: {error}") from error


class FailedRead(Exception):
    """Nothing but a lost device keeps a buffer of our own from being mapped."""


def is_loss(error: BaseException) -> bool:
    return isinstance(error, FailedRead) or (isinstance(error, wgpu.GPUError) and "is lost" in str(error))
