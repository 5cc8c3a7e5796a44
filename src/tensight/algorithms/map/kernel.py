"""The kernel that applies a function to each element. A thread takes a small block of them."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from tensight import kernel as k
from tensight.algorithms.map.traversal import Corner, ElementBlock, FlatTraversal, PanelTraversal

ElementFunction: TypeAlias = Any
"""Called with an element of each source, it lists one for each target. It is part of the compiled kernel's key."""
_Cells: TypeAlias = dict[tuple[int, int], Any]
"""A value for each (u, v) of a block."""


class MapLayout(NamedTuple):
    """What is compiled in about a source or a target. A stride of None is read at run time."""

    kind: Literal["array", "ramp", "number", "table", "target"]
    dtype: k.DType | None
    """Only for a number."""
    x_stride: int | None
    v_stride: int | None
    access_width: int
    """The neighbouring elements that a GPU moves in one load or store."""


class MapOperand(NamedTuple):
    """What the kernel is given of a source or a target at run time."""

    data: Any
    """An array, a ramp's first value, or a number's 32-bit words."""
    strides: tuple[Any, ...]
    """Along x, v and the other axes."""


def contiguous_along(layout: MapLayout, block: ElementBlock) -> Literal["x", "v", "both", None]:
    """The axis along which a block's elements are neighbours in an operand; "both" if the whole block is one run."""
    if layout.v_stride == 1 and block.v_size > 1:
        return "both" if layout.x_stride == block.v_size and not block.tiled else "v"
    return "x" if layout.x_stride == 1 else None


def _accesses(layout: MapLayout, block: ElementBlock) -> list[list[tuple[int, int]]]:
    """A block's (u, v), in runs that each take one load or store."""
    along, cells = contiguous_along(layout, block), block.cells
    if along == "x":
        cells.sort(key=lambda cell: cell[::-1])
    if k.target().is_gpu:
        size = layout.access_width
    else:
        size = block.v_size if along in ("v", "both") and not block.tiled else 1
    return [cells[start : start + size] for start in range(0, len(cells), size)]


def _offset(operand: MapOperand, layout: MapLayout, corner: Corner, u: k.Operand, v: k.Operand) -> k.Value:
    known = (layout.x_stride, layout.v_stride, *[None] * len(corner))
    strides = [
        given if fixed is None else fixed for given, fixed in zip(operand.strides, known, strict=False)
    ]
    offset = k.add_up(at * stride for at, stride in zip(corner, strides, strict=True))
    return offset + (strides[0] * u + strides[1] * v)


def from_words(words: Sequence[k.Value], dtype: k.DType) -> k.Value:
    if len(words) == 2:
        return (words[1].to(k.i64) << 32 | words[0].to(k.i64) & 0xFFFFFFFF).bits(dtype)
    return words[0].bits(k.f32) if k.is_float(dtype) else words[0].to(k.register_type(dtype))


def _load(operand: MapOperand, layout: MapLayout, corner: Corner, block: ElementBlock) -> _Cells:
    if layout.dtype is not None and layout.kind == "number":
        return dict.fromkeys(block.cells, from_words(operand.data, layout.dtype))
    if layout.kind == "table":
        return dict.fromkeys(block.cells, operand.data)
    if layout.kind == "ramp":
        return {cell: operand.data + _offset(operand, layout, corner, *cell) for cell in block.cells}
    values: _Cells = {}
    for run in _accesses(layout, block):
        offset = _offset(operand, layout, corner, *run[0])
        loaded = operand.data.load_wide(offset, len(run), aligned=k.target().is_gpu)
        values.update(zip(run, loaded, strict=True))
    return values


def _load_transposed(operand: MapOperand, layout: MapLayout, corner: Corner, block: ElementBlock) -> _Cells:
    """On the CPU, load a square block as vectors along v, and transpose it so that the lanes lie along x."""
    lane, _ = k.position()
    rows = [_offset(operand, layout, corner, u, lane) for u in range(block.x_size)]
    for row in rows:
        operand.data.prefetch(row + 2 * block.v_size)
    transposed = k.subgroup.transposed([operand.data[row] for row in rows])
    return {(0, v): value for v, value in enumerate(transposed)}


def _store(
    target: MapOperand,
    layout: MapLayout,
    corner: Corner,
    block: ElementBlock,
    results: _Cells,
    layer_stride: Any,
) -> None:
    """Each cell of `results` is a list, with a value for each layer."""
    on_gpu = k.target().is_gpu
    if block.interleaved:
        size = layout.access_width if on_gpu else block.layers
        for v in range(block.v_size):
            row = [value for u in range(block.x_size) for value in results[u, v]]
            offset = _offset(target, layout, corner, 0, v)
            for start in range(0, len(row), size):
                target.data.store_wide(offset + start, row[start : start + size], aligned=on_gpu)
        return
    for layer in range(block.layers):
        for run in _accesses(layout, block):
            offset = _offset(target, layout, corner, *run[0]) + (layer and layer_stride * layer)
            if block.streamed:
                target.data.stream(offset, results[run[0]][layer])
                continue
            if block.tiled:
                target.data.prefetch(offset + 2 * block.v_size)
            target.data.store_wide(offset, [results[cell][layer] for cell in run], aligned=on_gpu)


def _map_elements(
    targets: tuple[MapOperand, ...],
    sources: tuple[MapOperand, ...],
    traversal: FlatTraversal | PanelTraversal,
    layer_stride: k.Value,
    *,
    function: ElementFunction,
    layouts: tuple[MapLayout, ...],
    block: ElementBlock,
) -> None:
    """Fill the targets with `function` of the sources. `layouts` has the targets' and then the sources'.

    It is fast because each operand moves by wide accesses along whichever axis it is contiguous in, and the block is
    transposed in registers.
    """
    # On the CPU, a tiled block is a square that the whole vector shares: each lane takes one x, and every v.
    is_shared = block.tiled and not k.target().is_gpu
    own_block = block._replace(x_size=1) if is_shared else block

    def own_corner(corner: Corner) -> Corner:
        return [corner[0] + k.position()[0], *corner[1:]] if is_shared else corner

    def load(source: MapOperand, layout: MapLayout, corner: Corner) -> _Cells:
        if layout.kind == "target":
            source, layout = targets[0], layouts[0]
        if is_shared and layout.kind == "array" and layout.v_stride == 1 and layout.x_stride not in (0, 1):
            return _load_transposed(source, layout, corner, block)
        return _load(source, layout, own_corner(corner), own_block)

    given = list(zip(sources, layouts[len(targets) :], strict=True))
    for corners in traversal.iterations(block):
        loaded = [[load(source, layout, corner) for source, layout in given] for corner in corners]
        for corner, inputs in zip(corners, loaded, strict=True):
            results = {cell: function(*(values[cell] for values in inputs)) for cell in own_block.cells}
            for number, (target, layout) in enumerate(zip(targets, layouts, strict=False)):
                layers = {cell: found[number * block.layers :] for cell, found in results.items()}
                _store(target, layout, own_corner(corner), own_block, layers, layer_stride)


gpu_map = k.kernel(block=(256, 1))(_map_elements)
cpu_map = k.kernel(subgroup=True)(_map_elements)
# These have half and four times as many lanes, on the processors that `k.kernel` names.
cpu_map_half = k.kernel(subgroup=True, vectors=0.5)(_map_elements)
cpu_map_wide = k.kernel(subgroup=True, vectors=4)(_map_elements)
