"""Normalising slices that no thread group can hold: a reduction for each stage, and then a map.

Updated elements are never stored between stages. Each pass reads the source, and applies the earlier stages again.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tensight import kernel as k
from tensight.algorithms.map.schedule import map_into
from tensight.algorithms.reduce import State, reduce_axes
from tensight.array import Array, empty
from tensight.ops.reduction.normalization.stages import Normalization, NormStage, affine


def _updated(stages: list[NormStage], element: k.Value, *rest: k.Value) -> tuple[k.Value, Sequence[k.Value]]:
    """The element after these stages, whose coefficients `rest` starts with; and what is left of `rest`."""
    for stage in stages:
        count = len(stage.statistics)
        element, rest = stage.update(element, *rest[:count]), rest[count:]
    return element, rest


class _StageReducer(NamedTuple):
    """The `Reducer` that gives a stage's coefficients, from the source and the coefficients of the stages before.

    A reducer's `finish` cannot see those. So for a stage that `uses_previous` it gives only the statistics, and it is
    then called as a map function to make the coefficients.
    """

    norm: Normalization
    number: int

    @property
    def stage(self) -> NormStage:
        return self.norm.stages()[self.number]

    @property
    def state(self) -> tuple[k.DType, ...]:
        return (k.register_type(self.norm.dtype),) * len(self.stage.statistics)

    def identity(self) -> State:
        return list(map(k.constant, self.stage.identity, self.state))

    def start(self, values: Sequence[k.Value], index: k.Value) -> State:
        return self.stage.terms(_updated(self.norm.stages()[: self.number], *values)[0])

    def merge(self, a: State, b: State) -> State:
        return self.stage.merge(a, b)

    def finish(self, state: State, count: k.Value) -> State:
        return state if self.stage.uses_previous else self.stage.coefficients(count, *state)

    def __call__(self, *arguments: k.Value) -> State:
        return self.stage.coefficients(*arguments)


class _ApplyStages(NamedTuple):
    """The map function that gives the result, from an element, all the coefficients, and any weight and bias."""

    norm: Normalization
    has_weight: bool

    def __call__(self, *values: k.Value) -> list[k.Value]:
        return [affine(*_updated(self.norm.stages(), *values), self.has_weight)]


def run(
    norm: Normalization, source: Array, out: Array, axis: int, parameters: list[Array], has_weight: bool
) -> None:
    """Fill `out`. `parameters` are as for `affine`, broadcast to the source's shape."""
    inputs, coefficients = [source], list[Array]()
    for number, stage in enumerate(norm.stages()):
        reducer, previous = _StageReducer(norm, number), coefficients
        coefficients = reduce_axes(reducer, inputs, [axis], reducer.state)
        if stage.uses_previous:
            statistics, coefficients = coefficients, [empty(x.shape, x.dtype, x.device) for x in coefficients]
            length = reducer.state[0].type(source.shape[axis])
            map_into(coefficients, reducer, [length, *statistics, *previous])
        inputs += [x.restrided(source.shape, (*x.strides[:axis], 0, *x.strides[axis:])) for x in coefficients]
    map_into([out], _ApplyStages(norm, has_weight), [*inputs, *parameters])
