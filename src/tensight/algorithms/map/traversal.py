"""Which blocks of a map go to which thread: planned on the host, and followed in the kernel.

A block or a CPU vector that would pass the end of an axis is moved back to overlap the one before. It computes some
elements twice, and needs no mask. The schedule of a map in place chooses blocks and edges that never overlap.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, Literal, NamedTuple, TypeAlias

from tensight import kernel as k
from tensight.algorithms.rounding import ceil_div

Corner: TypeAlias = list[k.Value]
"""The coordinates of a block's first element: x, v and then the other axes."""
Edge: TypeAlias = Literal["overlap", "masked", "tail"]
"""How a CPU's row ends: its last vector overlaps the one before; its only one is masked; or a masked one follows."""

# About the trip count that the CPU device assumes for two nested loops, when it decides how many cores to use.
_PANEL_VECTORS = 150
_MOST_PANELS = 1 << 30  # in a row, which would take a terabyte


class ElementBlock(NamedTuple):
    """The elements that one thread takes, and how it stores them. It is compiled in."""

    x_size: int = 1
    v_size: int = 1
    tiled: bool = False
    """Whether v is cut into blocks too, as for a transpose. If not, a block covers the whole of v."""
    repeats: int = 1
    """Blocks that a GPU thread takes, a subgroup's width apart, so that it has enough loads in flight."""
    layers: int = 1
    """How many of the function's results go to each target; see `map_into`."""
    interleaved: bool = False
    """Whether an element's layers are neighbours in memory, and the next element's follow them."""
    edge: Edge = "overlap"
    streamed: bool = False
    """Whether the CPU uses non-temporal stores, which bypass its caches."""

    @property
    def cells(self) -> list[tuple[int, int]]:
        """The (u, v) of each element."""
        return [(u, v) for u in range(self.x_size) for v in range(self.v_size)]


def _digits(number: k.Value, bases: Sequence[k.Divisor]) -> list[k.Value]:
    """A number's mixed-radix digits, least significant first."""
    digits = []
    for base in bases[:-1]:
        number, digit = base.divide(number)
        digits.append(digit)
    return [*digits, number]


class FlatTraversal(NamedTuple):
    """Blocks are numbered, and a thread finds its block's coordinates by division. For GPUs, and tiles on the CPU."""

    bases: tuple[k.Divisor, ...]
    """The radices of a block's number. First the blocks along x or, if tiled, the blocks of a tile along x and v and
    the tiles along x and v. Then the size of each other axis."""
    last_block: Any
    last_x: Any
    last_v: Any
    """The greatest coordinates at which a block fits."""

    def _locate(self, number: k.Value, block: ElementBlock) -> tuple[Corner, k.Value]:
        """A block's corner, and whether it is needed: a tile at the edge may have blocks that lie wholly outside."""
        digits = _digits(number, self.bases)
        if not block.tiled:
            corner = [digits[0] * block.x_size, k.constant(0, number.dtype), *digits[1:]]
            return corner, k.constant(True, k.bool_)
        # Neighbouring threads share a tile, so that accesses along both x and v use whole cache lines.
        x, v = (
            (digits[2 + axis] * self.bases[axis].size + digits[axis]) * size
            for axis, size in enumerate((block.x_size, block.v_size))
        )
        is_needed = (x < self.last_x + block.x_size) & (v < self.last_v + block.v_size)
        return [k.minimum(x, self.last_x), k.minimum(v, self.last_v), *digits[4:]], is_needed

    def iterations(self, block: ElementBlock) -> Iterator[list[Corner]]:
        """Yields the corners of the blocks that this thread loads together."""
        (x, subgroup), lanes = k.position(), k.target().lanes
        if block.repeats > 1:
            first = (x & -lanes) * block.repeats + (x & lanes - 1)
            numbers = (k.minimum(first + repeat * lanes, self.last_block) for repeat in range(block.repeats))
            yield [self._locate(number, block)[0] for number in numbers]
            return
        corner, is_needed = self._locate(x if k.target().is_gpu else subgroup, block)
        with k.if_(is_needed):
            yield [corner]


class PanelTraversal(NamedTuple):
    """Each CPU subgroup loops over a panel: a few rows, or a part of one. So a short row costs no division.

    A row lies along x, and rows follow each other along the third axis.
    """

    bases: tuple[k.Divisor, ...]
    """The radices of a subgroup's number: the panels along x, those along the third axis, and each other axis."""
    width: Any
    height: Any
    """The sizes of x and of the third axis."""
    panel_width: Any
    panel_height: Any

    def iterations(self, block: ElementBlock) -> Iterator[list[Corner]]:
        """Trace the loops over this subgroup's panel, and yield this lane's corner."""
        (lane, subgroup), lanes = k.position(), k.target().lanes
        column, row, *others = _digits(subgroup, self.bases)
        left, top, v = column * self.panel_width, row * self.panel_height, k.constant(0, lane.dtype)
        right = k.minimum(self.width - left, self.panel_width) + left
        stop = right & -lanes if block.edge == "tail" else right
        with k.if_(lane < self.width) if block.edge == "masked" else nullcontext():
            for y in k.loop(top, k.minimum(self.height - top, self.panel_height) + top):
                for x in k.loop(left, stop, lanes):
                    first = k.minimum(x, self.width - lanes) if block.edge == "overlap" else x
                    yield [[lane if block.edge == "masked" else first + lane, v, y, *others]]
                if block.edge == "tail":
                    with k.if_(lane < right - stop):
                        yield [[stop + lane, v, y, *others]]


def _equal_parts(size: int, most: int) -> tuple[int, int]:
    """The size and the number of the fewest equal parts of up to `most` that cover `size`."""
    number = ceil_div(size, most)
    return ceil_div(size, number), number


def _tile_shape(block: ElementBlock, target: k.Target) -> tuple[int, int]:
    """A tile's most blocks along x and v. On CUDA it has more along the axis where the blocks are shorter."""
    if target.kind != "cuda":
        return (8, 16) if target.is_gpu else (4, 16)
    return (16, 16) if block.x_size == block.v_size else (32, 8) if block.x_size < block.v_size else (8, 32)


def plan_traversal(
    sizes: Sequence[int], block: ElementBlock, target: k.Target, lanes: int
) -> tuple[FlatTraversal | PanelTraversal, int]:
    """The traversal of axes of these sizes, and the threads to launch.

    On the CPU it counts subgroups of `lanes` instead, and there must be three axes or more.
    """
    x, v, *rest = sizes
    if not (target.is_gpu or block.tiled) and rest == [1]:
        # A single row's panels need no arithmetic on its length, which a symbolic plan would repeat at each call.
        width = _PANEL_VECTORS * lanes
        return PanelTraversal((k.divisor(_MOST_PANELS), k.divisor(1)), x, 1, width, 1), ceil_div(x, width)
    if not (target.is_gpu or block.tiled):
        vectors, panels_across = _equal_parts(ceil_div(x, lanes), _PANEL_VECTORS)
        rows, panels_down = _equal_parts(rest[0], _PANEL_VECTORS // vectors)
        bases = [panels_across, panels_down, *rest[1:]]
        return PanelTraversal(tuple(map(k.divisor, bases)), x, rest[0], vectors * lanes, rows), math.prod(
            bases
        )
    counts = [ceil_div(x, block.x_size), ceil_div(v, block.v_size)]
    if block.tiled:
        within, tiles = zip(*map(_equal_parts, counts, _tile_shape(block, target)), strict=True)
        bases = [*within, *tiles, *rest]
    else:
        bases = [counts[0], *rest]
    count = math.prod(bases)
    traversal = FlatTraversal(tuple(map(k.divisor, bases)), count - 1, x - block.x_size, v - block.v_size)
    return traversal, count if block.repeats == 1 else ceil_div(count, block.repeats * lanes) * lanes
