"""Cases for activations, norms, and the convolutions and resampling that `windows` lacks."""

from collections.abc import Iterator
from functools import partial

from torch.nn import functional

import tensight as ts
from benchmarks.breadth.arrays import _along, _any
from benchmarks.breadth.case import FLOATS, Case, Draw, Operand, Operation
from benchmarks.breadth.windows import _images, _in_layout, _sides


def _activation(name: str, d: Draw) -> Case:
    return Case([_any(d, FLOATS)], getattr(ts, name), getattr(functional, name), slack=2)


def _log_softmax(d: Draw) -> Case:
    x, axis = _along(d, FLOATS)
    ours, theirs = partial(ts.log_softmax, axis=axis), partial(functional.log_softmax, dim=axis)
    return Case([x], ours, theirs, str(axis), slack=4)


def _rms_norm(d: Draw) -> Case:
    width = d.between(16, min(4096, d.elements / 4))
    x = Operand((d.elements // width, width), d.turn(FLOATS)).varying(0)
    weight = Operand((width,), x.dtype).varying()
    return Case([x, weight], ts.rms_norm, lambda x, w: functional.rms_norm(x, (width,), w, 1e-5), slack=4)


def _norm_of_images(name: str, d: Draw) -> Case:
    groups = 2 if d.size == "tiny" else d.pick(4, 8, 32)
    channels = groups * d.between(1, 8)
    x, layout = _images(d, d.turn(FLOATS), channels=channels)
    args, ours = [groups] * (name == "group_norm"), partial(getattr(ts, name), layout=layout)
    return Case(
        [x, *[Operand((channels,), x.dtype).varying()] * 2],
        lambda x, weight, bias: ours(x, *args, weight, bias),
        _in_layout(layout, lambda x, w, b: getattr(functional, name)(x, *args, weight=w, bias=b)),
        ", ".join(map(str, [*args, layout])),
        slack=4,
    )


def _convolution(name: str, axes: int, d: Draw) -> Case:
    most = 12 if d.size == "tiny" else 48 if axes == 3 else 128
    inputs, outputs = d.between(8, most), d.between(8, most)
    size, stride, padding = d.turn(((3, 1, 1), (3, 2, 1), *([(2, 2, 0), (4, 2, 1)] if axes == 2 else [])))
    is_transposed = name == "conv_transpose2d"
    growth = outputs / inputs * (stride**axes if is_transposed else 1)
    x, layout = _images(d, d.turn(FLOATS), axes, inputs, d.elements / max(1, growth))
    filters = (inputs, outputs) if is_transposed else (outputs, inputs)
    return Case(
        [x, *(Operand(shape, x.dtype).varying() for shape in ((*filters, *[size] * axes), (outputs,)))],
        partial(getattr(ts, name), stride=stride, padding=padding, layout=layout),
        _in_layout(layout, partial(getattr(functional, name), stride=stride, padding=padding)),
        f"s{stride} p{padding}, {layout}",
        slack=4,
    )


def _interpolate(d: Draw) -> Case:
    axes, mode = d.turn(((2, "nearest"), (2, "bilinear"), (2, "bicubic"), (1, "linear"), (3, "trilinear")))
    x, layout = _images(d, d.turn(FLOATS), axes, elements=d.elements / 2**axes)
    options = {"scale_factor": 2, "mode": mode} | ({} if mode == "nearest" else {"align_corners": True})
    return Case(
        [x._replace(values=(100, 140))],
        partial(ts.interpolate, layout=layout, **options),
        _in_layout(layout, partial(functional.interpolate, **options)),
        f"{mode}, {layout}",
        slack=300,  # PyTorch's positions are float32
    )


def _shuffle(name: str, d: Draw) -> Case:
    factor = d.pick(2, 2, 3, 4)
    x, layout = _images(d, d.turn(FLOATS), channels=factor**2 * d.between(1, 16))
    if name == "pixel_unshuffle":
        sides = _sides(x, layout)
        shape = (side - side % factor if side in sides else side for side in x.shape)
        x = x._replace(shape=tuple(shape)).varying(0)
    theirs = _in_layout(layout, lambda x: getattr(functional, name)(x, factor))
    return Case([x], lambda x: getattr(ts, name)(x, factor, layout=layout), theirs, f"{factor}, {layout}")


def _affine_grid(d: Draw) -> Case:
    batch = d.between(1, min(32, d.elements / 200))
    size = [batch, 1, *d.shape(2, d.elements / batch / 2)]
    ours, theirs = (
        partial(f, size=size, align_corners=False) for f in (ts.affine_grid, functional.affine_grid)
    )
    return Case([Operand((batch, 2, 3), "float32").varying()], ours, theirs, str(size))


def operations() -> Iterator[Operation]:
    for name in ("relu", "leaky_relu", "elu", "softplus", "mish", "hardsigmoid", "hardswish"):
        yield Operation(name, "layers", 2, partial(_activation, name))
    yield Operation("log_softmax", "layers", 5, _log_softmax)
    yield Operation("rms_norm", "layers", 5, _rms_norm)
    for name in ("group_norm", "instance_norm"):
        yield Operation(name, "layers", 5, partial(_norm_of_images, name))
    for name, axes, rows in (("conv1d", 1, 5), ("conv3d", 3, 5), ("conv_transpose2d", 2, 10)):
        yield Operation(name, "layers", rows, partial(_convolution, name, axes))
    yield Operation("interpolate", "layers", 10, _interpolate)
    for name in ("pixel_shuffle", "pixel_unshuffle"):
        yield Operation(name, "layers", 5, partial(_shuffle, name))
    yield Operation("affine_grid", "layers", 2, _affine_grid)
