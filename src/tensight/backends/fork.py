"""GPU drivers do not survive `fork`: a child that uses its parent's hangs or fails obscurely."""

import os

from tensight.backends.device import DeviceError


class ForkGuard:
    """Refuses the use of one GPU driver in a process that was forked after its parent had used that driver."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._used = False
        self.inherited = False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forked)

    def _forked(self) -> None:
        self.inherited = self._used

    def check(self) -> None:
        """Call before each use of the driver."""
        if self.inherited:
            raise DeviceError(
                f"{self._name} cannot be used after fork, because the parent process had already used it; "
                'start workers with multiprocessing\'s "spawn" method, or use device="cpu"'
            )
        self._used = True
