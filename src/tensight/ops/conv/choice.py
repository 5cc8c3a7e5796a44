"""Chooses the fastest method for a convolution, from its shapes and the device."""

import math
from typing import Literal, NamedTuple, TypeAlias

from tensight import kernel as k
from tensight.algorithms.rounding import round_up
from tensight.algorithms.split_float import FAST_FLOAT16_CARDS
from tensight.algorithms.windows import ImageShape, Window
from tensight.backends import Device
from tensight.ops.conv.kernels import cpu_depthwise, cpu_pointwise, cuda_in_place, cuda_tensor, gpu_small
from tensight.ops.conv.problem import ConvEpilogue

Method: TypeAlias = Literal[
    "direct",
    "depthwise",
    "patches",
    "pointwise",
    "winograd",
    "small",
    "tiled",
    "tensor",
    "tensor_fast",
    "in_place",
    "in_place_fast",
    "in_place_rounding",
]

# Up to about this many multiply-adds for each subgroup that a GPU runs at once, a layer takes the "small" method.
_FEW_PRODUCTS = 4096
_MANY_PIXELS = 4096  # from which a 1x1 layer is read in place even if its weights are not constant


class _ConvShape(NamedTuple):
    """What the choice of a method depends on. `channels` and `outputs` are those of one group."""

    images: ImageShape
    window: Window
    dtype: k.DType
    groups: int
    channels: int
    outputs: int
    taps: int
    height: int
    width: int
    """Like `height`, the result's before any pooling."""

    @property
    def pixels(self) -> int:
        return self.images.batch * self.height * self.width

    @property
    def is_pointwise(self) -> bool:
        return self.taps == 1 and self.window.padding in ("same", ((0, 0), (0, 0)))

    @property
    def is_shallow(self) -> bool:
        """Whether its sums have few terms, as in a first layer on a grey or colour image."""
        return self.channels <= 3 and self.channels * self.taps <= 32


def prefers_in_place(
    device: Device, dtype: k.DType, pixels: int, channels: int, outputs: int, taps: int, is_fast: bool
) -> bool:
    """Whether a dense layer that `cuda_in_place` can take is best left to it."""
    if dtype != k.f32 or channels < 16 or channels % 4 or outputs <= 8:
        return False
    if not (is_fast or device.tensor_cores in FAST_FLOAT16_CARDS):
        return False
    # Staging moves each element several times more. That pays only if it then feeds many products.
    is_light = min(channels, outputs) < 1024 if is_fast else outputs <= 256 or channels <= 192
    most_work = 1 << 29 if taps == 1 or is_fast else 1 << 28
    if (taps == 1 and is_light) or pixels * channels * outputs * taps <= most_work:
        return True
    return not is_fast and cuda_in_place.has_few_sums(device, pixels, outputs)


def _for_gpu(
    device: Device, layer: _ConvShape, epilogue: ConvEpilogue, following: Method | None, is_constant: bool,
    is_fast: bool,
) -> Method:  # fmt: skip
    outputs, terms, feeds_tensor = (
        layer.outputs,
        layer.channels * layer.taps,
        following in ("tensor", "tensor_fast"),
    )
    # The other methods need more launches, unless the weights are packed only once. And "small" is the faster
    # where several outputs share its loads.
    share = 0.5 if is_constant else 2.5 if outputs >= 4 else 1
    most_products = int(_FEW_PRODUCTS * device.parallelism * share)
    fits = layer.window.size[1] <= gpu_small.MOST_COLUMNS and terms <= gpu_small.MOST_TERMS
    if fits and layer.pixels * layer.groups * outputs * terms <= most_products:
        return "small"
    if outputs <= 8 or (layer.is_shallow and not feeds_tensor):
        return "direct"
    is_product = layer.is_pointwise and layer.window.stride == (1, 1) and layer.pixels >= _MANY_PIXELS
    # With channels first, a small image's pixels are too short a run of memory.
    is_product &= layer.images.channels_last or layer.height * layer.width >= 128
    is_in_place = is_product or (is_constant and layer.images.channels_last)
    is_dense = is_in_place and layer.groups == 1 and not epilogue.pool
    if is_dense and prefers_in_place(
        device, layer.dtype, layer.pixels, layer.channels, outputs, layer.taps, is_fast
    ):
        if not is_fast:
            return "in_place"
        # A layer with few outputs waits on memory, so it has time to round its weights, which saves a launch.
        return "in_place_fast" if is_constant or outputs > 128 else "in_place_rounding"
    # Splitting a float32 pixel into two float16 costs as much as some 64 plain multiply-adds with it.
    uses_of_pixel = round_up(outputs, 32) * layer.taps / math.prod(layer.window.stride)
    split_pays = layer.dtype != k.f32 or uses_of_pixel > 64 or feeds_tensor
    if not (cuda_tensor.supports(device, layer.dtype) and split_pays):
        return "tiled"
    return "tensor_fast" if is_fast else "tensor"


def _for_cpu(device: Device, layer: _ConvShape, epilogue: ConvEpilogue, is_constant: bool) -> Method:
    images, window, dtype, groups, channels, outputs, taps, height, width = layer
    is_3x3 = (window.size, window.stride, window.dilation) == ((3, 3), (1, 1), (1, 1))
    # Winograd's weights are four times as large, which a few tiles do not repay.
    fewest = 144 if is_constant else 256
    has_many_tiles = min(channels, outputs) >= 6 and height >= 4 and width >= 4 and layer.pixels >= fewest
    if is_3x3 and has_many_tiles and dtype != k.f64:
        return "winograd"
    # The direct kernel's vectors mostly follow rows. The wider the stride, the longer a row must be to suit it.
    vector, is_planar = device.target.lanes * window.stride[1] ** 2, not images.channels_last
    if channels == outputs == 1:
        has_vectors = not is_planar and groups >= device.target.lanes and width >= cpu_depthwise.COLUMNS
        if has_vectors and max(window.size) <= cpu_depthwise.MOST_TAPS and not epilogue.pool:
            return "depthwise"
        suits = 4 * width >= 3 * vector if is_planar else taps <= 9 and window.dilation == (1, 1)
        return "direct" if groups <= 4 or suits else "patches"
    is_matmul = layer.is_pointwise and groups == 1 and not epilogue.pool
    is_wide = channels > 1 and width >= cpu_pointwise.FEWEST_COLUMNS
    suits_pointwise = is_matmul and is_wide and not is_planar and dtype != k.f16
    if suits_pointwise and channels >= 16:
        return "pointwise"
    # The direct kernel has to copy many interleaved channels to planes and back, so it wins less often on those.
    if is_planar or (groups > 1 and channels <= 2):
        most_outputs = 8 if width >= vector else 4
    else:
        most_outputs = 3 if groups > 1 and channels >= 4 else 4
    if outputs <= most_outputs or (layer.is_shallow and is_planar and width >= 3 * vector):
        return "direct"
    if suits_pointwise:
        return "pointwise"
    if (window.size[0] - 1) * (window.size[1] - 1) * window.dilation[0] * window.dilation[1] > 128 * taps:
        return "direct"  # a patch would be mostly the gaps between the taps
    return "patches"


def choose(
    device: Device, dtype: k.DType, images: ImageShape, window: Window, outputs: int, groups: int,
    epilogue: ConvEpilogue, following: Method | None = None, *, is_constant: bool = False, is_fast: bool = False,
) -> Method:  # fmt: skip
    """The fastest method for convolving `images` into `outputs` channels.

    `following` is the method of the layer that reads the result, if that is known. If the weights are constant, the
    time to pack them does not count.
    """
    channels, taps = images.channels // groups, math.prod(window.size)
    if channels == 0:
        return "direct"
    height, width = (axis.outputs for axis in window.over("conv2d", images.lengths))
    layer = _ConvShape(images, window, dtype, groups, channels, outputs // groups, taps, height, width)
    if device.target.is_gpu:
        return _for_gpu(device, layer, epilogue, following, is_constant, is_fast)
    return _for_cpu(device, layer, epilogue, is_constant)
