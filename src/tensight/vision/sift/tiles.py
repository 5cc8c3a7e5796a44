"""The scale space's geometry. It is built in tiles, so memory stays bounded however large the photo is.

Octave 0 is the image enlarged twice, and each later one keeps the even pixels of the one before. Pixel u of
octave o therefore lies at u * 2^o / 2 - 1/4 in the image.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.rounding import ceil_div, round_up
from tensight.array import Array, empty, launch
from tensight.backends import Device

LEVELS = 3
"""Scales searched in each octave."""
LAYERS = LEVELS + 3
"""Blurred images in each octave. Their differences give the levels, and a neighbour below and above."""
BASE_SIGMA = 1.6
"""The blur of an octave's first layer, in its own pixels."""
BORDER = 5
"""No keypoint is nearer than this to its octave's edge."""
ROWS_PER_WORD = 10
"""Extrema are flagged in a bitmask. A 32-bit word covers this many rows of one column, at all `LEVELS`."""

_SMALLEST_SIDE = 2 * BORDER + 4
# At an octave's edge, since flagging reads all of a word's rows, and their neighbours.
_EDGE_MARGIN = ROWS_PER_WORD + 2
# Between two tiles: as far as a descriptor reads from its keypoint.
_SEAM_MARGIN = 48


class OctaveTile(NamedTuple):
    """Part of an octave, as `LAYERS` images of `rows` by `pitch` in a batch's pyramid.

    Positions count from the tile's corner, which is pixel (`x`, `y`) of its octave. The fields are integers on the
    host, and `Value`s in a kernel.
    """

    octave: Any
    x: Any
    y: Any
    octave_width: Any
    octave_height: Any
    left: Any
    top: Any
    right: Any
    bottom: Any
    """`left` to `bottom` bound its core, the part without margins. The cores of an octave's tiles cover it once."""
    pitch: Any
    rows: Any
    start: Any = 0
    """Where it begins in the pyramid."""
    first_word: Any = 0
    """Where it begins in the batch's bitmask of extrema."""

    @property
    def layer_size(self) -> Any:
        return self.pitch * self.rows

    @property
    def words(self) -> Any:
        """The length of its bitmask: `pitch` words for every `ROWS_PER_WORD` rows of the core."""
        return ceil_div(self.bottom - self.top, ROWS_PER_WORD) * self.pitch

    def is_inside(self, x: k.Value, y: k.Value, border: int) -> k.Value:
        """Whether a position is at least `border` pixels inside the octave."""
        x, y = x + self.x, y + self.y
        inside: k.Value = (x < self.octave_width - border) & (y < self.octave_height - border)
        return k.where(inside, k.minimum(x, y) >= border, False)

    def to_image(self, x: k.Value, y: k.Value) -> tuple[k.Value, k.Value]:
        return (x + self.x) * self.pixel_size - 0.25, (y + self.y) * self.pixel_size - 0.25

    @property
    def pixel_size(self) -> k.Value:
        """2 ** (octave - 1), in the image's pixels. It is built from a float32's exponent bits."""
        size: k.Value = ((self.octave + 126) << 23).bits(k.f32)
        return size


class Batch(NamedTuple):
    """Tiles that share a pyramid: either one part of an octave, or a whole octave and all the later ones."""

    octave: int
    core: tuple[int, int, int, int] | None = None
    """The part's left, top, right and bottom, in the octave's pixels."""

    def first_tile(self, width: int, height: int) -> OctaveTile:
        """Its first tile, given the size of its octave."""
        if self.core is None:
            return _whole_tile(self.octave, width, height)
        left, top, right, bottom = self.core
        before, above, after, below = (
            _SEAM_MARGIN if is_seam else _EDGE_MARGIN
            for is_seam in (left > 0, top > 0, right < width, bottom < height)
        )
        core = before, above, before + right - left, above + bottom - top
        storage = _pitch_and_rows(core[2] + after, core[3] + below)
        return OctaveTile(self.octave, left - before, top - above, width, height, *core, *storage)

    def tiles(self, width: int, height: int) -> list[OctaveTile]:
        """All its tiles, given the size of its octave."""
        tiles = [self.first_tile(width, height)]
        for _ in range(1, octave_count(width, height) if self.core is None else 1):
            tiles.append(_next_tile(tiles[-1]))
        return tiles


def octave_count(width: int, height: int) -> int:
    """How many octaves there are from one of this size on. Each has half the last one's sides, rounded up."""
    return ((symbolic.min(width, height) - 1) // (_SMALLEST_SIDE - 1)).bit_length()


def _pitch_and_rows(columns: Any, rows: Any) -> tuple[Any, Any]:
    """A pitch is an odd number of cache-line pairs, so that a column's pixels spread over the cache's sets."""
    return (columns + 31) // 64 * 64 + 32, (rows + 1) // 2 * 2


def _whole_tile(octave: Any, width: Any, height: Any, start: Any = 0, first_word: Any = 0) -> OctaveTile:
    edge = _EDGE_MARGIN
    pitch, rows = _pitch_and_rows(width + 2 * edge, height + 2 * edge)
    core = edge, edge, edge + width, edge + height
    return OctaveTile(octave, -edge, -edge, width, height, *core, pitch, rows, start, first_word)


def _next_tile(tile: OctaveTile) -> OctaveTile:
    """The whole of the next octave, placed after this tile. It serves both the host and a kernel."""
    size = ceil_div(tile.octave_width, 2), ceil_div(tile.octave_height, 2)
    return _whole_tile(
        tile.octave + 1, *size, tile.start + LAYERS * tile.layer_size, tile.first_word + tile.words
    )


@k.kernel(subgroup=True)
def _sift_write_tiles(table: k.Ref, first: OctaveTile, count: k.Value) -> None:
    """One thread derives the later tiles from the first, so that a new size of image needs no upload."""
    fields = [k.var(field) for field in first]
    for number in k.loop(0, count):
        tile = OctaveTile(*(field.get() for field in fields))
        with k.subgroup.once():
            table.store_wide(number * len(tile), tile)
        for field, value in zip(fields, _next_tile(tile), strict=True):
            field.set(value)


def as_table(tiles: Sequence[OctaveTile], device: Device) -> Array:
    """A batch's tiles on the device, one in each row."""
    table = empty((len(tiles), len(OctaveTile._fields)), k.i32, device)
    launch(_sift_write_tiles, 1, table, tiles[0], len(tiles))
    return table


def from_table(table: k.Ref, number: k.Value) -> OctaveTile:
    return OctaveTile(
        *(table[number * len(OctaveTile._fields) + field] for field in range(len(OctaveTile._fields)))
    )


def tile_of_word(table: k.Ref, tile_count: k.Value, word: k.Value) -> k.Value:
    """The number of the tile that a word of the bitmask belongs to."""
    number = k.var(0)
    with k.while_(
        lambda: (
            (number + 1 < tile_count) & (word >= _first_word(table, k.minimum(number + 1, tile_count - 1)))
        )
    ):
        number.set(number + 1)
    return number.get()


def _first_word(table: k.Ref, number: k.Value) -> k.Value:
    return table[number * len(OctaveTile._fields) + OctaveTile._fields.index("first_word")]


def _split_axis(size: int, longest: int) -> Iterator[tuple[int, int]]:
    """Split an axis evenly, at even pixels. Gives each part's start and end."""
    step = round_up(ceil_div(size, ceil_div(size, longest)), 2)
    return ((start, min(start + step, size)) for start in range(0, size, step))


def _fits(width: int, height: int, pixels: int) -> bool:
    """Whether a layer of this octave and of each later one have at most so many pixels in all."""
    for _ in range(octave_count(width, height)):
        pitch, rows = _pitch_and_rows(width + 2 * _EDGE_MARGIN, height + 2 * _EDGE_MARGIN)
        pixels, width, height = pixels - pitch * rows, (width + 1) // 2, (height + 1) // 2
    return pixels >= 0


def batches(width: int, height: int, budget: int) -> list[Batch]:
    """An image's batches, whose pyramids each fit `budget` bytes.

    An octave too large for that gives a batch for each of its tiles. The last batch has all the others, whole.
    """
    width, height, pixels = 2 * width, 2 * height, budget // (4 * LAYERS)
    result: list[Batch] = []
    for octave in range(octave_count(width, height)):
        if _fits(width, height, pixels):
            return [*result, Batch(octave)]
        longest = int(pixels**0.5) - 2 * _SEAM_MARGIN - 64
        result += [
            Batch(octave, (left, top, right, bottom))
            for top, bottom in _split_axis(height, longest)
            for left, right in _split_axis(width, longest)
        ]
        width, height = ceil_div(width, 2), ceil_div(height, 2)
    return result
