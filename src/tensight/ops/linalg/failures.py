"""Turning the kernels' failure mask, a boolean for each matrix, into a `LinAlgError`.

A long mask is slow to copy from a GPU. So it is first reduced to a short summary, and is itself copied only if the
summary shows a failure.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from tensight import kernel as k
from tensight.array import Array, asarray, empty, launch, limits
from tensight.array.recording import Trace, is_deferred, recording
from tensight.graph import fetched

_SUMMARY_LENGTH = 1024
_LONGEST_FETCHED = 1 << 15  # past this, copying the mask to the host takes longer than a launch


@k.kernel(subgroup=True)
def _summarise_failures(failed: k.Ref, summary: k.Ref, count: k.Value) -> None:
    """Each subgroup writes whether any flag is set in its share of the mask."""
    lane, subgroup = k.position()
    lanes, seen = k.target().lanes, k.var(0, k.i32)
    for at in k.loop(subgroup * lanes + lane, count, _SUMMARY_LENGTH * lanes):
        seen.set(seen | failed[at].to(k.i32))
    anywhere = k.subgroup.max(seen)
    with k.subgroup.once():
        summary[subgroup] = anywhere


def _summary(failed: Array) -> list[Array]:
    """A short array that is all zeros exactly if the mask is; or nothing, if the mask is quick to fetch."""
    if not (failed.device.target.is_gpu and failed.size > _LONGEST_FETCHED and limits.can_bind(failed)):
        return []
    summary = empty((_SUMMARY_LENGTH,), k.i32, failed.device)
    launch(_summarise_failures, _SUMMARY_LENGTH, failed, summary, failed.size)
    return [summary]


def restore_with_mask(results: list[Array], restore: Callable[[Array], Any], raises: bool) -> tuple[Any, ...]:
    """Convert results, the last of which is the failure mask, to the caller's kind of array.

    For an operation that `raises`, the mask is fetched to the host instead. A long mask stays on the device, and its
    fetched summary is appended.
    """
    if not raises:
        return tuple(map(restore, results))
    *on_device, last = *results, *([] if isinstance(recording.get(), Trace) else _summary(results[-1]))
    return *map(restore, on_device), fetched(last)


def _on_host(mask: Any) -> Any:
    return mask if type(mask) is np.ndarray else asarray(mask).__array__()


def raise_if_failed(operation: str, problem: str, *masks: Any, flagged: str = "") -> None:
    """Raise an error that names the first failed matrix. `masks` are the mask and, if it has one, its summary.

    `flagged` names the function that returns the mask instead, if that is not the operation's own `_ex` form.
    """
    if is_deferred(masks[-1]) or not np.count_nonzero(_on_host(masks[-1])):
        return
    failed = _on_host(masks[0])
    indices = np.argwhere(failed).tolist()
    if failed.ndim == 0:
        raise LinAlgError(f"{operation}: the matrix {problem}")
    index = indices[0][0] if failed.ndim == 1 else tuple(indices[0])
    others = f" (and {len(indices) - 1} more)" if indices[1:] else ""
    raise LinAlgError(
        f"{operation}: the matrix at index {index} {problem}{others}; "
        f"{flagged or operation + '_ex'} returns the others and a mask"
    )
