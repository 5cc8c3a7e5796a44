"""Recognises activations, layer norm and attention that were spelled out, as exporters and users do.

The last node of a pattern is replaced. The others are dropped later, unless something else reads them.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial

from tensight import kernel as k
from tensight.algorithms.axes import broadcast_strides
from tensight.algorithms.copy import copy
from tensight.algorithms.views import reshaped_view
from tensight.array import Array
from tensight.backends import ArraySpec
from tensight.graph.nodes import Graph, Node, Uses, is_same_view, layout_of
from tensight.ops.attention.api import MAX_HEAD, attend
from tensight.ops.conv.lower import convolution
from tensight.ops.elementwise.expression import Expression, ExpressionStep, elementwise
from tensight.ops.matmul.api import product
from tensight.ops.reduction.api import reduced
from tensight.ops.reduction.normalization.api import normalized
from tensight.transforms.passes.terms import Call, Term, Terms, is_near, is_number

_LONGEST_EPILOGUE = 6  # nodes before an activation: a batch norm's, and a residual

Replacement = tuple[Node, Callable[[], Array]]
"""A node, and what makes its result."""


def _is(terms: Terms, term: Term, x: Term, scale: float, shift: float, dtype: k.DType) -> bool:
    """Whether a term is `x * scale + shift`."""
    return any(
        terms.is_same(found.term, x)
        and is_near(found.scale, scale, dtype)
        and is_near(found.shift, shift, dtype)
        for found in terms.affine_forms(term)
    )


def _clipped(terms: Terms, term: Term) -> tuple[Term, float] | None:
    """What is clipped to between 0 and a positive number, and that number."""
    if (upper := terms.args(term, "minimum")) and (lower := terms.args(upper[0], "maximum")):
        is_clip = is_number(lower[1]) and lower[1] == 0 and is_number(upper[1]) and 0 < upper[1] < math.inf
        return (lower[0], float(upper[1])) if is_clip else None
    return None


def _gated(terms: Terms, x: Term, gate: Term, factor: float, dtype: k.DType) -> str | None:
    """The activation that `x * gate * factor` is."""
    inner, scale, shift = terms.affine(gate)
    scale, shift = scale * factor, shift * factor
    if args := terms.args(inner, "erf"):
        is_halved = is_near(scale, 0.5, dtype) and is_near(shift, 0.5, dtype)
        return "gelu" if is_halved and _is(terms, args[0], x, math.sqrt(0.5), 0, dtype) else None
    if shift:
        return None
    for rule, name in (("sigmoid", "silu"), ("hardsigmoid", "hardswish")):
        if args := terms.args(inner, rule):
            return name if scale == 1 and terms.is_same(args[0], x) else None
    if (clip := _clipped(terms, inner)) and is_near(scale * clip[1], 1, dtype):
        return "hardswish" if _is(terms, clip[0], x, clip[1] / 6, clip[1] / 2, dtype) else None
    return None


def _activations(terms: Terms, result: Array) -> Iterator[tuple[str | None, Term]]:
    """Guesses at the activation that a result is, each with its argument."""
    (inner, factor, shift), dtype = terms.affine(result), result.dtype
    if shift:
        return
    if (clip := _clipped(terms, inner)) and is_near(factor * clip[1], 1, dtype):
        for x, scale, offset in terms.affine_forms(clip[0]):
            if is_near(scale, clip[1] / 6, dtype) and is_near(offset, clip[1] / 2, dtype):
                yield "hardsigmoid", x
    pair = terms.args(inner, "multiply")
    for x, gate in (pair, pair[::-1]) if pair else ():
        yield _gated(terms, x, gate, factor, dtype), x
        if (step := terms.scaled(x)) and not step.shift:  # as in 0.5 * x * (1 + erf(...))
            yield _gated(terms, step.term, gate, factor * step.scale, dtype), step.term


def _follows_product(terms: Terms, x: Array) -> bool:
    """Whether an array comes from a convolution or a product, by way of a few elementwise nodes."""
    for _ in range(_LONGEST_EPILOGUE):
        node = terms.uses.producer.get(x.buffer)
        if node is None or node.primitive is not elementwise:
            return node is not None and node.primitive in (convolution, product)
        x = max(node.operands, key=lambda each: each.size)
    return False


def _activation(terms: Terms, node: Node) -> Replacement | None:
    """Other elementwise chains keep the bits that they have uncompiled, and are one kernel anyway."""
    result = node.results[0]
    for name, x in _activations(terms, result):
        if (
            name
            and type(x) is Array
            and (x.dtype, x.shape) == (result.dtype, result.shape)
            and _follows_product(terms, x)
        ):
            steps = ExpressionStep(None, (), (x.dtype,)), ExpressionStep(name, (0,), (x.dtype,) * 2)
            spec = ArraySpec(result.shape, result.strides, result.dtype)
            return node, lambda: elementwise(Expression(steps, (1,)), (x,), (spec,))[0]  # noqa: B023
    return None


def _mean(terms: Terms, term: Term) -> tuple[Array, int] | None:
    """What a term is the mean of, and the one axis of that mean, which is kept."""
    node = terms.producer(terms.opened(term))
    if node is None or node.primitive is not reduced or node.args[0] != "mean":
        return None
    x, kept = node.operands[0], node.results[0].shape
    axes = [axis for axis in range(x.ndim) if len(kept) == x.ndim and kept[axis] != x.shape[axis]]
    return (x, axes[0]) if len(axes) == 1 and x.size else None


def _vector_along(terms: Terms, result: Array, rule: str, axis: int) -> tuple[Node, Array] | None:
    """The only user of a result, if it applies a rule with a vector along the axis; and that vector."""
    user = terms.uses.only_user(result)
    if user is None or user.primitive is not elementwise or layout_of(user.results[0]) != layout_of(result):
        return None
    pair = terms.args(user.results[0], rule)
    for own, other in (pair, pair[::-1]) if pair else ():
        if type(own) is type(other) is Array and is_same_view(own, result) and other.dtype == result.dtype:
            steps = broadcast_strides(other, result.ndim)
            if [n for n, step in enumerate(steps) if step] == [axis]:
                return user, other.restrided((result.shape[axis],), (steps[axis],))
    return None


def _layer_norm(terms: Terms, node: Node) -> Replacement | None:
    """(x - mean) / sqrt(mean((x - mean) ** 2) + eps), and then any weight and bias."""
    result = node.results[0]
    narrowed = terms.args(result, "astype")
    quotient = terms.args(narrowed[0] if narrowed else result, "divide")
    if not (
        quotient
        and (root := terms.args(quotient[1], "sqrt"))
        and (pair := terms.args(quotient[0], "subtract"))
    ):
        return None
    variance, scale, eps = terms.affine(root[0])
    x, first, second = pair[0], _mean(terms, pair[1]), _mean(terms, variance)
    if not (
        first and second and first[1] == second[1] and terms.is_same(first[0], x) and scale == 1 and eps >= 0
    ):
        return None
    squared = terms.args(second[0], "square") or terms.args(second[0], "multiply")
    if not squared or not all(terms.is_same(each, quotient[0]) for each in squared):
        return None
    if type(x) is not Array or (x.dtype, x.shape) != (result.dtype, result.shape):
        return None
    parameters: list[Array | None] = []
    for rule in ("multiply", "add"):
        node, vector = _vector_along(terms, node.results[0], rule, first[1]) or (node, None)
        parameters.append(vector)
    return node, partial(normalized, "layer_norm", x, first[1], parameters[0], parameters[1], eps)


def _private(terms: Terms, term: Term, users: int = 1) -> Node | None:
    """The producer of an array that only the pattern reads, so that replacing the pattern saves its work."""
    node = terms.producer(term)
    is_private = (
        node and len(terms.uses.users[term.buffer]) == users and term.buffer not in terms.uses.outputs
    )
    return node if is_private else None


def _unscaled(terms: Terms, x: Array) -> tuple[Array, float]:
    """An array and the number that `x` is that times."""
    scale = 1.0
    while _private(terms, x) and (step := terms.scaled(x)) and not step.shift and step.scale > 0:
        if type(step.term) is not Array or (step.term.dtype, step.term.shape) != (x.dtype, x.shape):
            break
        x, scale = step.term, scale * step.scale
    return x, scale


def _is_plain_product(node: Node | None) -> bool:
    return node is not None and node.primitive is product and node.args[2].is_empty


def _scores(terms: Terms, scores: Array) -> Iterator[tuple[Term, Array | None]]:
    """Guesses at the scores before a mask was added, each with that mask."""
    yield scores, None
    narrowed = terms.args(scores, "astype") if _private(terms, scores) else ()
    pair = terms.args(narrowed[0] if narrowed else scores, "add") if _private(terms, scores) else ()
    for own, mask in (pair, pair[::-1]) if pair else ():
        if type(own) is type(mask) is Array and own.shape == scores.shape and k.is_float(mask.dtype):
            yield own, mask


def _attention(terms: Terms, node: Node) -> Replacement | None:
    """softmax(q @ k.T * scale + mask) @ v. PyTorch's exporters also turn the softmax's NaN into 0."""
    (weights, v, _), result, users = node.args, node.results[0], 1
    narrowed = terms.args(weights, "astype") if _private(terms, weights) else ()
    if narrowed and type(narrowed[0]) is Array:  # with a float32 mask, the softmax is in float32 too
        weights = narrowed[0]
    if _private(terms, weights) and (choice := terms.args(weights, "where")):
        test = terms.opened(choice[0])
        if type(test) is Call and test.rule == "isnan" and is_number(choice[1]) and choice[1] == 0:
            weights, users = (choice[2], 2) if terms.is_same(test.args[0], choice[2]) else (weights, 1)
    softmax = _private(terms, weights, users)
    if softmax is None or softmax.primitive is not normalized or softmax.args[0] != "softmax":
        return None
    if weights.ndim < 2 or softmax.args[2] not in (-1, weights.ndim - 1) or not weights.size:
        return None
    for scores, mask in _scores(terms, softmax.args[1]):
        scores, scale = _unscaled(terms, scores)
        if not ((first := _private(terms, scores)) and _is_plain_product(first)):
            continue
        (q, q_scale), (keys, key_scale) = (_unscaled(terms, x) for x in first.args[:2])
        is_alike = all(x.ndim == result.ndim and x.dtype == result.dtype for x in (q, keys, v, node.args[0]))
        fits = (
            is_alike
            and q.shape[:-2] == result.shape[:-2]
            and all(1 <= x.shape[-1] <= MAX_HEAD for x in (q, v))
        )
        if fits and not terms.uses.is_written([q, keys, v]):
            return _attending(terms, node, scale * q_scale * key_scale, [q, keys.mT, v], mask)
    return None


def _attending(
    terms: Terms, node: Node, scale: float, arrays: list[Array], mask: Array | None
) -> Replacement:
    """If the heads are next copied side by side, the kernel writes them so."""
    result, masks = node.results[0], [] if mask is None else [mask]
    user, attending = terms.uses.only_user(result), partial(attend, is_fast=node.args[2].is_fast)
    if user and user.primitive is copy and result.ndim > 2 and user.results[0].dtype == result.dtype:
        swap = (*range(result.ndim - 3), -2, -3, -1)
        heads, tokens = result.shape[-3], [x.permuted(swap) for x in arrays]
        flat = [reshaped_view(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1])) for x in tokens]
        is_flat = all(x is not None for x in flat) and all(x.shape[-3] == heads for x in arrays)
        if is_flat and is_same_view(user.operands[0], result.permuted(swap)):
            shape = user.results[0].shape
            return user, lambda: attending("attention", heads, False, scale, *flat, *masks).restrided(shape)  # type: ignore[arg-type]
    return node, partial(attending, "attention", None, False, scale, *arrays, *masks)


def recognise_patterns(graph: Graph) -> None:
    terms, replaced = Terms(Uses(graph)), dict[Node, list[Node]]()
    for node in graph.nodes:
        found = None
        if len(node.results) != 1 or not k.is_float(node.results[0].dtype):
            continue
        if node.primitive is elementwise:
            found = _activation(terms, node) or _layer_norm(terms, node)
        elif _is_plain_product(node):
            found = _attention(terms, node)
        if found:
            old, nodes = found[0].results[0], graph.rewritten(found[0].results[0], found[1])
            new = nodes[-1].results[0]
            # A kernel chooses its result's order in memory, which the readers of the old one may not expect.
            if layout_of(new) == layout_of(old) or (new.is_contiguous and old.is_contiguous):
                replaced[found[0]] = nodes
    graph.nodes = [kept for node in graph.nodes for kept in replaced.get(node, [node])]
