"""Keeping launches within a device's limits, which in practice only WebGPU has.

A kernel can bind only so many bytes of each array, a submission must end before the system takes the GPU for hung, and
a software adapter ends a thread's loops early. Operations ask these functions, and split their work or refuse it.
"""

from collections.abc import Callable

from tensight import symbolic
from tensight.array.core import Array
from tensight.backends import Device

_NO_LIMIT = 1 << 62


def can_bind(*arrays: Array | None) -> bool:
    """Whether a kernel can take each of these arrays as it is laid out."""
    return all(x is None or x.span_bytes <= x.device.binding_limit for x in arrays)


def fits_launch(device: Device, *, nbytes: int = 0, work: int = 0) -> bool:
    """Whether one launch may reach so many bytes of an array, and do so many multiply-adds."""
    return nbytes <= device.binding_limit and work <= device.launch_limit


def most_per_launch(device: Device, *, nbytes: int = 0, work: int = 0, iterations: int = 0) -> int:
    """How many units one launch can take, and at least one.

    Each unit costs `nbytes` of its largest array, `work` multiply-adds, and `iterations` of one thread's loops.
    """
    costs = (device.binding_limit, nbytes), (device.launch_limit, work), (device.loop_limit, iterations)
    mosts = [limit // cost for limit, cost in costs if cost and limit < _NO_LIMIT]
    return symbolic.max(1, symbolic.min(_NO_LIMIT, *mosts))


def check_iterations(device: Device, iterations: int, subject: Callable[[], str], advice: str = "") -> None:
    """Refuse work in which one thread would loop for longer than the device lets it.

    `subject` names the work. It is a function because printing a symbolic size pins it.
    """
    if iterations > device.loop_limit:
        raise ValueError(
            f"{subject()} is past the {device.loop_limit:,} loop iterations that {device} allows{advice}"
        )
