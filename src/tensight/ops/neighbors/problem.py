"""The records and constants that the stages of a search share. The package's docstring explains their words."""

import math
from typing import Any, Literal, NamedTuple

Metric = Literal["l2", "cosine", "hamming"]
CodeType = Literal["float32", "float16", "int16", "int8", "uint7", "bits"]

RADIUS = 24576.0
"""The greatest length of a code. Its elements then fit 16 bits, and a score, |b|^2 / 2 - a.b, fits an int32."""
UINT7_STEP = 100
"""What 1 stands for in a "uint7" code. Up to 256 elements then have a length under 256, and products under 2^16."""
INVALID_SCORE = 1.5e9
"""Replaces |b|^2 / 2 for padding and for rows that hold NaN, so that they score above every valid row."""
MAX_VALID_SCORE = 1.4e9
"""Every valid score is below this."""
STEP_BITS = 8
"""A key is a group's best score, with this many low bits replaced by its step: its position in the bucket."""
KEYS_PER_BUCKET = 3
"""How many keys a query keeps for each bucket."""
GROUP = 8
"""The number of targets in a group."""


class DescriptorRows(NamedTuple):
    """The queries or the targets, with contiguous rows. The fields are arrays and ints, or in a kernel refs and values.

    A search takes a batch of pairs of sets, most often one pair. What is known only on the device is in its header, an
    int32 array. That holds the bits of the greatest descriptor length and of the greatest rounding error of a "uint7"
    code, and then lists with an element for each pair.
    """

    data: Any
    stride: Any
    size: Any
    """The most rows that any pair uses."""
    lengths: Any = None
    """Each row's Euclidean length, where the code needs it."""
    firsts: Any = None
    """The header's index of the list of each pair's first row. None if that row is 0."""
    sizes: Any = None
    """The header's index of the list of each pair's number of rows. None if that number is `size`."""
    selected: Any = None
    """If only some rows are used, their numbers. Pair n's are listed from `n * size`, and count from there."""


class EncodedRows(NamedTuple):
    """The codes of `size` rows of each pair, from row `start` on. Each pair's are padded to `capacity` rows."""

    start: Any
    size: Any
    capacity: Any
    words: Any
    """The codes. A word is a float, or an int32 that packs several elements."""
    half_squares: Any
    """Half of each code's squared length."""


class Buckets(NamedTuple):
    """How encoded targets are divided into buckets.

    They are cut into splits of `steps` consecutive tiles. A split has `SearchConfig.tile_groups` buckets, and each of
    its tiles gives one group to each of them.
    """

    total: Any
    """The number of buckets in all splits."""
    steps: Any
    """The number of groups in a bucket."""


class SearchConfig(NamedTuple):
    """What is compiled into a search's kernels."""

    metric: Metric
    width: int
    byte_offset: int | None
    """For descriptors of bytes, whose scale is known without measuring: what to subtract to centre them. Else None."""
    code: CodeType
    words: int
    """The number of words in a code, padding included."""
    block: int
    """The number of queries that the coarse search takes together.

    Except for tensor cores, codes are stored in blocks of this many rows, transposed so that each word's rows adjoin.
    """
    tile_groups: int
    """The number of groups in a tile of targets."""
    consecutive: int
    """How many of a group's targets are consecutive rows. It makes a group the columns that one thread holds."""

    @property
    def dimensions(self) -> int:
        return self.width * 8 if self.metric == "hamming" else self.width

    @property
    def fixed_scale(self) -> float | None:
        """The factor from descriptors to codes, if the data does not decide it."""
        if self.metric == "cosine":
            return RADIUS
        if self.byte_offset is None:
            return None
        longest = math.sqrt(self.dimensions) * (1 if self.metric == "hamming" else 128)
        return float(2.0 ** math.floor(math.log2(RADIUS / longest)))

    @property
    def rounding(self) -> float:
        """The furthest that a code lies from its scaled descriptor. For "uint7", the header has more to add."""
        if self.byte_offset is not None and (self.fixed_scale or 0) >= 1:
            return 0.0
        errors = {"int16": 0.5 * math.sqrt(self.width), "float16": RADIUS * 2.0**-11 + 1e-3}
        return errors.get(self.code, 0.0) + RADIUS * 2.0**-21

    def slack(self, lanes: int) -> float:
        """The most that a squared distance between codes is off when read from a key.

        Each float32 addition is allowed two units in the last place, which covers tensor cores' truncation.
        """
        additions = self.dimensions / lanes + 8 + (self.dimensions if self.code.startswith("float") else 0)
        return 2 * (RADIUS**2 * 2.0**-22 * additions + (2 << STEP_BITS))

    def target_position(self, bucket: Any, step: Any, steps: Any, number: Any) -> Any:
        """The position among the encoded rows of target `number` of the group at `step` in a bucket."""
        tile = (bucket // self.tile_groups * steps + step) * (self.tile_groups * GROUP)
        within = (
            number
            if self.consecutive == GROUP
            else number // self.consecutive * self.tile_groups * self.consecutive + number % self.consecutive
        )
        return tile + bucket % self.tile_groups * self.consecutive + within
