"""Jacobi rotations and Householder reflections: the arithmetic that the SVD's schedules share."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from tensight import kernel as k
from tensight.ops.linalg.kernels.scaling import epsilon, negligible

Player = TypeVar("Player")

MOST_SWEEPS = 80  # random matrices take about 10, and the most ill-conditioned 64 x 64 about 30
_PAST_ROUNDING, _WIDE, _SLANTED = 1, 2, 4


def dot(a: Sequence[k.Value], b: Sequence[k.Value]) -> k.Value:
    return k.add_up(x * y for x, y in zip(a, b, strict=True))


class Tournament(NamedTuple):
    """A round robin: the same seats meet in every round, and the players move on between rounds.

    After `rounds` rounds every two players have met, and all are back in their seats. A round's rotations are
    independent of each other, and every round is the same code.
    """

    players: int

    @property
    def rounds(self) -> int:
        return self.players - 1 + self.players % 2

    @property
    def pairs(self) -> list[tuple[int, int]]:
        circle = [(seat, self.rounds - 1 - seat) for seat in range(self.rounds // 2)]
        return circle if self.players % 2 else [*circle, (self.rounds // 2, self.rounds)]

    def moved(self, seats: Sequence[Player]) -> list[Player]:
        return [*seats[1 : self.rounds], seats[0], *seats[self.rounds :]]


def noise_level(square_norm: k.Value) -> k.Value:
    """The squared length under which a column is rounding noise, given the matrix's squared norm."""
    return square_norm * epsilon(square_norm.dtype) ** 2


class Rotation(NamedTuple):
    cos: k.Value
    sin: k.Value

    def apply(self, x: k.Value, y: k.Value) -> tuple[k.Value, k.Value]:
        return self.cos * x - self.sin * y, self.cos * y + self.sin * x


def rotation(
    aa: k.Value, bb: k.Value, ab: k.Value, noise: k.Value, wanted: k.Value
) -> tuple[Rotation, k.Value]:
    """The rotation that makes columns a and b orthogonal, given their dot products; none unless `wanted`.

    Also its marks, to be or-ed over a sweep for `needs_another`.
    """
    eps = epsilon(ab.dtype)
    lengths, overlap = (aa + noise) * (bb + noise), ab * ab
    turn = wanted & (overlap > lengths * eps**2 + negligible(ab.dtype))
    gap = (bb - aa) * 0.5
    square = gap * gap + overlap
    run = abs(gap) + (square * k.rsqrt(square) if k.target().is_gpu else k.sqrt(square))
    shrink = k.rsqrt(run * run + overlap)
    cos, sin = k.where(turn, run * shrink, 1.0), k.where(turn, k.where(gap < 0.0, -ab, ab) * shrink, 0.0)
    # One Newton step to unit length: any bias there would grow with a column's hundreds of rotations.
    short = k.fma(-sin, sin, k.fma(-cos, cos, 1.0)) * 0.5
    marks = [
        k.where(overlap > lengths * (eps / 4), _SLANTED, 0),
        k.where(overlap > lengths * (4 * eps) ** 2, _PAST_ROUNDING, 0),
        k.where(abs(sin) > math.sqrt(eps) / 2, _WIDE, 0),
    ]
    return Rotation(k.fma(cos, short, cos), k.fma(sin, short, sin)), k.where(turn, k.add_up(marks), 0)


def needs_another(marks: k.Value) -> k.Value:
    """Whether a sweep with these marks may have left columns that are not orthogonal.

    A rotation disturbs other pairs by its angle times their cosine. So a sweep in which that product is small
    is the last, and none is spent on finding that nothing is left to do.
    """
    return marks >= _PAST_ROUNDING + _WIDE


class Reflection(NamedTuple):
    """I - weight * v v', where v is a vector with `length` added to its head. It leaves -length there."""

    length: k.Value
    weight: k.Value


def reflection(head: k.Value, square: k.Value) -> Reflection:
    """The reflection of a vector onto its first axis, given its first entry and its squared length."""
    root = k.sqrt(square)
    length = k.where(head < 0.0, -root, root)
    return Reflection(length, k.where(square > negligible(head.dtype), 1.0 / (square + length * head), 0.0))
