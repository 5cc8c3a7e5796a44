"""What RANSAC asks of a model. All of it runs inside kernels.

A model's *parameters* are a fixed number of floats, in the coordinates of the table of matches. Errors are in units of
the threshold, so an inlier's is at most 1.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import combinations_with_replacement
from typing import Any, NamedTuple, TypeAlias

from tensight import kernel as k
from tensight.geometry.points import Metric, PointKind, PointMatch
from tensight.geometry.vectors import Vector, dot, solve_positive_definite

Solution: TypeAlias = tuple[Vector, k.Value]
"""Parameters, and whether a real scene could have given them."""

NO_FIT = 1e12
"""The squared error of a match that cannot be right, such as one behind a camera."""


class RefineSchedule(NamedTuple):
    """How a refinement runs. A loss scale is the error, in thresholds, at which a weight reaches 0."""

    steps: Any
    """At most."""
    first_scale: Any
    last_scale: Any
    """The loss scale follows the errors, below a bound. It is `first_scale`, then falls to no less than this."""
    tolerance: Any
    """A step that moves the matches by less than this many thresholds, and barely changes the scale, is the last."""


class LinearisedMatch(NamedTuple):
    squared_error: k.Value
    terms: Callable[[k.Value], Vector]
    """Given the match's weight, what it adds to the sums that `step` takes."""


class GeometricModel(ABC):
    """A relation between the two points of every right match."""

    name: str
    kinds: tuple[PointKind, PointKind]
    parameter_count: int
    result_shape: tuple[int, ...]
    """That of what `denormalise` returns."""
    sample_size: int
    most_solutions = 1
    """Of one minimal sample."""
    sum_count: int
    """How many terms `linearise` gives."""
    threshold: float | None = None
    """The default, if there is one."""
    samples: int
    """The default `max_samples`."""
    score_scale: float
    """The error, in thresholds, at which a match stops adding to a model's score."""
    fine_scale: float | None = None
    """A second, smaller such error. With one, half of the score is for fitting matches this closely."""
    local = RefineSchedule(steps=4, first_scale=5.0, last_scale=1.5, tolerance=0.04)
    final = RefineSchedule(steps=12, first_scale=2.0, last_scale=2.0, tolerance=0.002)
    scale_factor: float
    """During refinement, the squared loss scale is this times the weighted mean of the squared errors."""
    gaussian_shape: float | None = None
    """For Gaussian noise, the squared mean of the errors over their mean square. Heavier tails give less.

    With one, refinement also takes Cauchy's weights, as far as the errors fall short of it.
    """
    work_per_sample = 8000
    """Multiply-adds, to solve and to score."""

    @abstractmethod
    def solve_minimal(self, sample: Sequence[PointMatch], metric: Metric) -> Iterator[Solution]:
        """What fits a minimal sample exactly. With several solutions, it may yield inside a loop of the kernel."""

    @abstractmethod
    def squared_error_ratio(
        self, parameters: Vector, match: PointMatch, metric: Metric, /
    ) -> tuple[k.Value, k.Value]:
        """The squared error that ranks hypotheses, as a numerator and a positive denominator."""

    @abstractmethod
    def linearise(self, parameters: Vector, match: PointMatch, metric: Metric, /) -> LinearisedMatch: ...

    @abstractmethod
    def step(self, parameters: Vector, sums: Vector, metric: Metric, /) -> tuple[Vector, k.Value]:
        """The parameters after a Gauss-Newton step, and the predicted decrease in the weighted squared errors."""

    def squared_error(self, parameters: Vector, match: PointMatch, metric: Metric, /) -> k.Value:
        numerator, denominator = self.squared_error_ratio(parameters, match, metric)
        return numerator / denominator

    def chance_inlier_rate(self, metric: Metric) -> k.Value:
        """The share of unrelated matches that would be inliers, if their points were scattered evenly.

        They then fill a square whose side is about 2.5 mean distances. This is the area of a disc over the square's.
        """
        return metric.relative[1] * 0.5

    def position(self, parameters: Vector, match: PointMatch, /) -> Vector:
        """Where a match's second point is, in three coordinates in which a line of the scene is straight."""
        return match.q

    def denormalise(self, parameters: Vector, first: Vector, second: Vector, /) -> Vector:
        """The result, given the matrix that normalised each side, if its points are normalised."""
        return parameters


class EpipolarModel(GeometricModel):
    """A model that only puts q on a line. A plane does not determine it, so its search has a guided round."""

    inlier_samples: int
    """What that round draws from the best candidate's inliers."""
    parallax_samples = 2048
    """What it draws instead from the matches off a dominant plane."""

    @abstractmethod
    def epipolar_matrix(self, parameters: Vector, /) -> Vector:
        """The matrix M with q' M p = 0."""

    @abstractmethod
    def from_epipolar_matrix(self, matrix: Vector, sample: Sequence[PointMatch], /) -> Vector:
        """The parameters of such a matrix, which has norm 1 and fits these matches."""

    def chance_inlier_rate(self, metric: Metric) -> k.Value:
        """The area of a band along the epipolar line, over the square's."""
        return k.sqrt(metric.relative[0] + metric.relative[1])


class Residuals(NamedTuple):
    squared_error: k.Value
    weight: k.Operand
    """What turns the squares of `values` into squared thresholds."""
    values: Vector
    jacobian: Sequence[Vector]
    """For each value, its derivative by each degree of freedom."""


def _pairs(size: int) -> list[tuple[int, int]]:
    return list(combinations_with_replacement(range(size), 2))


def normal_terms(residuals: Residuals, weight: k.Value) -> Vector:
    """A match's terms of the gradient, and then of the normal matrix's upper triangle."""
    columns, weight = list(zip(*residuals.jacobian, strict=True)), weight * residuals.weight
    weighted = [[weight * entry for entry in column] for column in columns]
    gradient = [dot(column, residuals.values) for column in weighted]
    return gradient + [dot(weighted[a], columns[b]) for a, b in _pairs(len(columns))]


def solve_normal_equations(sums: Vector, size: int, damping: k.Operand = 0) -> tuple[Vector, k.Value]:
    """The step for sums of `normal_terms`, and its predicted decrease.

    The diagonal grows by a millionth, which keeps it positive whatever units each degree of freedom has.
    """
    gradient, upper = sums[:size], dict(zip(_pairs(size), sums[size:], strict=True))
    upper |= {(n, n): upper[n, n] * 1.000001 + damping for n in range(size)}
    change = solve_positive_definite(upper, gradient)
    return [-entry for entry in change], dot(change, gradient)


class LeastSquaresModel(GeometricModel):
    """A model that is refined from its residuals' Jacobian."""

    freedoms: int

    def __init__(self) -> None:
        self.sum_count = self.freedoms + len(_pairs(self.freedoms))

    @abstractmethod
    def residuals(self, parameters: Vector, match: PointMatch, metric: Metric, /) -> Residuals: ...

    @abstractmethod
    def moved(self, parameters: Vector, step: Vector, /) -> Vector:
        """The parameters after a step in the degrees of freedom."""

    def linearise(self, parameters: Vector, match: PointMatch, metric: Metric, /) -> LinearisedMatch:
        residuals = self.residuals(parameters, match, metric)
        return LinearisedMatch(residuals.squared_error, lambda weight: normal_terms(residuals, weight))

    def step(self, parameters: Vector, sums: Vector, metric: Metric, /) -> tuple[Vector, k.Value]:
        change, decrease = solve_normal_equations(sums, self.freedoms)
        return self.moved(parameters, change), decrease


def all_of(conditions: Sequence[k.Value]) -> k.Value:
    return reduce(k.Value.__and__, conditions)
