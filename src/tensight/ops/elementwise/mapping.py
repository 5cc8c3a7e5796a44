"""The kernel that applies a function to each element. An item takes a small block of them."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from tensight import kernel as k

Function: TypeAlias = Any
"""Called with an element of each source, it lists one for each target. It is a key of compiled kernels."""


class Form(NamedTuple):
    """What is compiled in about an operand."""

    kind: Literal["array", "ramp", "number", "table"]
    dtype: k.DType | None
    x_stride: int | None
    v_stride: int | None
    """Along the block's two axes, where known."""
    chunk: int
    """Neighbouring elements that a GPU moves at once."""


class Block(NamedTuple):
    """An item's share of the first axis, x, and of the second, v."""

    across: int = 1
    down: int = 1
    tiled: bool = False
    """Whether items go through v in tiles. If not, one takes the whole of it."""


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
    along = runs_along(form, block)
    cells = [(u, v) for u in range(block.across) for v in range(block.down)]
    if along == "x":
        cells.sort(key=lambda cell: cell[::-1])
    size = (
        form.chunk if k.target().is_gpu else block.down if along in ("v", "both") and not block.tiled else 1
    )
    return [cells[start : start + size] for start in range(0, len(cells), size)]


def _locate(sizes: Sequence[k.Value], tile: Sequence[k.Value], block: Block) -> tuple[list[k.Value], k.Value]:
    """The block's first coordinates, x first, and whether it exists."""
    x, y = k.position()
    on_gpu, exists = k.target().is_gpu, k.constant(True, k.bool_)
    number = x if on_gpu else y

    def digit(size: k.Value, last: bool = False) -> k.Value:
        nonlocal number
        found, number = number if last else number % size, number // size
        return found

    if block.tiled:
        # Neighbouring items share a tile, so that both ways through it use whole cache lines.
        within = [digit(size) for size in tile[:2]]
        corner = [
            (digit(count) * size + inner) * step
            for count, size, inner, step in zip(tile[2:], tile, within, block[:2], strict=False)
        ]
        exists = (corner[0] < sizes[0]) & (corner[1] < sizes[1])
        if not on_gpu:  # the last block overlaps the one before, rather than stick out
            corner = [
                k.minimum(at, size - step) for at, size, step in zip(corner, sizes, block[:2], strict=False)
            ]
    else:
        corner = [
            digit(sizes[0] // block.across, len(sizes) == 2) * block.across if on_gpu else x,
            k.constant(0, x.dtype),
        ]
    return corner + [digit(size, axis == len(sizes) - 1) for axis, size in enumerate(sizes[2:], 2)], exists


def _index(operand: Operand, form: Form, corner: Sequence[k.Value], u: k.Operand, v: k.Operand) -> k.Value:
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


def _read(
    operand: Operand, form: Form, corner: Sequence[k.Value], block: Block
) -> dict[tuple[int, int], Any]:
    cells = [(u, v) for u in range(block.across) for v in range(block.down)]
    if form.dtype is not None and form.kind == "number":
        return dict.fromkeys(cells, _number(operand.data, form.dtype))
    if form.kind == "table":
        return dict.fromkeys(cells, operand.data)
    if form.kind == "ramp":
        return {cell: operand.data + _index(operand, form, corner, *cell) for cell in cells}
    values: dict[tuple[int, int], Any] = {}
    for run in _runs(form, block):
        loaded = operand.data.load_wide(
            _index(operand, form, corner, *run[0]), len(run), aligned=k.target().is_gpu
        )
        values.update(zip(run, loaded, strict=True))
    return values


def _apply(
    targets: tuple[Operand, ...],
    sources: tuple[Operand, ...],
    sizes: tuple[k.Value, ...],
    tile: tuple[k.Value, ...],
    *,
    function: Function,
    forms: tuple[Form, ...],
    block: Block,
) -> None:
    """It is fast because each operand moves in wide pieces along whichever axis it is contiguous in, and the
    block is turned over in registers.
    """
    corner, exists = _locate(sizes, tile, block)
    lane, _ = k.position()
    squares = block.tiled and not k.target().is_gpu  # the lanes lie across a square of as many rows
    own, own_corner = (
        (block._replace(across=1), [corner[0] + lane, *corner[1:]]) if squares else (block, corner)
    )
    with k.if_(exists):
        inputs = []
        for source, form in zip(sources, forms[len(targets) :], strict=True):
            if squares and form.kind == "array" and form.v_stride == 1 and form.x_stride not in (0, 1):
                rows = [_index(source, form, corner, u, lane) for u in range(block.across)]
                for row in rows:
                    source.data.prefetch(row + 2 * block.down)
                turned = k.team.transposed([source.data[row] for row in rows])
                inputs.append({(0, v): value for v, value in enumerate(turned)})
            else:
                inputs.append(_read(source, form, own_corner, own))
        results = {cell: function(*(values[cell] for values in inputs)) for cell in inputs[0]}
        for number, (target, form) in enumerate(zip(targets, forms, strict=False)):
            for run in _runs(form, own):
                index = _index(target, form, own_corner, *run[0])
                if squares:
                    target.data.prefetch(index + 2 * block.across)
                target.data.store_wide(
                    index, [results[cell][number] for cell in run], aligned=k.target().is_gpu
                )


apply_by_items = k.kernel(block=(128, 1))(_apply)
apply_by_teams = k.kernel(team=True)(_apply)
