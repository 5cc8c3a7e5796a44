"""The scale space's geometry. It is built in tiles, so memory stays bounded however large the photo is.

Octave 0 is the image enlarged twice, and each later one keeps the even pixels of the one before. Pixel u of
octave o therefore lies at u * 2^o / 2 - 1/4 in the image.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensight import kernel as k
from tensight.algorithms.rounding import ceil_div, round_up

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
    def words(self) -> int:
        """The length of its bitmask: `pitch` words for every `ROWS_PER_WORD` rows of the core."""
        return int(ceil_div(self.bottom - self.top, ROWS_PER_WORD) * self.pitch)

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


def as_table(tiles: Sequence[OctaveTile]) -> NDArray[np.int32]:
    return np.array(tiles, np.int32)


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


def _split_axis(size: int, longest: int) -> Iterator[tuple[int, int, int]]:
    """Split an axis evenly, at even pixels. Gives each core's start and end, and the margin before it."""
    step = round_up(ceil_div(size, ceil_div(size, longest)), 2)
    for start in range(0, size, step):
        yield start, min(start + step, size), _SEAM_MARGIN if start else _EDGE_MARGIN


def _tiles_of_octave(octave: int, width: int, height: int, longest: int) -> Iterator[OctaveTile]:
    for top, bottom, above in _split_axis(height, longest):
        for left, right, before in _split_axis(width, longest):
            columns = before + right - left + (_SEAM_MARGIN if right < width else _EDGE_MARGIN)
            rows = above + bottom - top + (_SEAM_MARGIN if bottom < height else _EDGE_MARGIN)
            # An odd number of cache-line pairs, so that a column's pixels spread over the cache's sets.
            pitch = (ceil_div(columns, 32) | 1) * 32
            core = (before, above, before + right - left, above + bottom - top)
            yield OctaveTile(octave, left - before, top - above, width, height, *core, pitch, rows + rows % 2)


def batches(width: int, height: int, budget: int) -> list[tuple[OctaveTile, ...]]:
    """An image's tiles, in groups whose pyramids fit `budget` bytes.

    An octave too large for that gives a batch for each of its tiles. The last batch has all the others, whole.
    """
    sizes = []
    width, height = 2 * width, 2 * height
    while min(width, height) >= _SMALLEST_SIDE:
        sizes.append((width, height))
        width, height = ceil_div(width, 2), ceil_div(height, 2)
    pixels = budget // (4 * LAYERS)
    result: list[tuple[OctaveTile, ...]] = []
    for octave, size in enumerate(sizes):
        whole, start, first_word = [], 0, 0
        for later in range(octave, len(sizes)):
            (tile,) = _tiles_of_octave(later, *sizes[later], max(size))
            whole.append(tile._replace(start=start, first_word=first_word))
            start, first_word = start + LAYERS * tile.layer_size, first_word + tile.words
        if start <= LAYERS * pixels:
            return [*result, tuple(whole)]
        result += [
            (tile,) for tile in _tiles_of_octave(octave, *size, int(pixels**0.5) - 2 * _SEAM_MARGIN - 64)
        ]
    return result
