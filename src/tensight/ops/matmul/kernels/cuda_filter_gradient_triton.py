# mypy: allow-untyped-decorators, allow-untyped-calls, allow-untyped-defs, allow-incomplete-defs
"""The kernel of `cuda_filter_gradient`."""

import triton
import triton.language as tl

from tensight.algorithms.split_bfloat_triton import add_product, load_terms, transposed


@triton.jit
def filter_gradient_tensor_cores(
    out, x, x_term_step, g, g_term_step, corners,
    positions, part_length, groups, channels, outputs, taps, filter_width, down, across,
    terms: tl.constexpr, height: tl.constexpr, width: tl.constexpr, chunk: tl.constexpr,
):  # fmt: skip
    """`out` is (parts, groups, outputs, taps * channels). A program sums one tile of it over a part of the positions.

    `x` and `g` have a row of (groups, channels) or (groups, outputs) for each pixel. `corners` has the first pixel of
    each position's window, whose taps are `down` and `across` pixels apart.
    """
    size = taps * channels
    row_tiles, column_tiles = tl.cdiv(size, height), tl.cdiv(outputs, width)
    rows = tl.program_id(0) % row_tiles * height + tl.arange(0, height)
    columns = tl.program_id(0) // row_tiles % column_tiles * width + tl.arange(0, width)
    matrix = tl.program_id(0) // (row_tiles * column_tiles)
    tap, group, start = rows // channels, matrix % groups, matrix // groups * part_length
    offsets = (
        (tap // filter_width * down + tap % filter_width * across) * groups + group
    ) * channels + rows % channels
    x += tl.max_contiguous(tl.multiple_of(offsets, 8), 8)[None, :]
    g += (group * outputs + columns)[None, :]
    total = tl.zeros((height, width), tl.float32)
    for first in range(start, tl.minimum(start + part_length, positions), chunk):
        at = first + tl.arange(0, chunk)
        exists = (at < positions)[:, None]
        corner = tl.load(corners + at, at < positions, 0)
        windows = load_terms(
            x + (corner * (groups * channels))[:, None], exists & (rows < size)[None, :], x_term_step, terms
        )
        gradients = load_terms(
            g + (at * (groups * outputs))[:, None], exists & (columns < outputs)[None, :], g_term_step, terms
        )
        total = add_product(total, transposed(windows), gradients)
    out += (matrix * outputs + columns)[None, :] * size + rows[:, None]
    tl.store(out, total, (rows < size)[:, None] & (columns < outputs)[None, :])
