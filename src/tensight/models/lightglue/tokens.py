"""Kernels that give each token a subgroup.

The public `layer_norm` and reductions share a row among more threads when rows are few, which changes the order of
their sums. These keep one order, so that a pair's bits do not depend on its batch or on its padding.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.array import Array, empty, launch
from tensight.graph import primitive
from tensight.kernel.math.elementary import gaussian_tail, log

_EPSILON = 1e-5
_LOWEST = -1e30  # below any score, and finite, since WebGPU has no infinite constants


@k.kernel(subgroup=True)
def _lightglue_hidden(
    out: k.Ref, first: k.Ref, pitch: k.Value, second: k.Ref, norm: k.Ref, *, width: int, run: int
) -> None:
    """It is fast because a row is read once and written once, and in between stays in local memory."""
    (lane, row), step = k.position(), run * k.target().lanes
    kept, total, squares = k.local(width // k.target().lanes, k.f32), k.var(0.0), k.var(0.0)

    def iterations() -> Any:
        """Unrolled on a GPU, where the row then stays in registers."""
        return range(width // step) if k.target().is_gpu else k.loop(0, width // step)

    def load(source: k.Ref, start: k.Operand, number: k.Operand) -> list[k.Value]:
        return source.load_wide(start + number * step + lane * run, run, aligned=True)

    for number in iterations():
        values = list(
            map(k.Value.__add__, load(first, row * pitch, number), load(second, row * width, number))
        )
        kept.store_wide(number * run, values)
        total.set(total + k.add_up(values))
    mean = k.subgroup.sum(total.get()) * (1 / width)
    for number in iterations():
        squares.set(squares + k.add_up((x - mean) * (x - mean) for x in kept.load_wide(number * run, run)))
    scale = 1.0 / k.sqrt(k.subgroup.sum(squares.get()) * (1 / width) + _EPSILON)
    for number in iterations():
        parts = zip(
            kept.load_wide(number * run, run), load(norm, 0, number), load(norm, width, number), strict=True
        )
        normal = [k.fma((x - mean) * scale, gain, bias) for x, gain, bias in parts]
        gelus = [k.maximum(x, 0.0) - abs(x) * gaussian_tail(x, rough=True) for x in normal]
        out.store_wide(row * width + number * step + lane * run, gelus, aligned=True)


@primitive
def hidden_layer(first: Array, second: Array, norm: Array) -> Array:
    """`gelu(layer_norm(first + second, *norm))` of (tokens, width) arrays. The rows of `first` may lie apart."""
    (tokens, width), out = second.shape, empty(second.shape, second.dtype, second.device)
    run = 4 if second.device.target.is_gpu else 1
    launch(_lightglue_hidden, tokens, out, first, first.strides[0], second, norm, width=int(width), run=run)
    return out


class _Scores(NamedTuple):
    """(sets, rows, columns) similarities, of which each set's first few columns are not padding, as its count says."""

    values: Any
    rows: Any
    columns: Any
    counts: Any
    count_stride: Any


def _scores(similarities: Array, counts: Array) -> _Scores:
    return _Scores(similarities, similarities.shape[1], similarities.shape[2], counts, counts.strides[0])


def _scan_row(scores: _Scores, visit: Callable[[k.Value, k.Value, k.Value], None]) -> None:
    """Call `visit` with each column of this lane, its similarity, and whether it exists."""
    (lane, row), lanes = k.position(), k.target().lanes
    count = scores.counts[row // scores.rows * scores.count_stride]
    for first in k.loop(0, count, lanes):
        exists = first + lane < count
        visit(
            first + lane,
            k.where(exists, scores.values.load(row * scores.columns + first + lane, exists), _LOWEST),
            exists,
        )


@k.kernel(subgroup=True)
def _lightglue_row_terms(out: k.Ref, scores: _Scores, logits: k.Ref) -> None:
    row, peak, total = k.position()[1], k.var(_LOWEST), k.var(0.0)
    _scan_row(scores, lambda _, value, __: peak.set(k.maximum(peak, value)))
    highest, logit = k.subgroup.max(peak.get()), logits[row]
    _scan_row(scores, lambda _, value, __: total.set(total + k.fast_exp(value - highest)))
    divisor = k.subgroup.sum(total.get()) * (1.0 + k.exp(-abs(logit)))
    with k.subgroup.once():
        out[row] = k.minimum(logit, 0.0) - highest - log(divisor)


@k.kernel(subgroup=True)
def _lightglue_best_columns(
    out: tuple[k.Ref, k.Ref], scores: _Scores, row_terms: k.Ref, column_terms: k.Ref
) -> None:
    row, best, place = k.position()[1], k.var(_LOWEST), k.var(0, k.i32)
    start = row // scores.rows * scores.columns

    def visit(column: k.Value, value: k.Value, exists: k.Value) -> None:
        score = 2.0 * value + column_terms.load(start + column, exists)
        place.set(k.where(score > best, column.to(k.i32), place))
        best.set(k.maximum(best, score))

    _scan_row(scores, visit)
    highest = k.subgroup.max(best.get())
    first = k.subgroup.min(k.where(best == highest, place, scores.columns.to(k.i32) - 1))
    with k.subgroup.once():
        out[0][row], out[1][row] = first, k.exp(highest + row_terms[row])


@primitive
def row_terms(similarities: Array, counts: Array, logits: Array) -> Array:
    """Each row's own term of the log assignment: its log matchability, less the log of its softmax's divisor.

    Args:
        similarities: (sets, rows, columns). Like `logits`, it is contiguous.
        counts: (sets,): how many of a set's columns are not padding.
        logits: (sets, rows): of each row's matchability.
    """
    out = empty(logits.shape, k.f32, logits.device)
    launch(_lightglue_row_terms, out.size, out, _scores(similarities, counts), logits)
    return out


@primitive
def best_columns(similarities: Array, counts: Array, own: Array, others: Array) -> tuple[Array, Array]:
    """Each row's most likely column, and that match's score. `own` and `others` are both sides' `row_terms`."""
    out = empty(own.shape, k.i32, own.device), empty(own.shape, k.f32, own.device)
    launch(
        _lightglue_best_columns,
        own.size,
        out,
        _scores(similarities, counts),
        own,
        others,
    )
    return out
