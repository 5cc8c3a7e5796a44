"""Nearest neighbours and mutual matches by PyTorch."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from benchmarks.timing import device_wait

torch.set_float32_matmul_precision("highest")  # No TF32.


def match_call(
    a: np.ndarray, b: np.ndarray, ratio: float | None, device: str, *, compiled: bool, transfers: bool
) -> Callable[[], Tensor]:
    candidates = _compiled_candidates() if compiled else _eager_candidates
    upload = _uploader(a, b, device, transfers)

    @torch.inference_mode()
    def call() -> Tensor:
        pairs, keep = candidates(*upload(), ratio)
        kept = pairs[keep].cpu() if transfers else pairs[keep]
        device_wait(device)()
        return kept

    return call


def eager_match(a: Tensor, b: Tensor, ratio: float | None) -> Tensor:
    pairs, keep = _eager_candidates(a, b, ratio)
    return pairs[keep]


def nearest_call(a: np.ndarray, b: np.ndarray, k: int, device: str) -> Callable[[], tuple[Tensor, Tensor]]:
    upload = _uploader(a, b, device, transfers=False)

    @torch.inference_mode()
    def call() -> tuple[Tensor, Tensor]:
        squared, indices = _smallest(_squared_distances(*upload()), k)
        distances = squared.sqrt_()
        device_wait(device)()
        return distances, indices

    return call


def _uploader(a: np.ndarray, b: np.ndarray, device: str, transfers: bool) -> Callable[[], list[Tensor]]:
    def upload() -> list[Tensor]:
        return [torch.from_numpy(x).to(device) for x in (a, b)]

    return upload if transfers else cache(upload)


def _squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """The norms ride in the matmul as extra columns, which saves two passes over the matrix."""
    if not a.is_floating_point():
        a, b = a.float(), b.float()
    left, right = (x.new_zeros(len(x), 8) for x in (a, b))  # Eight columns keep the rows aligned.
    left[:, 0], left[:, 1] = a.square().sum(1), 1
    right[:, 0], right[:, 1] = 1, b.square().sum(1)
    return torch.cat([-2 * a, left], 1) @ torch.cat([b, right], 1).T


def _smallest(squared: Tensor, k: int) -> tuple[Tensor, Tensor]:
    if k != 2 or squared.is_cpu:
        return squared.topk(k, largest=False)
    # On a GPU, topk makes several passes over the matrix.
    first, nearest = squared.min(1, keepdim=True)
    second, runner_up = squared.scatter_(1, nearest, torch.inf).min(1, keepdim=True)
    return torch.cat([first, second], 1), torch.cat([nearest, runner_up], 1)


def _eager_candidates(a: Tensor, b: Tensor, ratio: float | None) -> tuple[Tensor, Tensor]:
    squared = _squared_distances(a, b)
    first, nearest = squared.min(1)
    keep = squared.amin(0)[nearest] == first  # Cheaper than argmin, and the same unless queries tie.
    if ratio is not None:
        keep &= first < ratio**2 * squared.scatter_(1, nearest[:, None], torch.inf).amin(1)
    return torch.stack([torch.arange(len(a), device=a.device), nearest], 1), keep


def _fusable_candidates(a: Tensor, b: Tensor, ratio: float | None) -> tuple[Tensor, Tensor]:
    """Nothing is written in place, so that the compiler folds the norms and the mask into the reductions."""
    squared = a.float().square().sum(1, keepdim=True) + b.float().square().sum(1) - 2 * (a @ b.T).float()
    first, nearest = squared.min(1)
    keep = squared.amin(0)[nearest] == first
    if ratio is not None:
        is_nearest = torch.arange(len(b), device=a.device) == nearest[:, None]
        keep = keep & (first < ratio**2 * squared.masked_fill(is_nearest, torch.inf).amin(1))
    return torch.stack([torch.arange(len(a), device=a.device), nearest], 1), keep


@cache
def _compiled_candidates() -> Callable[[Tensor, Tensor, float | None], tuple[Tensor, Tensor]]:
    return torch.compile(_fusable_candidates, fullgraph=True, dynamic=False)
