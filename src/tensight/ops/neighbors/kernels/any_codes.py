"""Measures descriptors, and rounds them to the codes that the coarse search multiplies."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from tensight import kernel as k
from tensight.ops.neighbors.kernels.any_exact import batch_size, columns, lengths
from tensight.ops.neighbors.problem import (
    GROUP,
    INVALID_SCORE,
    RADIUS,
    UINT7_STEP,
    DescriptorRows,
    EncodedRows,
    SearchConfig,
)


def _each_side(sizes: Sequence[k.Value]) -> Iterator[tuple[int, k.Value]]:
    """Divide one launch's subgroups between the queries and the targets, `sizes[side]` for each.

    Yields each side, under the condition that this subgroup serves it, and the subgroup's number within that side.
    """
    _, subgroup = k.position()
    for side, size in enumerate(sizes):
        with k.if_((subgroup >= 0) & (subgroup < size)):
            yield side, subgroup
        subgroup = subgroup - size


def _elements(
    rows: DescriptorRows, members: Sequence[k.Value], column: k.Value, exists: k.Value | None
) -> list[k.Value]:
    return [rows.data.load(row * rows.stride + column, exists).to(k.f32) for row in members]


@k.kernel(subgroup=True)
def measure_descriptors(sides: tuple[DescriptorRows, ...], header: k.Ref, *, width: int) -> None:
    """Store each row's length, and in `header[0]` the bits of the greatest finite one. A subgroup takes a group."""
    lane, _ = k.position()
    for side, group in _each_side([(rows.size + GROUP - 1) // GROUP for rows in sides]):
        rows = sides[side]
        for first in k.loop(group * GROUP, (group + 1) * GROUP, batch_size()):
            members = [k.minimum(first + member, rows.size - 1) for member in range(batch_size())]
            length = lengths(partial(_elements, rows, members), width, any_scale=rows.data.dtype == k.f32)
            with k.if_((lane < len(members)) & (first + lane < rows.size)):
                rows.lengths[first + lane] = length
            greatest = k.subgroup.max(k.where(k.is_finite(length), length.bits(k.i32), 0))
            with k.subgroup.once():
                header.atomic("max", 0, greatest)


def _is_usable(length: k.Value, config: SearchConfig) -> k.Value:
    """False for a row that holds NaN or infinity, and under the cosine metric for one without a direction."""
    return k.is_finite(length) & (length >= 2.0**-126) if config.metric == "cosine" else k.is_finite(length)


@k.kernel(block=(32, 8))
def normalise_descriptors(unit_rows: k.Ref, rows: DescriptorRows, *, config: SearchConfig) -> None:
    """Scale each row to length 1, or fill it with NaN if it is not usable."""
    column, row = k.position()
    length = rows.lengths[row]
    unit = rows.data[row * rows.stride + column] / length
    unit_rows[row * config.width + column] = k.where(_is_usable(length, config), unit, math.nan)


def scale(header: k.Ref, config: SearchConfig) -> k.Operand:
    """The factor from descriptors to codes."""
    # Both sides are divided by 8, because WebGPU divides accurately only by numbers under 2^126.
    return config.fixed_scale or (RADIUS / 8) / k.maximum(header[0].bits(k.f32) * 0.125, 1e-30)


def for_pair(
    rows: DescriptorRows, codes: EncodedRows, pair: k.Value, header: k.Ref
) -> tuple[DescriptorRows, EncodedRows]:
    """Narrow `rows` and `codes` to one pair of the batch. The codes' size is negative if the pair ends before them."""
    if rows.firsts is not None:
        first = header[rows.firsts + pair].to(pair.dtype)
        lengths = None if rows.lengths is None else rows.lengths.shifted(first)
        rows = rows._replace(data=rows.data.shifted(first * rows.stride), lengths=lengths)
    if rows.sizes is not None:
        codes = codes._replace(size=k.minimum(codes.size, header[rows.sizes + pair] - codes.start))
    return rows, codes


def source_row(rows: DescriptorRows, codes: EncodedRows, pair: k.Value, position: k.Value) -> k.Value:
    """The descriptor's row for the code at `position`."""
    row: k.Value = codes.start + position
    return row if rows.selected is None else rows.selected[pair * rows.size + row] - pair * rows.size


def _encode_row(
    rows: DescriptorRows,
    codes: EncodedRows,
    pair: k.Value,
    position: k.Value,
    header: k.Ref,
    config: SearchConfig,
    unsigned: bool,
) -> None:
    factor = scale(header, config)
    row = source_row(rows, codes, pair, k.minimum(position, codes.size - 1))
    slot = pair * codes.capacity + position
    usable = position < codes.size
    if rows.lengths is not None:
        usable &= _is_usable(rows.lengths[row], config)

    def raw(column: k.Value) -> k.Value:
        element: k.Value = rows.data.load(row * rows.stride + column, usable & (column < config.width))
        return element

    def scaled(column: k.Value) -> k.Value:
        if config.metric == "hamming":
            return (raw(column >> 3) >> (column & 7) & 1).to(k.f32) * factor
        offset = k.where(usable & (column < config.width), config.byte_offset, 0) if config.byte_offset else 0
        return (raw(column) - offset).to(k.f32) * factor

    square, error = k.var(0.0), k.var(0.0)
    for word, exists in columns(config.words):
        # Which columns share a word does not matter, so they are taken `words` apart, which keeps the loads contiguous.
        if config.code == "bits":
            parts = []
            value = k.add_up((raw(word + byte * config.words) & 255) << 8 * byte for byte in range(4))
        elif config.code == "int8":
            parts = [scaled(word + byte * config.words) for byte in range(4)]
            centred = [(part * (1 / factor)).to(k.i32) + 128 * unsigned for part in parts]
            value = k.add_up((element & 255) << 8 * byte for byte, element in enumerate(centred))
        elif config.code == "uint7":
            exact = [scaled(word + byte * config.words) for byte in range(4)]
            steps = [k.clamp(k.rint(element * (1 / UINT7_STEP)), 0.0, 127.0) for element in exact]
            parts = [step * UINT7_STEP for step in steps]
            value = k.add_up(step.to(k.i32) << 8 * byte for byte, step in enumerate(steps))
        elif config.code == "int16":
            parts = [k.rint(scaled(word)), k.rint(scaled(word + config.words))]
            value = parts[0].to(k.i32) & 0xFFFF | parts[1].to(k.i32) << 16
        else:
            value = _round_to_half(scaled(word)) if config.code == "float16" else scaled(word)
            parts = [value]
        with k.if_(k.constant(True, k.bool_) if exists is None else exists):
            for part in parts:
                square.set(square + part * part)
            if config.code == "uint7":
                error.set(error + k.add_up((a - b) * (a - b) for a, b in zip(parts, exact, strict=True)))
            if config.code == "float16":
                codes.words[slot * config.words + word] = value
            else:
                block, within = slot // config.block, slot % config.block
                codes.words[(block * config.words + word) * config.block + within] = value
    half_square = k.where(usable, k.subgroup.sum(square.get()) * 0.5, INVALID_SCORE)
    with k.subgroup.once():
        codes.half_squares[slot] = half_square
    if config.code == "uint7":  # its worst case would leave several times as many groups in doubt
        bits = (k.sqrt(k.subgroup.sum(error.get())) * 1.001).bits(k.i32)
        with k.subgroup.once(), k.if_(bits > header[1]):
            header.atomic("max", 1, bits)


def _round_to_half(value: k.Value) -> k.Value:
    """Round to float16's 11 significant bits, so that a code's length is that of what gets stored."""
    return ((value.bits(k.i32) + 0x1000) & -0x2000).bits(k.f32)


@k.kernel(subgroup=True)
def encode_descriptors(
    rows: DescriptorRows, codes: EncodedRows, header: k.Ref, *, config: SearchConfig, unsigned: bool
) -> None:
    """A subgroup encodes one row, or pads one. An `unsigned` code of bytes has 128 added to each."""
    _, slot = k.position()
    pair, position = slot // codes.capacity, slot % codes.capacity
    rows, codes = for_pair(rows, codes, pair, header)
    # Where sizes vary, the coarse search skips blocks and tiles that are all padding. A tile is no longer than a
    # block, so one block of padding is enough.
    with k.if_(
        (codes.size > 0) & (position < (codes.capacity if rows.sizes is None else codes.size + config.block))
    ):
        _encode_row(rows, codes, pair, position, header, config, unsigned)
