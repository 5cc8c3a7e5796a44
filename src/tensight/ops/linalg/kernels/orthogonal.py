"""Jacobi rotations and Householder reflections: the arithmetic that the SVD, `eigh` and `qr` share.

One-sided Jacobi rotates pairs of a matrix's columns until all are orthogonal; a sweep visits every pair once. The
columns' norms are then the singular values, their directions are U, and the product of the rotations is V.
Two-sided Jacobi rotates both the rows and the columns of a symmetric matrix, until it is diagonal.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from tensight import kernel as k
from tensight.ops.linalg.kernels.scaling import epsilon, underflow_limit

Column = TypeVar("Column")

MOST_SWEEPS = 80  # random matrices take about 10, and the most ill-conditioned 64 x 64 about 30

# A rotation's convergence flags. The cosine is that between its two columns, before it.
_COSINE_PAST_ROUNDING = 1  # over 4 eps
_LARGE_ANGLE = 2  # the rotation's sine is over sqrt(eps) / 2
_LARGE_COSINE = 4  # over sqrt(eps) / 2


def dot(a: Sequence[k.Value], b: Sequence[k.Value]) -> k.Value:
    return k.add_up(x * y for x, y in zip(a, b, strict=True))


class RoundRobin(NamedTuple):
    """The parallel ordering of a Jacobi sweep: every round pairs the same slots, and the columns shift between rounds.

    After `rounds` rounds every two columns have been paired, and all are back in their own slots. A round's rotations
    are independent of each other, and every round is the same code, so the columns can stay in registers.
    """

    columns: int

    @property
    def rounds(self) -> int:
        return self.columns - 1 + self.columns % 2

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """The slots that each round pairs."""
        circle = [(slot, self.rounds - 1 - slot) for slot in range(self.rounds // 2)]
        return circle if self.columns % 2 else [*circle, (self.rounds // 2, self.rounds)]

    def shifted(self, slots: Sequence[Column]) -> list[Column]:
        """What the slots hold in the next round. With an even number of columns, the last stays where it is."""
        return [*slots[1 : self.rounds], slots[0], *slots[self.rounds :]]


def noise_level(square_norm: k.Value) -> k.Value:
    """The squared norm under which a column is rounding noise, given the matrix's squared Frobenius norm."""
    return square_norm * epsilon(square_norm.dtype) ** 2


class JacobiRotation(NamedTuple):
    cos: k.Value
    sin: k.Value

    def apply(self, x: k.Value, y: k.Value) -> tuple[k.Value, k.Value]:
        return self.cos * x - self.sin * y, self.cos * y + self.sin * x


def jacobi_rotation(
    aa: k.Value, bb: k.Value, ab: k.Value, noise: k.Value, active: k.Value
) -> tuple[JacobiRotation, k.Value]:
    """The rotation that makes columns a and b orthogonal, given their dot products; the identity unless `active`.

    Also returns its convergence flags, to be or-ed over a sweep for `needs_another_sweep`.
    """
    return _rotation(bb - aa, (aa + noise) * (bb + noise), ab, active)


def symmetric_rotation(
    aa: k.Value, bb: k.Value, ab: k.Value, noise: k.Value, active: k.Value
) -> tuple[JacobiRotation, k.Value, tuple[k.Value, k.Value]]:
    """`jacobi_rotation` for the block [[aa, ab], [ab, bb]] of any symmetric matrix. Also returns its new diagonal.

    `noise` is the rounding error of the matrix's largest entry.
    """
    rotation, flags = _rotation(bb - aa, (abs(aa) + noise) * (abs(bb) + noise), ab, active)
    change = rotation.sin / rotation.cos * ab  # rounds less than rotating the block from both sides
    return rotation, flags, (aa - change, bb + change)


def _rotation(
    difference: k.Value, aa_bb: k.Value, ab: k.Value, active: k.Value
) -> tuple[JacobiRotation, k.Value]:
    """`ab * ab / aa_bb` is the squared cosine between the columns."""
    eps, ab_squared = epsilon(ab.dtype), ab * ab
    rotates = active & (ab_squared > aa_bb * eps**2 + underflow_limit(ab.dtype))
    gap = difference * 0.5
    square = gap * gap + ab_squared
    # The angle's tangent is ab / adjacent, with the sign of the gap.
    adjacent = abs(gap) + (square * k.rsqrt(square) if k.target().is_gpu else k.sqrt(square))
    inverse_norm = k.rsqrt(adjacent * adjacent + ab_squared)
    cos = k.where(rotates, adjacent * inverse_norm, 1.0)
    sin = k.where(rotates, k.where(gap < 0.0, -ab, ab) * inverse_norm, 0.0)
    # One Newton step toward cos^2 + sin^2 = 1: any bias there would grow with a column's hundreds of rotations.
    correction = k.fma(-sin, sin, k.fma(-cos, cos, 1.0)) * 0.5
    flags = [
        k.where(ab_squared > aa_bb * (eps / 4), _LARGE_COSINE, 0),
        k.where(ab_squared > aa_bb * (4 * eps) ** 2, _COSINE_PAST_ROUNDING, 0),
        k.where(abs(sin) > math.sqrt(eps) / 2, _LARGE_ANGLE, 0),
    ]
    rotation = JacobiRotation(k.fma(cos, correction, cos), k.fma(sin, correction, sin))
    return rotation, k.where(rotates, k.add_up(flags), 0)


def needs_another_sweep(flags: k.Value) -> k.Value:
    """Whether a sweep with these flags may have left columns that are not orthogonal.

    A rotation disturbs other pairs by its angle times their cosine. So a sweep in which that product is small
    is the last, and none is spent on finding that nothing is left to do. The comparison is true for a large cosine,
    and for a large angle together with a cosine past rounding.
    """
    return flags >= _COSINE_PAST_ROUNDING + _LARGE_ANGLE


class Householder(NamedTuple):
    """The reflection I - tau * v v' that takes x to (-norm, 0, ..., 0). v is x with `norm` added to its first entry."""

    norm: k.Value
    """The norm of x, with the sign of its first entry."""
    tau: k.Value


def householder(head: k.Value, square: k.Value) -> Householder:
    """The reflection of a vector onto its first axis, given its first entry and its squared norm."""
    root = k.sqrt(square)
    norm = k.where(head < 0.0, -root, root)
    return Householder(norm, k.where(square > underflow_limit(head.dtype), 1.0 / (square + norm * head), 0.0))


def lapack_householder(head: k.Value, square: k.Value, has_tail: k.Value) -> tuple[Householder, k.Value]:
    """`householder` with LAPACK's signs, and the entry that it leaves on R's diagonal.

    A vector with only zeros after its head is not reflected. Nor is one so short that its square is inexact.
    """
    norm, tau = householder(head, square)
    reflects = has_tail & (square > underflow_limit(head.dtype) / epsilon(head.dtype))
    return Householder(norm, k.where(reflects, tau, 0.0)), k.where(reflects, -norm, head)
