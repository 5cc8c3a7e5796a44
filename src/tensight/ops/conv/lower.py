"""Convolution's primitives.

`conv2d` calls `convolution`, which packs its weights at every call. `ts.compile` replaces it with `convolve_layers`.
That gives the packing a node of its own, `pack_weights`, which is folded if the weights are constant, and it runs
consecutive layers as one node, `convolve`.
"""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from types import ModuleType
from typing import NamedTuple

from tensight import kernel as k
from tensight.algorithms.copy import copy
from tensight.algorithms.dry_runs import wants_only_shapes
from tensight.algorithms.epilogue import Epilogue
from tensight.algorithms.windows import ImageShape, Window, as_images
from tensight.array import Array, empty
from tensight.graph import primitive
from tensight.ops.conv.choice import Method, choose
from tensight.ops.conv.kernels import (
    any_direct,
    cpu_depthwise,
    cpu_patches,
    cpu_pointwise,
    cpu_winograd,
    cuda_in_place,
    cuda_tensor,
    gpu_small,
    gpu_tiled,
)
from tensight.ops.conv.problem import ConvEpilogue, ConvProblem, Stencil, is_interleaved
from tensight.ops.conv.splitting import run_in_pieces

_METHODS: dict[Method, ModuleType] = {
    "direct": any_direct, "patches": cpu_patches, "pointwise": cpu_pointwise, "winograd": cpu_winograd,
    "small": gpu_small, "tiled": gpu_tiled, "tensor": cuda_tensor, "tensor_fast": cuda_tensor,
    "depthwise": cpu_depthwise, "in_place": cuda_in_place, "in_place_fast": cuda_in_place,
    "in_place_rounding": cuda_in_place,
}  # fmt: skip


class PackedFilters(NamedTuple):
    """A layer's weights and bias, packed for one method."""

    method: Method
    dtype: k.DType
    """The result's dtype."""
    outputs: int
    groups: int
    weights: tuple[Array, ...]
    bias: Array | None


class Convolution(NamedTuple):
    """A layer that is ready for `convolve`: everything but its input."""

    filters: PackedFilters
    window: Window
    epilogue: ConvEpilogue
    residual: Array | None = None
    """Laid out and aligned as the result."""


class ConvLayer(NamedTuple):
    """A `Convolution` before its method is chosen and its weights are packed."""

    weight: Array
    epilogue: Epilogue
    window: Window
    groups: int
    dtype: k.DType
    is_constant: bool
    """Whether the weights are packed only once, however often the layer runs."""


@primitive
def pack_weights(weight: Array, method: Method, dtype: k.DType, groups: int) -> tuple[Array, ...]:
    if method == "in_place_fast":
        return cuda_in_place.pack(weight, dtype, groups, is_fast=True)
    packed: tuple[Array, ...] = _METHODS[method].pack(weight, dtype, groups)
    return packed


def pack(weight: Array, bias: Array | None, method: Method, dtype: k.DType, groups: int) -> PackedFilters:
    """Pack weights of shape (outputs, channels of a group, height, width), for any number of `convolve`s."""
    if bias is not None and not (bias.is_contiguous and bias.dtype in (dtype, k.register_type(dtype))):
        bias = copy(bias, k.register_type(dtype))
    return PackedFilters(
        method, dtype, weight.shape[0], groups, pack_weights(weight, method, dtype, groups), bias
    )


def _result_shape(images: ImageShape, window: Window, outputs: int, epilogue: ConvEpilogue) -> ImageShape:
    """The shape of a layer's result, after any pooling."""
    lengths = tuple(axis.outputs // epilogue.pool_size for axis in window.over("conv2d", images.lengths))
    return images._replace(channels=outputs, lengths=lengths)


@primitive
def convolve(x: Array, layout: str, *layers: Convolution) -> Array:
    """Run layers one after the other. It does not check their shapes. The result has the layout of `x`."""
    images = as_images("conv2d", x.shape, 2, layout)
    source = images.view(x)
    if not is_interleaved(source) and source.strides[3] != 1:
        source = images.view(copy(x))  # the kernels need either channels or columns to be neighbours
    problems = []
    for filters, window, epilogue, residual in layers:
        top, left = (axis.before for axis in window.over("conv2d", images.lengths))
        images = _result_shape(images, window, filters.outputs, epilogue)
        x = empty(images.shape, filters.dtype, x.device)
        out, stencil = images.view(x), Stencil(*window[:3])
        residual = None if residual is None else residual.restrided(out.shape, out.strides)
        problem = ConvProblem(
            out, source, filters.bias, stencil, top, left, filters.groups, epilogue, residual
        )
        source = out
        if x.size and not wants_only_shapes():
            problems.append((problem, filters))
    for method, consecutive in groupby(problems, lambda pair: pair[1].method):
        with_weights = [(problem, filters.weights) for problem, filters in consecutive]
        if _METHODS[method] is cuda_tensor:
            cuda_tensor.run_layers(with_weights, is_fast=method == "tensor_fast")
        else:
            run = _METHODS[method].run
            if method in ("in_place_fast", "in_place_rounding"):
                run = partial(run, is_fast=True, rounds_weights=method == "in_place_rounding")
            for problem, weights in with_weights:
                run_in_pieces(run, problem, weights)
    return x


def convolve_layers(x: Array, layout: str, layers: Sequence[ConvLayer]) -> Array:
    """Choose a method for each of some consecutive layers, pack its weights, and run them all."""
    epilogues = [ConvEpilogue(e.activation, e.pool is not None, e.last_activation) for _, e, *_ in layers]
    images = [as_images("conv2d", x.shape, 2, layout)]
    for layer, epilogue in zip(layers, epilogues, strict=True):
        images.append(_result_shape(images[-1], layer.window, layer.weight.shape[0], epilogue))
    planned: list[Convolution] = []
    # From the last layer back, since a layer's best method depends on that of the next.
    for layer, epilogue, source in reversed(list(zip(layers, epilogues, images, strict=False))):
        weight, given, window, groups, dtype, is_constant = layer
        following = planned[0].filters.method if planned and given.residual is None else None
        method = choose(
            x.device,
            dtype,
            source,
            window,
            weight.shape[0],
            groups,
            epilogue,
            following,
            is_constant=is_constant,
            is_fast=bool(given.is_fast),
        )
        filters = pack(weight, given.bias, method, dtype, groups)
        planned.insert(0, Convolution(filters, window, epilogue, given.residual))
    return convolve(x, layout, *planned)


@primitive
def convolution(
    x: Array, weight: Array, epilogue: Epilogue, *, window: Window, groups: int, layout: str, dtype: k.DType
) -> Array:
    """One layer, as `conv2d` puts it in a graph. The passes of `ts.compile` add to its epilogue."""
    if wants_only_shapes():
        images = as_images("conv2d", x.shape, 2, layout)
        shape = _result_shape(
            images, window, weight.shape[0], ConvEpilogue(pool=epilogue.pool is not None)
        ).shape
        return empty(shape, dtype, x.device)
    return convolve_layers(x, layout, [ConvLayer(weight, epilogue, window, groups, dtype, is_constant=False)])
