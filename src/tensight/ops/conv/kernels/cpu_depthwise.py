"""Depthwise convolution of interleaved channels on a CPU."""

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.rounding import ceil_div
from tensight.array import Array, launch
from tensight.ops.conv.kernels.cpu_blocks import column_uses
from tensight.ops.conv.kernels.packing import to_panels
from tensight.ops.conv.problem import (
    ConvEpilogue,
    ConvProblem,
    Stencil,
    StridedImages,
    strided_images,
    with_interleaved_input,
)

COLUMNS = 7
"""The pixels that are summed together, and so the narrowest result. It divides the sides that networks have."""
MOST_TAPS = 9
"""Along either side of a filter. A row's weights must fit the registers beside the sums."""


@k.kernel(subgroup=True)
def _depthwise(
    out: StridedImages, x: StridedImages, weights: k.Ref, bias: k.Ref | None, padding: tuple[k.Value, k.Value], *,
    stencil: Stencil, channels: int, step: int, epilogue: ConvEpilogue,
) -> None:  # fmt: skip
    """A subgroup makes one row of the result: `COLUMNS` pixels at a time, and for those a vector of channels at a time.

    It is fast because each loaded pixel serves a whole row of taps, at an offset that is compiled in: x's pixels are
    `step` apart. It reads only as many rows at once as the filter has, which the processor's prefetcher can follow.
    """
    out = epilogue.adding_residual(out)
    (lane, number), lanes, (size, stride, dilation) = k.position(), k.target().lanes, stencil
    image, row = number // out.height, number % out.height
    top, extent = row * stride[0] - padding[0], stencil.extent(1, COLUMNS)
    first_tap = k.minimum(ceil_div(k.maximum(-top, 0), dilation[0]), size[0])
    stop_tap = k.minimum(ceil_div(k.maximum(x.height - top, 0), dilation[0]), size[0])
    uses = column_uses(COLUMNS, stride[1], [tap * dilation[1] for tap in range(size[1])])

    def convolve(first: k.Value, left: k.Value, start: k.Operand, is_inside: bool) -> None:
        channel, zero = start + lane, k.var(0.0, weights.dtype)

        def row_weights(tap_row: k.Value) -> list[k.Value]:
            own = start * stencil.taps + tap_row * (size[1] * lanes) + lane
            return [weights[own + tap * lanes] for tap in range(size[1])]

        # Rows in the padding are skipped. Their zeros still make NaN of a weight that is not finite.
        for skipped in k.loop(0, size[0] - (stop_tap - first_tap)):
            tap_row = k.where(skipped < first_tap, skipped, skipped + (stop_tap - first_tap))
            zero.set(k.add_up([zero, *(weight * 0.0 for weight in row_weights(tap_row))]))
        totals = [k.var(zero.get()) for _ in range(COLUMNS)]
        source, target = x.start(image, 0, top) + left * step, out.start(image, 0, row) + first * channels
        for tap_row in k.loop(first_tap, stop_tap):
            at = source + tap_row * dilation[0] * x.row_stride + channel
            taps = row_weights(tap_row)
            for column in sorted(uses):
                if is_inside:
                    pixel = x.data[at + column * step]
                else:
                    nearest = k.clamp(left + column, 0, x.width - 1) - left
                    pixel = k.where(nearest == column, x.data[at + nearest * step], 0)
                for output, tap in uses[column]:
                    totals[output].set(pixel.to(weights.dtype) * taps[tap] + totals[output])
        shift = None if bias is None else bias[channel]
        for column, total in enumerate(totals):
            out.data[target + channel + column * channels] = epilogue.apply([total.get()], shift)

    def convolve_channels(first: k.Value, left: k.Value, is_inside: bool) -> None:
        for start in k.loop(0, whole := channels // lanes * lanes, lanes):
            convolve(first, left, start, is_inside)
        if whole < channels:
            with k.if_(whole + lane < channels):
                convolve(first, left, whole, is_inside)

    for nominal in k.loop(0, out.width, COLUMNS):
        first = k.minimum(nominal, out.width - COLUMNS)  # the last pixels overlap those before
        left = first * stride[1] - padding[1]
        with k.if_((left >= 0) & (left + extent <= x.width)):
            convolve_channels(first, left, True)
        with k.else_():
            convolve_channels(first, left, False)


def pack(weight: Array, dtype: k.DType, groups: int) -> tuple[Array, ...]:
    return (to_panels(weight, k.register_type(dtype), 1, weight.device.target.lanes),)


def run(problem: ConvProblem, weights: Array) -> None:
    problem = with_interleaved_input(problem)
    images, channels, height, _ = problem.out.shape
    launch(
        _depthwise, images * height, problem.kernel_out, strided_images(problem.x), weights, problem.bias,
        (problem.top, problem.left),
        stencil=symbolic.concrete(problem.stencil), channels=channels, step=problem.x.strides[3],
        epilogue=problem.epilogue,
        work=problem.work,
    )  # fmt: skip
