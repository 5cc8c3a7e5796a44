"""Splits a convolution into launches that keep within a device's limits, which in practice only WebGPU has."""

from collections.abc import Callable, Iterator

import numpy as np

from tensight import symbolic
from tensight.algorithms.copy import copy_into
from tensight.array import Array, empty, limits
from tensight.ops.conv.problem import ConvProblem


def run_in_pieces(run: Callable[..., None], whole: ConvProblem, weights: tuple[Array, ...]) -> None:
    """Call a method's `run` on each piece, through compact copies of any arrays that a kernel cannot bind."""
    for problem in _pieces(whole):
        bound = problem.writing_to(_bindable(problem.out))._replace(x=_bindable(problem.x))
        if bound.x is not problem.x:
            copy_into(bound.x, problem.x)
        run(bound, *weights)
        if bound.out is not problem.out:
            copy_into(problem.out, bound.out)


def _bindable(images: Array) -> Array:
    """`images`, or an empty contiguous array of its shape if it spans more memory than a launch can bind."""
    return images if limits.can_bind(images) else empty(images.shape, images.dtype, images.device)


def _pieces(problem: ConvProblem) -> Iterator[ConvProblem]:
    """Halve the batch, and then the result's rows, until each piece is small enough for one launch."""
    x, out, device = problem.x, problem.out, problem.x.device
    fits = limits.fits_launch(device, nbytes=symbolic.max(x.nbytes, out.nbytes), work=problem.work)
    if not (fits and limits.can_bind(x, out)) and x.shape[0] > 1:
        for half in (slice(x.shape[0] // 2), slice(x.shape[0] // 2, None)):
            yield from _pieces(problem.sliced(half)._replace(x=x[half]))
    elif fits or out.shape[2] == 1:
        yield problem
    else:
        middle, pool_size = out.shape[2] // 2, problem.epilogue.pool_size
        for first, end in ((0, middle), (middle, out.shape[2])):
            top = first * pool_size * problem.stencil.stride[0] - problem.top
            # A band that lies wholly in the padding keeps a row of x, which it does not read.
            start = min(max(top, 0), x.shape[2] - 1)
            stop = max(top + problem.stencil.extent(0, (end - first) * pool_size), start + 1)
            yield from _pieces(
                problem.sliced(np.s_[:, :, first:end])._replace(x=x[:, :, start:stop], top=start - top)
            )
