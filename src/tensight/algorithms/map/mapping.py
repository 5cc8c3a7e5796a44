"""The kernel that applies a function to each element. An item takes a small block of them."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from tensight import kernel as k
from tensight.algorithms.map.walks import Block, Corner, Numbered, Panels

Function: TypeAlias = Any
"""Called with an element of each source, it lists one for each target. It is a key of compiled kernels."""
_Cells: TypeAlias = dict[tuple[int, int], Any]
"""Something for each (u, v) of a block."""


class Form(NamedTuple):
    """What is compiled in about an operand."""

    kind: Literal["array", "ramp", "number", "table"]
    dtype: k.DType | None
    x_stride: int | None
    v_stride: int | None
    """Along the block's two axes, where known."""
    chunk: int
    """Neighbouring elements that a GPU moves at once."""


class Operand(NamedTuple):
    data: Any
    """An array, a ramp's start, or a number's words."""
    strides: tuple[Any, ...]


def runs_along(form: Form, block: Block) -> Literal["x", "v", "both", None]:
    """The way that an operand's elements are neighbours within a block."""
    if form.v_stride == 1 and block.down > 1:
        return "both" if form.x_stride == block.down and not block.tiled else "v"
    return "x" if form.x_stride == 1 else None


def _runs(form: Form, block: Block) -> list[list[tuple[int, int]]]:
    """A block's (u, v) in runs that each take one access."""
    along, cells = runs_along(form, block), block.cells
    if along == "x":
        cells.sort(key=lambda cell: cell[::-1])
    size = (
        form.chunk if k.target().is_gpu else block.down if along in ("v", "both") and not block.tiled else 1
    )
    return [cells[start : start + size] for start in range(0, len(cells), size)]


def _index(operand: Operand, form: Form, corner: Corner, u: k.Operand, v: k.Operand) -> k.Value:
    known = (form.x_stride, form.v_stride, *[None] * len(corner))
    strides = [
        given if fixed is None else fixed for given, fixed in zip(operand.strides, known, strict=False)
    ]
    index = k.add_up(at * stride for at, stride in zip(corner, strides, strict=True))
    return index + (strides[0] * u + strides[1] * v)


def _number(words: Sequence[k.Value], dtype: k.DType) -> k.Value:
    if len(words) == 2:
        return (words[1].to(k.i64) << 32 | words[0].to(k.i64) & 0xFFFFFFFF).bits(dtype)
    return words[0].bits(k.f32) if k.is_float(dtype) else words[0].to(k.register_type(dtype))


def _read(operand: Operand, form: Form, corner: Corner, block: Block) -> _Cells:
    if form.dtype is not None and form.kind == "number":
        return dict.fromkeys(block.cells, _number(operand.data, form.dtype))
    if form.kind == "table":
        return dict.fromkeys(block.cells, operand.data)
    if form.kind == "ramp":
        return {cell: operand.data + _index(operand, form, corner, *cell) for cell in block.cells}
    values: _Cells = {}
    for run in _runs(form, block):
        loaded = operand.data.load_wide(
            _index(operand, form, corner, *run[0]), len(run), aligned=k.target().is_gpu
        )
        values.update(zip(run, loaded, strict=True))
    return values


def _read_turned(operand: Operand, form: Form, corner: Corner, block: Block) -> _Cells:
    """A square whose rows run along v, with the lanes along x."""
    lane, _ = k.position()
    rows = [_index(operand, form, corner, u, lane) for u in range(block.across)]
    for row in rows:
        operand.data.prefetch(row + 2 * block.down)
    turned = k.subgroup.transposed([operand.data[row] for row in rows])
    return {(0, v): value for v, value in enumerate(turned)}


def _write(
    target: Operand, form: Form, corner: Corner, block: Block, results: _Cells, layer_stride: Any
) -> None:
    """`results` has a value for each layer."""
    on_gpu = k.target().is_gpu
    if block.woven:
        size = form.chunk if on_gpu else block.layers
        for v in range(block.down):
            line = [value for u in range(block.across) for value in results[u, v]]
            index = _index(target, form, corner, 0, v)
            for start in range(0, len(line), size):
                target.data.store_wide(index + start, line[start : start + size], aligned=on_gpu)
        return
    for layer in range(block.layers):
        for run in _runs(form, block):
            index = _index(target, form, corner, *run[0]) + (layer and layer_stride * layer)
            if block.streamed:
                target.data.stream(index, results[run[0]][layer])
                continue
            if block.tiled:
                target.data.prefetch(index + 2 * block.down)
            target.data.store_wide(index, [results[cell][layer] for cell in run], aligned=on_gpu)


def _apply(
    targets: tuple[Operand, ...],
    sources: tuple[Operand, ...],
    walk: Numbered | Panels,
    layer_stride: k.Value,
    *,
    function: Function,
    forms: tuple[Form, ...],
    block: Block,
) -> None:
    """It is fast because each operand moves in wide pieces along whichever axis it is contiguous in, and the
    block is turned over in registers.
    """
    squares = block.tiled and not k.target().is_gpu  # the lanes lie across a square of as many rows
    own = block._replace(across=1) if squares else block

    def placed(corner: Corner) -> Corner:
        return [corner[0] + k.position()[0], *corner[1:]] if squares else corner

    def read(source: Operand, form: Form, corner: Corner) -> _Cells:
        if squares and form.kind == "array" and form.v_stride == 1 and form.x_stride not in (0, 1):
            return _read_turned(source, form, corner, block)
        return _read(source, form, placed(corner), own)

    given = list(zip(sources, forms[len(targets) :], strict=True))
    for corners in walk.turns(block):
        loaded = [[read(source, form, corner) for source, form in given] for corner in corners]
        for corner, inputs in zip(corners, loaded, strict=True):
            results = {cell: function(*(values[cell] for values in inputs)) for cell in own.cells}
            for number, (target, form) in enumerate(zip(targets, forms, strict=False)):
                layers = {cell: found[number * block.layers :] for cell, found in results.items()}
                _write(target, form, placed(corner), own, layers, layer_stride)


apply_by_items = k.kernel(block=(256, 1))(_apply)
apply_by_subgroups = k.kernel(subgroup=True)(_apply)
apply_by_half_subgroups = k.kernel(subgroup=True, vectors=0.5)(_apply)
apply_by_wide_subgroups = k.kernel(subgroup=True, vectors=4)(_apply)
