"""Measures descriptors, and rounds them to the codes that the screen multiplies."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from tensight import kernel as k
from tensight.ops.neighbors.kernels.any_exact import batch_size, columns, lengths
from tensight.ops.neighbors.problem import GROUP, NEVER, RADIUS, Piece, Rows, Scheme


def _shares(sizes: Sequence[k.Value]) -> Iterator[tuple[int, k.Value]]:
    """Deal the subgroups out to the queries and the targets, which saves a launch. Gives the side, and the subgroup's
    number within it.
    """
    _, subgroup = k.position()
    for side, size in enumerate(sizes):
        with k.if_((subgroup >= 0) & (subgroup < size)):
            yield side, subgroup
        subgroup = subgroup - size


def _elements(
    rows: Rows, members: Sequence[k.Value], column: k.Value, exists: k.Value | None
) -> list[k.Value]:
    return [rows.data.load(row * rows.stride + column, exists).to(k.f32) for row in members]


@k.kernel(subgroup=True)
def measure(sides: tuple[Rows, ...], header: k.Ref, *, width: int) -> None:
    """A subgroup for each `GROUP` rows. `header[0]` gets the bits of the greatest finite length."""
    lane, _ = k.position()
    for side, group in _shares([(rows.size + GROUP - 1) // GROUP for rows in sides]):
        rows = sides[side]
        for first in k.loop(group * GROUP, (group + 1) * GROUP, batch_size()):
            members = [k.minimum(first + member, rows.size - 1) for member in range(batch_size())]
            length = lengths(partial(_elements, rows, members), width, any_scale=rows.data.dtype == k.f32)
            with k.if_((lane < len(members)) & (first + lane < rows.size)):
                rows.lengths[first + lane] = length
            greatest = k.subgroup.greatest(k.where(k.is_finite(length), length.bits(k.i32), 0))
            with k.subgroup.once():
                header.atomic("max", 0, greatest)


def _is_usable(length: k.Value, scheme: Scheme) -> k.Value:
    """False for a row that holds NaN or infinity, and under the cosine metric for one without a direction."""
    return k.is_finite(length) & (length >= 2.0**-126) if scheme.metric == "cosine" else k.is_finite(length)


@k.kernel(block=(32, 8))
def normalise(units: k.Ref, rows: Rows, *, scheme: Scheme) -> None:
    """Rows scaled to length 1, or else filled with NaN."""
    column, row = k.position()
    length = rows.lengths[row]
    unit = rows.data[row * rows.stride + column] / length
    units[row * scheme.width + column] = k.where(_is_usable(length, scheme), unit, math.nan)


def scale(header: k.Ref, scheme: Scheme) -> k.Operand:
    """The factor from descriptors to codes."""
    # By eighths, because WebGPU divides accurately only by numbers under 2^126.
    return scheme.fixed_scale or (RADIUS / 8) / k.maximum(header[0].bits(k.f32) * 0.125, 1e-30)


def of_pair(rows: Rows, piece: Piece, pair: k.Value, header: k.Ref) -> tuple[Rows, Piece]:
    """One pair's rows, and its piece with the size that is in use, which may be negative."""
    if rows.firsts is not None:
        first = header[rows.firsts + pair].to(pair.dtype)
        lengths = None if rows.lengths is None else rows.lengths.shifted(first)
        rows = rows._replace(data=rows.data.shifted(first * rows.stride), lengths=lengths)
    if rows.sizes is not None:
        piece = piece._replace(size=k.minimum(piece.size, header[rows.sizes + pair] - piece.start))
    return rows, piece


def source_row(rows: Rows, piece: Piece, pair: k.Value, position: k.Value) -> k.Value:
    row: k.Value = piece.start + position
    return row if rows.picks is None else rows.picks[pair * rows.size + row] - pair * rows.size


def _encode_row(
    rows: Rows,
    piece: Piece,
    pair: k.Value,
    position: k.Value,
    factor: k.Operand,
    scheme: Scheme,
    unsigned: bool,
) -> None:
    row = source_row(rows, piece, pair, k.minimum(position, piece.size - 1))
    place = pair * piece.room + position
    usable = position < piece.size
    if rows.lengths is not None:
        usable &= _is_usable(rows.lengths[row], scheme)

    def raw(column: k.Value) -> k.Value:
        element: k.Value = rows.data.load(row * rows.stride + column, usable & (column < scheme.width))
        return element

    def scaled(column: k.Value) -> k.Value:
        if scheme.metric == "hamming":
            return (raw(column >> 3) >> (column & 7) & 1).to(k.f32) * factor
        offset = k.where(usable & (column < scheme.width), scheme.byte_offset, 0) if scheme.byte_offset else 0
        return (raw(column) - offset).to(k.f32) * factor

    square = k.var(0.0)
    for word, exists in columns(scheme.words):
        # Which columns share a word does not matter, so they are taken a code's length apart, by plain loads.
        if scheme.code == "bits":
            parts = []
            value = k.add_up((raw(word + byte * scheme.words) & 255) << 8 * byte for byte in range(4))
        elif scheme.code == "int8":
            parts = [scaled(word + byte * scheme.words) for byte in range(4)]
            centred = [(part * (1 / factor)).to(k.i32) + 128 * unsigned for part in parts]
            value = k.add_up((element & 255) << 8 * byte for byte, element in enumerate(centred))
        elif scheme.code == "int16":
            parts = [k.rint(scaled(word)), k.rint(scaled(word + scheme.words))]
            value = parts[0].to(k.i32) & 0xFFFF | parts[1].to(k.i32) << 16
        else:
            value = _round_to_half(scaled(word)) if scheme.code == "float16" else scaled(word)
            parts = [value]
        with k.if_(k.constant(True, k.bool_) if exists is None else exists):
            for part in parts:
                square.set(square + part * part)
            if scheme.code == "float16":
                piece.words[place * scheme.words + word] = value
            else:
                block, within = place // scheme.block, place % scheme.block
                piece.words[(block * scheme.words + word) * scheme.block + within] = value
    half = k.where(usable, k.subgroup.total(square.get()) * 0.5, NEVER)
    with k.subgroup.once():
        piece.halves[place] = half


def _round_to_half(value: k.Value) -> k.Value:
    """To float16's 11 significant bits, so that a code's length is that of what gets stored."""
    return ((value.bits(k.i32) + 0x1000) & -0x2000).bits(k.f32)


@k.kernel(subgroup=True)
def encode(rows: Rows, piece: Piece, header: k.Ref, *, scheme: Scheme, unsigned: bool) -> None:
    """A subgroup for each row of the piece, padding included. An `unsigned` code of bytes has 128 added to each."""
    _, place = k.position()
    pair, position = place // piece.room, place % piece.room
    rows, piece = of_pair(rows, piece, pair, header)
    # Where sizes vary, the screen skips blocks that are all padding. A tile is no longer than a block.
    with k.if_(
        (piece.size > 0) & (position < (piece.room if rows.sizes is None else piece.size + scheme.block))
    ):
        _encode_row(rows, piece, pair, position, scale(header, scheme), scheme, unsigned)
