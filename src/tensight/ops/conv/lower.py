"""Chooses a way to convolve, packs the weights for it, and runs it within the device's limits."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from types import ModuleType
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from tensight import kernel as k
from tensight.algorithms.copy import copy, copy_into
from tensight.algorithms.epilogue import Epilogue
from tensight.algorithms.rounding import round_up
from tensight.algorithms.windows import Images, Window, as_images
from tensight.array import Array, empty, limits
from tensight.backends import Device
from tensight.graph import primitive
from tensight.ops.conv.kernels import (
    any_direct,
    cpu_patches,
    cpu_pointwise,
    cpu_winograd,
    cuda_tensor,
    gpu_small,
    gpu_tiled,
)
from tensight.ops.conv.problem import ConvEpilogue, ConvProblem, Stencil, is_interleaved

Method: TypeAlias = Literal["direct", "patches", "pointwise", "winograd", "small", "tiled", "tensor"]

_METHODS: dict[Method, ModuleType] = {
    "direct": any_direct, "patches": cpu_patches, "pointwise": cpu_pointwise, "winograd": cpu_winograd,
    "small": gpu_small, "tiled": gpu_tiled, "tensor": cuda_tensor,
}  # fmt: skip
_FEW_PRODUCTS = 4096  # for each subgroup that a GPU runs at once


class Filters(NamedTuple):
    """A layer's weights and bias, packed for one method."""

    method: Method
    dtype: k.DType
    """That of the results."""
    outputs: int
    groups: int
    weights: tuple[Array, ...]
    bias: Array | None


class Convolution(NamedTuple):
    """All of a layer but its input."""

    filters: Filters
    window: Window
    epilogue: ConvEpilogue
    residual: Array | None = None
    """Laid out and aligned as the result."""


class Layer(NamedTuple):
    """A `Convolution` before its method is chosen and its weights are packed."""

    weight: Array
    epilogue: Epilogue
    window: Window
    groups: int
    dtype: k.DType
    is_constant: bool
    """Whether the weights are packed only once, however often it runs."""


class _Layer(NamedTuple):
    """What the choice of a method goes by. The channels and outputs are one group's."""

    images: Images
    window: Window
    dtype: k.DType
    groups: int
    channels: int
    outputs: int
    taps: int
    height: int
    width: int
    """Of the sums."""

    @property
    def pixels(self) -> int:
        return self.images.batch * self.height * self.width

    @property
    def is_shallow(self) -> bool:
        return self.channels <= 3 and self.channels * self.taps <= 32


def _for_gpu(device: Device, layer: _Layer, following: Method | None, is_kept: bool) -> Method:
    outputs, terms = layer.outputs, layer.channels * layer.taps
    # The other methods launch more, unless their packing is kept; and several outputs share their loads.
    most = _FEW_PRODUCTS * device.parallelism * (0.5 if is_kept else 2.5 if outputs >= 4 else 1)
    fits = layer.window.size[1] <= gpu_small.WIDEST and terms <= gpu_small.LONGEST
    if fits and layer.pixels * layer.groups * outputs * terms <= most:
        return "small"
    if outputs <= 8 or (layer.is_shallow and following != "tensor"):
        return "direct"
    # Splitting a float32 costs as much as some 64 plain products with it.
    uses = round_up(outputs, 32) * layer.taps / math.prod(layer.window.stride)
    repaid = layer.dtype != k.f32 or uses > 64 or following == "tensor"
    return "tensor" if cuda_tensor.takes(device, layer.dtype) and repaid else "tiled"


def _for_cpu(device: Device, layer: _Layer, epilogue: ConvEpilogue) -> Method:
    images, window, dtype, groups, channels, outputs, taps, height, width = layer
    is_plain = (window.size, window.stride, window.dilation) == ((3, 3), (1, 1), (1, 1))
    # Few tiles do not repay reading weights that are four times as large.
    many = min(channels, outputs) >= 6 and min(height, width) >= 4 and layer.pixels >= 256
    if is_plain and many and dtype != k.f64:
        return "winograd"
    # The direct kernel's vectors mostly run along rows, which must be the longer the farther apart outputs are.
    vectors, is_planar = width / device.target.lanes / window.stride[1] ** 2, not images.channels_last
    if channels == outputs == 1:
        suits = vectors >= 0.75 if is_planar else taps <= 9 and window.dilation == (1, 1)
        return "direct" if suits or groups <= 4 else "patches"
    # For the direct kernel, many interleaved channels are copied to planes and back.
    if is_planar or (groups > 1 and channels <= 2):
        most = 8 if vectors >= 1 else 4
    else:
        most = 3 if groups > 1 and channels >= 4 else 4
    if outputs <= most or (layer.is_shallow and is_planar and vectors >= 3):
        return "direct"
    is_bare = taps == groups == 1 and window.padding in ("same", ((0, 0), (0, 0))) and not epilogue.pool
    suits = 1 < channels <= cpu_pointwise.DEEPEST and width >= cpu_pointwise.NARROWEST
    if is_bare and suits and not is_planar and dtype != k.f16:
        return "pointwise"
    if (window.size[0] - 1) * (window.size[1] - 1) * window.dilation[0] * window.dilation[1] > 128 * taps:
        return "direct"  # a patch would be mostly the gaps between the taps
    return "patches"


def choose(
    device: Device, dtype: k.DType, images: Images, window: Window, outputs: int, groups: int, epilogue: ConvEpilogue,
    following: Method | None = None, *, is_kept: bool = False,
) -> Method:  # fmt: skip
    """The fastest method for convolving `images` into `outputs` channels, given that of any next layer.

    Packing takes no time if it `is_kept`.
    """
    channels, taps = images.channels // groups, math.prod(window.size)
    if channels == 0:
        return "direct"
    height, width = (axis.outputs for axis in window.over("conv2d", images.lengths))
    layer = _Layer(images, window, dtype, groups, channels, outputs // groups, taps, height, width)
    return (
        _for_gpu(device, layer, following, is_kept)
        if device.target.is_gpu
        else _for_cpu(device, layer, epilogue)
    )


@primitive
def pack_weights(weight: Array, method: Method, dtype: k.DType, groups: int) -> tuple[Array, ...]:
    packed: tuple[Array, ...] = _METHODS[method].pack(weight, dtype, groups)
    return packed


def pack(weight: Array, bias: Array | None, method: Method, dtype: k.DType, groups: int) -> Filters:
    """Pack weights of shape (outputs, channels of a group, height, width), for any number of `convolve`s."""
    if bias is not None and not (bias.is_contiguous and bias.dtype in (dtype, k.register_type(dtype))):
        bias = copy(bias, k.register_type(dtype))
    return Filters(method, dtype, len(weight), groups, pack_weights(weight, method, dtype, groups), bias)


def result_of(images: Images, window: Window, outputs: int, epilogue: ConvEpilogue) -> Images:
    lengths = tuple(axis.outputs // epilogue.side for axis in window.over("conv2d", images.lengths))
    return images._replace(channels=outputs, lengths=lengths)


@primitive
def convolve(x: Array, layout: str, *layers: Convolution) -> Array:
    """Put images through layers that they are known to suit. The result has the layout of `x`."""
    images = as_images("conv2d", x.shape, 2, layout)
    source = images.view(x)
    if not is_interleaved(source) and source.strides[3] != 1:
        source = images.view(copy(x))
    jobs = []
    for filters, window, epilogue, residual in layers:
        down, across = window.over("conv2d", images.lengths)
        images = result_of(images, window, filters.outputs, epilogue)
        x, stencil = empty(images.shape, filters.dtype, x.device), Stencil(*window[:3])
        job = ConvProblem(
            images.view(x),
            source,
            filters.bias,
            stencil,
            down.before,
            across.before,
            filters.groups,
            epilogue,
        )
        job = job._replace(
            residual=None if residual is None else residual.restrided(job.out.shape, job.out.strides)
        )
        source = job.out
        if x.size:
            jobs.append((job, filters))
    for method, alike in groupby(jobs, lambda pair: pair[1].method):
        together = [(job, filters.weights) for job, filters in alike]
        if method == "tensor":
            cuda_tensor.run_all(together)
        else:
            for job, weights in together:
                _run(job, method, weights)
    return x


def convolve_layers(x: Array, layout: str, layers: Sequence[Layer]) -> Array:
    """Choose a method for each of some layers in a row, pack its weights, and put images through them all."""
    epilogues = [ConvEpilogue(e.activation, e.pool is not None, e.last_activation) for _, e, *_ in layers]
    images = [as_images("conv2d", x.shape, 2, layout)]
    for layer, epilogue in zip(layers, epilogues, strict=True):
        images.append(result_of(images[-1], layer.window, len(layer.weight), epilogue))
    planned: list[Convolution] = []
    for (weight, given, window, groups, dtype, is_constant), epilogue, source in reversed(
        list(zip(layers, epilogues, images, strict=False))
    ):
        following = planned[0].filters.method if planned and given.residual is None else None
        method = choose(
            x.device, dtype, source, window, len(weight), groups, epilogue, following, is_kept=is_constant
        )
        planned.insert(
            0, Convolution(pack(weight, given.bias, method, dtype, groups), window, epilogue, given.residual)
        )
    return convolve(x, layout, *planned)


@primitive
def convolution(
    x: Array, weight: Array, epilogue: Epilogue, *, window: Window, groups: int, layout: str, dtype: k.DType
) -> Array:
    return convolve_layers(x, layout, [Layer(weight, epilogue, window, groups, dtype, is_constant=False)])


def _run(whole: ConvProblem, method: Method, weights: tuple[Array, ...]) -> None:
    for job in _pieces(whole):
        bound = job.writing_to(_bindable(job.out))._replace(x=_bindable(job.x))
        if bound.x is not job.x:
            copy_into(bound.x, job.x)
        _METHODS[method].run(bound, *weights)
        if bound.out is not job.out:
            copy_into(job.out, bound.out)


def _bindable(images: Array) -> Array:
    """`images`, or room for a compact copy if they are spread over more than a launch can bind."""
    return images if limits.can_bind(images) else empty(images.shape, images.dtype, images.device)


def _pieces(job: ConvProblem) -> Iterator[ConvProblem]:
    """The job as batches, or else bands of rows, that are each small enough for one launch."""
    x, out, device = job.x, job.out, job.x.device
    small = limits.fits_launch(device, nbytes=max(x.nbytes, out.nbytes), work=job.work)
    if len(x) > 1 and not (small and limits.can_bind(x, out)):
        for half in (slice(len(x) // 2), slice(len(x) // 2, None)):
            yield from _pieces(job.part(half)._replace(x=x[half]))
    elif small or out.shape[2] == 1:
        yield job
    else:
        middle, side = out.shape[2] // 2, job.epilogue.side
        for first, end in ((0, middle), (middle, out.shape[2])):
            top = first * side * job.stencil.stride[0] - job.top
            # A band that lies wholly in the padding keeps a row of x, which it does not read.
            start = min(max(top, 0), x.shape[2] - 1)
            stop = max(top + job.stencil.reach(0, (end - first) * side), start + 1)
            yield from _pieces(
                job.part(np.s_[:, :, first:end])._replace(x=x[:, :, start:stop], top=start - top)
            )
