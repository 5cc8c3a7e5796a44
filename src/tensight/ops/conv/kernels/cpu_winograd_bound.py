"""Flags the tiles in which Winograd's rounding may pass 1e-4 of the sum of an output's own terms' magnitudes.

The transforms mix a tile's 6x6 pixels, so every output carries the rounding error of the largest, even one outside
its window. Let share[o, c] be channel c's part of the sum of filter o's magnitudes. In units of that sum, and for
all filters at once, each pixel has two sizes:

    terms = the sum over c of |x[c]| * (the least share[o, c]): a window of such pixels has at least these terms
    peak = the greatest |x[c]| * share[o, c], or `terms` if that is more: the error is in proportion to it

A tile is flagged if its greatest `peak` is too large for its least `terms`. The least is taken over pixels and not
over windows, because a filter may give any pixel of a window no weight.
"""

from itertools import product
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.rounding import round_up
from tensight.array import Array, empty, launch
from tensight.ops.conv.kernels.cpu_staging import ImageRegion
from tensight.ops.conv.problem import StridedImages

_TOLERANCE = 1e-4
# A partial sum of n channels is rounded n times, which adds like a random walk: the error is a multiple of
# 2^-24 * sqrt(n) * peak. Measured, it is up to 1.3 for random filters, and 4.3 for the worst: a centre tap alone.
_AMPLIFICATION = 4.5
# A filter is dense if the least weights of its channels make up this share of its sum of magnitudes.
# In a random filter they make up 1/60.
_DENSE = 1e-3
_IGNORED = -1  # as bits, above every size when unsigned and below every size when signed


@k.kernel(subgroup=True)
def _winograd_filter_norms(norms: k.Ref, magnitudes: k.Ref, channels: k.Value, *, width: int) -> None:
    """For a panel of filters: the reciprocals of their sums of magnitudes, and 1 for those that are dense."""
    lane, panel = k.position()
    for part in range(0, width, k.target().lanes):
        total, least = k.var(0.0), k.var(0.0)
        for line in k.loop(panel * channels, (panel + 1) * channels):
            total.set(total + magnitudes[line * (2 * width) + part + lane])
            least.set(least + magnitudes[line * (2 * width) + width + part + lane])
        norms[panel * (2 * width) + part + lane] = 1 / total
        norms[panel * (2 * width) + width + part + lane] = (least >= total * _DENSE).to(k.f32)


@k.kernel(subgroup=True)
def _winograd_channel_shares(
    shares: k.Ref, norms: k.Ref, magnitudes: k.Ref, panels: k.Value, channels: k.Value, padded: k.Value, *,
    width: int
) -> None:  # fmt: skip
    """A subgroup finds one channel's least and greatest share, over all the filters of its group."""
    lane, line = k.position()
    group, channel = line // padded, line % padded
    least, greatest, dense = k.var(1.0), k.var(0.0), k.var(1.0)
    with k.if_(channel < channels):
        for panel in k.loop(group * panels, (group + 1) * panels):
            for part in range(0, width, k.target().lanes):
                at = panel * (2 * width) + part + lane
                share = magnitudes[(panel * channels + channel) * (2 * width) + part + lane] * norms[at]
                # A filter of zeros has no error. Its shares are NaN, which these comparisons pass over.
                least.set(k.where(share < least, share, least))
                greatest.set(k.where(share > greatest, share, greatest))
                dense.set(k.minimum(dense, norms[at + width]))
    shares, most = shares.shifted(group * _shares_size(padded)), k.subgroup.max(greatest)
    shares[channel], shares[padded + channel] = k.minimum(k.subgroup.min(least), most), most
    with k.if_(channel == 0):
        shares[2 * padded] = k.subgroup.min(dense)


def _shares_size(padded: Any) -> Any:
    return 2 * padded + 1


def channel_shares(magnitudes: Array) -> Array:
    """For each group: its channels' least shares, their greatest, and 1 if all its filters are dense.

    `magnitudes` is (groups, panels, channels, 2, outputs): the sum of nine weights' magnitudes, and the least of them.
    """
    (groups, panels, channels, _, width), device = magnitudes.shape, magnitudes.device
    padded = round_up(channels, device.target.lanes)
    norms = empty((groups, panels, 2, width), k.f32, device)
    shares = empty((groups, _shares_size(padded)), k.f32, device)
    launch(_winograd_filter_norms, groups * panels, norms, magnitudes, channels, width=width)
    launch(
        _winograd_channel_shares,
        groups * padded,
        shares,
        norms,
        magnitudes,
        panels,
        channels,
        padded,
        width=width,
    )
    return shares


def scratch_size(rows: int, pitch: int, lanes: int) -> int:
    """The elements that `TileBounds` needs for so many rows of pixels."""
    return 2 * rows * pitch * lanes


class TileBounds(NamedTuple):
    """In a kernel, the `terms` and `peak` of one region's pixels, and the test of each tile.

    They are compared by their bits, which orders NaN too.
    """

    scratch: k.Ref
    shares: k.Ref
    """From `channel_shares`."""
    group: k.Value
    region: ImageRegion
    """The input of whole tiles, with their borders."""
    pitch: k.Value

    def _share(self, part: int, channel: k.Operand) -> k.Value:
        """`part` is 0 for a channel's least share, 1 for its greatest, and 2 for the flag of dense filters."""
        padded = round_up(self.region.channels, k.target().lanes)
        return self.shares[self.group * _shares_size(padded) + part * padded + channel]

    @property
    def _is_dense(self) -> k.Value:
        return self._share(2, 0) != 0

    def _at(self, row: k.Operand, column: k.Operand) -> k.Value:
        """The offset of a pixel's partial `terms`: a vector in which each lane sums its own channels."""
        return (self.pitch * row + column) * k.target().lanes

    def _peaks_at(self, row: k.Value, column: k.Value) -> k.Value:
        """The offset of the vector of peaks of the 2x2 square from an even row and column."""
        return self._at(self.region.rows + (row >> 1), column)

    def _terms_at(self, row: k.Value, column: k.Value) -> k.Value:
        """The offset of a pixel's whole `terms`, next to those of its neighbours in the row."""
        return self._at(self.region.rows + (self.region.rows >> 1), 0) + row * self.pitch + column

    def add_channels(self, patch: k.Ref, channel: k.Value) -> None:
        """Accumulate the vector of channels that `patch` holds for each pixel. Channel 0 must come first."""
        lane, scratch = k.position()[0], self.scratch
        least, greatest = (self._share(part, channel + lane) for part in (0, 1))

        def add(is_first: bool) -> None:
            for row in k.loop(0, self.region.rows, 2):
                for column in k.loop(0, self.region.columns, 2):
                    places = [self._at(row + i, column + j) + lane for i, j in product(range(2), repeat=2)]
                    magnitudes = [abs(patch[at]) for at in places]
                    for at, magnitude in zip(places, magnitudes, strict=True):
                        scratch[at] = magnitude * least if is_first else k.fma(magnitude, least, scratch[at])
                    at, peak = self._peaks_at(row, column) + lane, k.maximum(*magnitudes) * greatest
                    scratch[at] = peak if is_first else k.maximum(peak, scratch[at])

        with k.if_(channel == 0):
            add(True)
        with k.else_():
            add(False)

    def sum_lanes(self, x: StridedImages, rows: k.Value, columns: k.Value) -> None:
        """After the last channels, add up each pixel's `terms`. Only so many rows and columns reach wanted outputs."""
        lane, lanes, region = k.position()[0], k.target().lanes, self.region
        # Padding has no terms. But within two steps of the image, each of its windows holds three pixels or more,
        # and a dense filter gives those weight.
        harmless = k.where(self._is_dense, 2, 0).to(k.u32)

        def steps_outside(at: k.Value, length: k.Value) -> k.Value:
            return abs(at - k.clamp(at, 0, length - 1)).to(k.i32)

        for column in k.loop(0, region.columns, lanes):
            across = steps_outside(region.left + column + lane, x.width) - 1
            for row in k.loop(0, region.rows):
                terms = k.subgroup.sums(
                    [self.scratch[self._at(row, column + n) + lane] for n in range(lanes)]
                )
                is_harmless = (across + steps_outside(region.top + row, x.height)).bits(k.u32) < harmless
                is_ignored = is_harmless | (column + lane >= columns) | (row >= rows)
                bits = k.where(is_ignored, _IGNORED, terms.bits(k.i32))
                self.scratch[self._terms_at(row, column) + lane] = bits.bits(k.f32)

    def is_flagged(self, row: k.Value, column: k.Value, depth: k.Value) -> k.Value:
        """Whether the tile from this pixel must be redone, if partial sums have `depth` channels."""
        lane, lanes, scratch = k.position()[0], k.target().lanes, self.scratch
        squares = product(range(0, 6, 2), repeat=2)
        peaks = [scratch[self._peaks_at(row + i, column + j) + lane].bits(k.i32) for i, j in squares]
        lows = []
        for j in range(0, 6, lanes):
            terms = [scratch[self._terms_at(row + i, column + j) + lane].bits(k.i32) for i in range(6)]
            peaks.append(k.where(lane < 6 - j, k.maximum(*terms), _IGNORED))
            lows += [k.where(lane < 6 - j, k.minimum(*(v.bits(k.u32) for v in terms)).bits(k.i32), _IGNORED)]
        peak = k.subgroup.max(k.maximum(*peaks)).bits(k.f32)
        needed = (peak * (k.sqrt(depth.to(k.f32)) * (_AMPLIFICATION * 2.0**-24 / _TOLERANCE))).bits(k.u32)
        flagged = k.var(~k.all_lanes(k.minimum(*(low.bits(k.u32) for low in lows), needed) == needed))
        with k.if_(flagged & self._is_dense):
            # After a ReLU, a pixel of few channels is often all zeros. Each window that holds it also holds the
            # pixel to its left or the one to its right, so for a dense filter it counts as the lesser of those.
            flagged.set(False)
            for down in k.loop(row, row + 6):
                for across in k.loop(column, column + 6):
                    columns = (k.clamp(across + step, 0, self.region.columns - 1) for step in (-1, 0, 1))
                    left, own, right = (scratch[self._terms_at(down, at)].bits(k.i32) for at in columns)
                    flagged.set(flagged | (k.maximum(own, k.minimum(left, right)).bits(k.u32) < needed))
        return flagged.get()
