"""Linear systems and factorisations. A matrix that fails gets NaN."""

import math
from typing import Any

import tensight as ts
from tensight.array import Array
from tensight.autodiff.backward import Backward, rule
from tensight.ops.identity import with_rule


def _solved(a: Array, b: Array | None = None) -> Array:
    x, failed = ts.linalg.inv_ex(a) if b is None else ts.linalg.solve_ex(a, b)
    return ts.where(failed[..., None, None], math.nan, x)


def _identity(like: Array) -> Array:
    return ts.eye(like.shape[-1], dtype="bool", device=like.device)


def _over_gaps(x: Array, values: Array) -> Array:
    """x[i, j] / (values[j] - values[i]), and 0 on the diagonal."""
    is_diagonal = _identity(x)
    return ts.where(is_diagonal, 0, x / ts.where(is_diagonal, 1, values[..., None, :] - values[..., None]))


def _over_sums(x: Array, values: Array) -> Array:
    """The same for values[j] + values[i]."""
    is_diagonal = _identity(x)
    return ts.where(is_diagonal, 0, x / ts.where(is_diagonal, 1, values[..., None, :] + values[..., None]))


def _add_to_triangle(backward: Backward, a: Array, g: Array, upper: bool) -> None:
    """For a function of a symmetric matrix that reads one triangle, whose elements so count twice."""
    backward.add(a.mT if upper else a, ts.tril(ts.where(_identity(g), g, g + g.mT)))


@rule("solutions")
def _solutions(backward: Backward, g: Array, x: Array, a: Array, b: Array | None, dtype: Any) -> None:
    if b is None:
        backward.add(a, -(x.mT @ g @ x.mT))
        return
    if b.ndim == 1:
        b, g, x = b[:, None], g[..., None], x[..., None]
    backward.add(b, to_b := _solved(a.mT.astype(dtype, copy=False), g))
    backward.add(a, -(to_b @ x.mT))


def _cofactors(a: Array) -> Array:
    """Of matrices of order 3 or less. Unlike the inverse, they exist for a singular one, as an essential matrix is."""
    if a.shape[-1] == 3:
        return ts.cross(ts.roll(a, -1, -2), ts.roll(a, -2, -2))
    return (
        ts.where(_identity(a), a[..., ::-1, ::-1], -a[..., ::-1, ::-1])
        if a.shape[-1] == 2
        else ts.ones_like(a)
    )


@rule("determinants", several=True)
def _determinants(
    backward: Backward, g: list[Any], y: list[Array], a: Array, dtype: Any, logarithms: bool
) -> None:
    if g[-1] is None or not a.size:
        return
    gradient, matrices = g[-1][..., None, None], a.astype(dtype, copy=False)
    if logarithms:
        backward.add(a, gradient * _solved(matrices).mT)
    elif a.shape[-1] <= 3:
        backward.add(a, gradient * _cofactors(matrices))
    else:
        backward.add(a, gradient * y[0][..., None, None] * _solved(matrices).mT)


def _outside_span(u: Array, g: Array, values: Array, vh: Array) -> Array:
    """What the gradient `g` of a tall matrix's `u` adds, by turning the space that its columns span."""
    size = values.shape[-1]
    first = u[..., :size]
    turn = g[..., :size] - first @ (first.mT @ g[..., :size])
    if u.shape[-1] > size:  # the further columns of a full `u` turn the other way
        turn = turn - u[..., size:] @ (g[..., size:].mT @ first)
    return (turn / values[..., None, :]) @ vh[..., :size, :]  # type: ignore[no-any-return]


@rule("singular_factors", several=True)
def _singular_factors(
    backward: Backward, g: list[Any], y: list[Array], a: Array, dtype: Any, full: bool, compute_uv: bool
) -> None:
    if not a.size:
        return
    (u, values, vh), (to_u, to_values, to_vh) = (
        (y[:3], g[:3]) if compute_uv else (ts.linalg.svd_ex(a, False)[:3], (None, g[0], None))
    )
    if a.shape[-2] < a.shape[-1]:
        a, u, vh = a.mT, vh.mT, u.mT
        to_u, to_vh = (x if x is None else x.mT for x in (to_vh, to_u))
    size = values.shape[-1]
    inner: Any = None if to_values is None else ts.where(_identity(vh), to_values[..., None], 0)
    if to_u is not None or to_vh is not None:
        left: Any = 0 if to_u is None else u[..., :size].mT @ to_u[..., :size]
        right: Any = 0 if to_vh is None else vh @ to_vh.mT
        same, opposite = left + right, left - right
        turn = (_over_gaps(same - same.mT, values) + _over_sums(opposite - opposite.mT, values)) / 2
        inner = turn if inner is None else inner + turn
    backward.add(a, u[..., :size] @ inner @ vh)
    if to_u is not None and a.shape[-2] > size:
        backward.add(a, _outside_span(u, to_u, values, vh))


def _turn(stretch: Array, g: Array) -> Array:
    """The skew matrix x for which `stretch @ x + x @ stretch == g - g.mT`. `stretch` is symmetric and semidefinite."""
    values, v, _ = ts.linalg.eigh_ex(stretch)
    inner = v.mT @ g @ v
    return with_rule("turn", v @ _over_sums(inner - inner.mT, values) @ v.mT, stretch, g)


def _turn_rule(backward: Backward, g: Array, x: Array, stretch: Array, given: Array) -> None:
    backward.add(given, found := _turn(stretch, g))
    backward.add(stretch, (found @ x + x @ found) / 2)


def _polar_rule(backward: Backward, g: Array, u: Array, a: Array) -> None:
    if a.shape[-2] < a.shape[-1]:
        a, g, u = a.mT, g.mT, u.mT
    stretch, inner = u.mT @ a.astype(u.dtype, copy=False), u.mT @ g
    backward.add(a, u @ _turn(stretch, inner))
    if a.shape[-2] > a.shape[-1]:
        backward.add(a, _solved(stretch, (g - u @ inner).mT).mT)


def _pinv_rule(backward: Backward, g: Array, x: Array, a: Array) -> None:
    """Golub and Pereyra's, for a matrix whose rank does not change. It forms no square of the longer side."""
    if a.shape[-2] < a.shape[-1]:
        a, g, x = a.mT, g.mT, x.mT
    matrix = a.astype(x.dtype, copy=False)
    left, right = g.mT @ (x @ x.mT), x.mT @ (x @ g.mT)
    backward.add(a, left - matrix @ (x @ left) + right - right @ (x @ matrix) - x.mT @ (g @ x.mT))


def _lstsq_rule(backward: Backward, g: Array, x: Array, a: Array, b: Array) -> None:
    backward.through(lambda a, b: ts.linalg.pinv(a, rtol=None) @ b, g, a, b)


@rule("marked")
def _marked(backward: Backward, g: Array, y: Array, x: Array, name: str, inputs: tuple[Array, ...]) -> None:
    """These are smooth where singular values repeat, although the vectors that they are computed from are not."""
    rules: dict[str, Any] = {
        "turn": _turn_rule,
        "polar": _polar_rule,
        "pinv": _pinv_rule,
        "lstsq": _lstsq_rule,
    }
    rules[name](backward, g, y, *inputs)


@rule("eigen_factors", several=True)
def _eigen_factors(
    backward: Backward, g: list[Any], y: list[Array], a: Array, dtype: Any, upper: bool, vectors: bool
) -> None:
    values, v = y[:2] if vectors else ts.linalg.eigh_ex(a, "U" if upper else "L")[:2]
    inner: Any = 0 if g[0] is None else ts.where(_identity(v), g[0][..., None], 0)
    if vectors and g[1] is not None:
        turn = v.mT @ g[1]
        inner = inner + _over_gaps(turn - turn.mT, values) / 2
    _add_to_triangle(backward, a, v @ inner @ v.mT, upper)


@rule("cholesky_factors")
def _cholesky_factors(backward: Backward, g: Array, y: Array, a: Array, dtype: Any, upper: bool) -> None:
    low, g = (y.mT, g.mT) if upper else (y, g)
    inner = ts.tril(low.mT @ ts.tril(g))
    inner = ts.where(_identity(inner), inner / 2, inner)
    _add_to_triangle(backward, a, _solved(low.mT, _solved(low.mT, inner).mT), upper)


@rule("qr_factors", several=True)
def _qr_factors(backward: Backward, g: list[Any], y: list[Array], a: Array, dtype: Any, mode: str) -> None:
    height, width = a.shape[-2:]
    if mode == "complete" and height > width:
        raise NotImplementedError(
            'qr: the "complete" factors of a tall matrix are not unique, and have no gradient'
        )
    q, r = ts.linalg.qr(a) if mode == "r" else y
    to_q, to_r = (
        ts.zeros_like(x) if found is None else found for x, found in zip((q, r), [None, *g][-2:], strict=True)
    )
    to_r, size = ts.triu(to_r), min(height, width)
    if width > height:  # past the first square, `r` is `q.mT @ a`
        backward.add(a[..., size:], q @ to_r[..., size:])
        to_q = to_q + a[..., size:].astype(dtype, copy=False) @ to_r[..., size:].mT
    r, to_r = r[..., :size], to_r[..., :size]
    inner = r @ to_r.mT - to_q.mT @ q
    symmetric = ts.tril(inner) + ts.tril(inner, -1).mT
    backward.add(a[..., :size], _solved(r, (to_q + q @ symmetric).mT).mT)
