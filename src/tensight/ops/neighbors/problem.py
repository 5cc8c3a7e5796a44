"""The shapes and constants that the stages of a search agree on."""

import math
from typing import Any, Literal, NamedTuple

Metric = Literal["l2", "cosine", "hamming"]
Code = Literal["float32", "float16", "int16", "int8", "bits"]

RADIUS = 24576.0
"""No code is longer. Its elements then fit 16 bits, and a score, |b|^2 / 2 - a.b, fits an int32."""
NEVER = 1.5e9
"""Stands for |b|^2 / 2 in padding and in rows that hold NaN: above every real score."""
WORST_REAL = 1.4e9
STEP_BITS = 8
"""A key is a group's best score with its step in the stream written over this many low bits."""
DEPTH = 3
"""Keys kept for each query and stream."""
GROUP = 8
"""Targets in a group."""


class Rows(NamedTuple):
    """Descriptors with unit column stride. A launch holds arrays and integers; a kernel sees refs and values.

    A search takes a batch of pairs, most often of one. What it knows only on the device is in its header: an
    int32 array that starts with the bits of the greatest length.
    """

    data: Any
    stride: Any
    size: Any
    """The most that a pair uses."""
    lengths: Any = None
    """Each row's Euclidean length, where the code needs it."""
    firsts: Any = None
    """Where the header lists the row that each pair starts at, unless that is 0."""
    sizes: Any = None
    """Where it lists how many each pair uses, unless that is `size`."""
    picks: Any = None
    """If only some rows are used, their numbers. Pair n's are listed from `n * size`, and count from there."""


class Piece(NamedTuple):
    """The codes of each pair's `size` rows from `start` on, padded to `room`."""

    start: Any
    size: Any
    room: Any
    words: Any
    halves: Any
    """Half of each code's squared length."""


class Streams(NamedTuple):
    """A piece of targets, cut into splits of `steps` tiles. Each tile gives one group to each of the split's
    `Scheme.classes` streams.
    """

    total: Any
    steps: Any


class Scheme(NamedTuple):
    """What is compiled into a search's kernels."""

    metric: Metric
    width: int
    byte_offset: int | None
    """What centres the descriptors, if they are bytes that need no measuring."""
    code: Code
    words: int
    """Elements in a code, padding included."""
    block: int
    """Queries that are screened together. Portable codes are stored in blocks of this many rows, word by word."""
    classes: int
    run: int
    """Members of a group that are neighbours: as many as one item holds of a tile's columns."""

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
        """The furthest that a code lies from its scaled descriptor."""
        if self.byte_offset is not None and (self.fixed_scale or 0) >= 1:
            return 0.0
        rounded = {"int16": 0.5 * math.sqrt(self.width), "float16": RADIUS * 2.0**-11 + 1e-3}.get(
            self.code, 0.0
        )
        return rounded + RADIUS * 2.0**-21

    def slack(self, lanes: int) -> float:
        """The most that a squared distance between codes is off when read from a key.

        Each float32 addition is allowed two units in the last place, which covers tensor cores' truncation.
        """
        additions = self.dimensions / lanes + 8 + (self.dimensions if self.code.startswith("float") else 0)
        return 2 * (RADIUS**2 * 2.0**-22 * additions + (2 << STEP_BITS))

    def member(self, stream: Any, step: Any, steps: Any, member: Any) -> Any:
        """The position in its piece of a group's member."""
        tile = (stream // self.classes * steps + step) * (self.classes * GROUP)
        within = (
            member if self.run == GROUP else member // self.run * self.classes * self.run + member % self.run
        )
        return tile + stream % self.classes * self.run + within
