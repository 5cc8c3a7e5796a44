"""`softmax`, `layer_norm` and `normalize`: each measures a line and changes it, a few times over.

A crew holds a line while it does, so memory is read once. A line too long for that takes a pass for each measure.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tensight import kernel as k
from tensight.algorithms import axis_slices
from tensight.algorithms.axis_slices import Crew, Member, Turn
from tensight.algorithms.map.schedule import map_into
from tensight.algorithms.reduce import State, reduce_axes
from tensight.algorithms.rounding import ceil_div, power_of_two, round_up
from tensight.array import Array, empty, limits, operands
from tensight.graph import operation, primitive
from tensight.kernel.math.elementary import format_of

_IN_FLIGHT = 4  # turns of a loop whose terms are added by a tree
_BLOCK = 128  # turns whose terms are added apart from the total
_UNROLLED = 8  # turns that a CPU keeps in registers, so that it can overlap one line with the next
_STACK_BYTES = 128 << 10  # what a CPU vector holds
_REGISTER_BYTES = 128  # what a GPU item holds, at most; half of it leaves room for more items
_LARGEST_WORKGROUP = {"cuda": 1024, "webgpu": 256}
_USUAL_CREW, _USUAL_WORKGROUP = 256, 512  # larger ones spend long at barriers
_SECTOR_BYTES = 32  # the least that a GPU reads of memory


class _Measure(NamedTuple):
    """The sum of a term of each element, or the greatest such term."""

    adds: bool
    term: Callable[[k.Value], k.Value]


class _Step(NamedTuple):
    """Measure a line, and change each element by what that gives."""

    measures: list[_Measure]
    digest: Callable[..., State]
    """(length, *measures) -> as many amounts"""
    change: Callable[..., k.Value]
    """(element, *amounts) -> element"""
    looks_back: bool = False
    """Whether `digest` also takes the amounts of the step before, after its other arguments."""

    @property
    def neutral(self) -> list[float]:
        return [0.0 if adds else -math.inf for adds, _ in self.measures]

    def terms(self, element: k.Value) -> State:
        return [term(element) for _, term in self.measures]

    def merge(self, a: Sequence[k.Value], b: Sequence[k.Value]) -> State:
        triples = zip(self.measures, a, b, strict=True)
        return [x + y if adds else k.maximum(x, y) for (adds, _), x, y in triples]


def _greatest(term: Callable[[k.Value], k.Value]) -> _Measure:
    """It leaves NaN out, which reaches every result through the sum that follows."""
    return _Measure(False, lambda x: k.where(k.is_nan(x), -math.inf, term(x)))


_SUM, _SQUARES = _Measure(True, lambda x: x), _Measure(True, lambda x: x * x)


def unit_for(largest: k.Value) -> k.Value:
    """The power of two that takes a magnitude near 1, where its square neither overflows nor vanishes."""
    integer, mantissa, bias = format_of(largest)
    field = largest.bits(integer) & (2 * bias + 1) << mantissa
    return ((2 * bias << mantissa) - k.clamp(field, 1 << mantissa, (2 * bias - 1) << mantissa)).bits(
        largest.dtype
    )


def _over_root(_: k.Value, square: k.Value) -> State:
    return [1.0 / k.sqrt(k.where((square == 0.0) & ~k.is_nan(square), 1.0, square))]


def _layer_norm_steps(dtype: k.DType, eps: float, length_bits: int) -> list[_Step]:
    """The corrected two-pass algorithm: subtract a rough mean, then take the mean and variance of what is left.

    The first pass also finds the line's magnitude, and divides it out of the elements and of `eps`.
    """
    limits, headroom = np.finfo(k.register_type(dtype)), 2.0**length_bits
    root = min(math.sqrt(eps), float(limits.max))

    def rough(length: k.Value, total: k.Value, largest: k.Value) -> State:
        unit = unit_for(k.maximum(largest, root))
        return [k.pinned(total * unit) * k.pinned(headroom / length.to(total.dtype)), unit]

    def spread(length: k.Value, total: k.Value, squares: k.Value, _: k.Value, unit: k.Operand = 1) -> State:
        share = k.pinned(1.0 / length.to(total.dtype))
        mean = k.pinned(total * share)
        # The remainder of that division makes a constant line 0, and keeps a nearly constant one accurate.
        rest = k.pinned(k.fma(-mean, length, total))
        deviations = k.pinned(k.fma(-mean, total, squares)) - mean * rest
        variance = k.maximum(deviations, squares * float(limits.eps)) * share
        if eps:
            scaled = k.pinned(k.constant(root, total.dtype) * unit)
            variance += k.maximum(scaled * scaled, float(limits.tiny))
        return [k.fma(rest, share, mean), 1.0 / k.sqrt(variance)]

    if dtype == k.f16:  # float32 holds all its sums and squares
        first = _Step([_SUM], lambda length, total: [total / length], lambda x, mean: k.pinned(x - mean))
    else:  # a NaN may spoil the greatest magnitude, since it spoils the mean anyway
        measures = [_Measure(True, lambda x: k.pinned(x * (1 / headroom))), _Measure(False, abs)]
        first = _Step(measures, rough, lambda x, mean, unit: k.pinned(k.fma(x, unit, -mean)))
    return [first, _Step([_SUM, _SQUARES], spread, lambda x, mean, scale: k.pinned(x - mean) * scale, True)]


class _Rule(NamedTuple):
    name: str
    dtype: k.DType
    eps: float
    length_bits: int
    """For `layer_norm`, a line has fewer than 2**length_bits elements."""

    def steps(self) -> list[_Step]:
        times = k.Value.__mul__
        if self.name == "softmax":
            exp = k.decay if self.dtype.itemsize == 2 else k.exp
            return [
                _Step([_greatest(lambda x: x)], lambda _, top: [top], lambda x, top: exp(x - top)),
                _Step([_SUM], lambda _, total: [1.0 / total], times),
            ]
        if self.name == "normalize":
            return [
                _Step([_greatest(abs)], lambda _, top: [unit_for(top)], lambda x, unit: k.pinned(x * unit)),
                _Step([_SQUARES], _over_root, times),
            ]
        return _layer_norm_steps(self.dtype, self.eps, self.length_bits)


def _affine(value: k.Value, more: Sequence[k.Value], has_weight: bool) -> k.Value:
    """`more` holds the weight, the bias, both or neither."""
    return k.add_up([value * more[0], *more[1:]] if has_weight else [value, *more])


def _in_one_pass(member: Member, *, rule: _Rule, has_weight: bool, turns: int | None) -> None:
    """The arrays are the source, the target, and any weight and bias. A known number of `turns` is unrolled."""
    (size, width, _), dtype = member.crew, k.register_type(member.arrays[0].dtype)
    held = k.local(turns * width if turns else _cpu_turns(dtype, k.target()), dtype)

    def groups(start: k.Value, stop: k.Value) -> Iterable[list[Turn]]:
        if turns is None:
            return member.groups(start, stop, _IN_FLIGHT)
        known = [member.turn(n * size * width, whole=not k.target().is_gpu) for n in range(turns)]
        if not k.target().is_gpu and size > 1:
            known[-1] = member.last_turn(known[-1].first, member.stop)
        return [known]

    def slot(turn: Turn) -> k.Operand:
        place: k.Operand = turn.first >> size.bit_length() - 1
        return place

    def elements(turn: Turn, last: tuple[_Step, State] | None) -> list[k.Value]:
        """As the `last` step and its amounts leave them."""
        if last is None:
            return member.load(0, turn)
        return [last[0].change(element, *last[1]) for element in held.load_wide(slot(turn), width)]

    def measured(step: _Step, turn: Turn, last: tuple[_Step, State] | None) -> State:
        held.store_wide(slot(turn), found := elements(turn, last))
        terms: list[Sequence[k.Value]] = list(map(step.terms, found))
        return list(map(turn.where, k.tree_reduce(step.merge, terms), step.neutral))

    def absorb(step: _Step, variables: list[k.Var], state: Sequence[k.Value]) -> None:
        for variable, value in zip(variables, state if turns else step.merge(variables, state), strict=True):
            variable.set(value)

    last: tuple[_Step, State] | None = None
    block = _BLOCK * size
    for step in rule.steps():
        totals = [k.var(neutral, dtype) for neutral in step.neutral]
        for start in [member.start] if turns else k.loop(member.start, member.stop, block):
            parts = [k.var(neutral, dtype) for neutral in step.neutral]
            for group in groups(start, k.minimum(start + block, member.stop)):
                absorb(step, parts, k.tree_reduce(step.merge, [measured(step, turn, last) for turn in group]))
            absorb(step, totals, parts)
        measures = member.reduce(step.merge, [total.get() for total in totals])
        last = step, step.digest(member.length, *measures, *(last[1] if last and step.looks_back else ()))
    for turn in chain.from_iterable(groups(member.start, member.stop)):
        more = [member.load(array, turn) for array in range(2, len(member.arrays))]
        found = zip(elements(turn, last), *more, strict=True)
        member.store(1, turn, [_affine(x, rest, has_weight) for x, *rest in found])


def _cpu_turns(dtype: k.DType, target: k.Target) -> int:
    return _STACK_BYTES // (dtype.itemsize * target.lanes)


def _holders(source: Array, axis: int) -> tuple[Crew, int | None] | None:
    """The crew that can hold a line, and its turns if they are compiled in."""
    length, target, dtype = source.shape[axis], source.device.target, k.register_type(source.dtype)
    is_along = axis_slices.fastest(source) == axis
    if axis_slices.is_short(source, axis):
        return Crew(width=length), 1
    if not target.is_gpu:
        crew = Crew(target.lanes if is_along else 1)
        if is_along and length <= _UNROLLED * crew.size:
            return crew, ceil_div(length, crew.size)
        return (crew, None) if length <= crew.size * _cpu_turns(dtype, target) else None
    width = math.gcd(axis_slices.widest(source, axis), length)
    pieces, most = power_of_two(length // width), _REGISTER_BYTES // dtype.itemsize // width
    largest = _LARGEST_WORKGROUP[target.kind]
    if (
        is_along
    ):  # each member has several loads in flight, and there are enough members to read a run of memory
        size, spacing = max(pieces // min(most // 2, 8), min(pieces // (2 if width > 1 else 4), 8), 1), 1
        size = min(size, max(pieces // (most // 2), k.WARP))  # one warp needs no barrier
        size = max(min(size, _USUAL_CREW), pieces // most)
    else:  # as few members as keep the device busy, and fewer lines to a workgroup as they grow
        size = max(
            min(axis_slices.threads_to_fill(source.device, source.size // length), pieces // 4),
            pieces // most,
            1,
        )
        spacing = max(_USUAL_WORKGROUP // size, _SECTOR_BYTES // source.dtype.itemsize)
        spacing = min(spacing, power_of_two(axis_slices.beside(source, axis)), k.WARP)
    crew = Crew(min(size, largest // spacing), width, spacing)
    return (crew, ceil_div(length, crew.step)) if pieces <= crew.size * most else None


class _Pass(NamedTuple):
    """The reduction that gives a step's amounts, from the elements and the amounts of the steps before.

    For a step that looks back it gives the measures, and is then applied to those as an elementwise function.
    """

    rule: _Rule
    number: int

    @property
    def step(self) -> _Step:
        return self.rule.steps()[self.number]

    @property
    def state(self) -> tuple[k.DType, ...]:
        return (k.register_type(self.rule.dtype),) * len(self.step.measures)

    def nothing(self) -> State:
        return list(map(k.constant, self.step.neutral, self.state))

    def start(self, values: Sequence[k.Value], index: k.Value) -> State:
        return self.step.terms(_changed(self.rule.steps()[: self.number], *values)[0])

    def merge(self, a: State, b: State) -> State:
        return self.step.merge(a, b)

    def finish(self, state: State, count: k.Value) -> State:
        return state if self.step.looks_back else self.step.digest(count, *state)

    def __call__(self, *arguments: k.Value) -> State:
        return self.step.digest(*arguments)


def _changed(steps: list[_Step], element: k.Value, *more: k.Value) -> tuple[k.Value, Sequence[k.Value]]:
    """The element after the steps, whose amounts `more` starts with, and the rest of `more`."""
    for step in steps:
        count = len(step.measures)
        element, more = step.change(element, *more[:count]), more[count:]
    return element, more


class _Result(NamedTuple):
    rule: _Rule
    has_weight: bool

    def __call__(self, *values: k.Value) -> list[k.Value]:
        return [_affine(*_changed(self.rule.steps(), *values), self.has_weight)]


@primitive
def _along_lines(
    name: str, array: Array, axis: int, weight: Array | None = None, bias: Array | None = None, eps: float = 0
) -> Array:
    if not k.is_float(array.dtype):
        raise TypeError(f"{name}: needs floats, not {array.dtype}")
    axis, device, has_weight = normalize_axis_index(axis, array.ndim, name), array.device, weight is not None
    if not array.size:
        return empty(array.shape, array.dtype, device)
    source, axis, back = axis_slices.walkable(array, axis)
    shape, length = source.shape, source.shape[axis]
    # In steps of 8 bits from 16, so that few lengths compile a kernel of their own.
    length_bits = max(round_up(length.bit_length(), 8), 16) if name == "layer_norm" else 0
    rule = _Rule(name, array.dtype, eps, length_bits)
    out = empty(shape, array.dtype, device)
    more = [
        x.restrided(shape, [x.strides[0] * (n == axis) for n in range(array.ndim)])
        for x in (weight, bias)
        if x is not None
    ]
    if limits.can_bind(source, out) and (holders := _holders(source, axis)):
        crew, turns = holders
        arrays = [source, out, *more]
        axis_slices.walk(_in_one_pass, crew, arrays, axis, rule=rule, has_weight=has_weight, turns=turns)
        return out.permuted(back)
    measured, amounts = [source], list[Array]()
    for number, step in enumerate(rule.steps()):
        reducer, earlier = _Pass(rule, number), amounts
        amounts = reduce_axes(reducer, measured, [axis], reducer.state)
        if step.looks_back:
            measures, amounts = amounts, [empty(x.shape, x.dtype, device) for x in amounts]
            map_into(amounts, reducer, [reducer.state[0].type(length), *measures, *earlier])
        measured += [x.restrided(shape, (*x.strides[:axis], 0, *x.strides[axis:])) for x in amounts]
    map_into([out], _Result(rule, has_weight), [*measured, *more])
    return out.permuted(back)


@operation
def softmax(x: Any, axis: int = -1) -> Any:
    """exp(x), scaled to sum to 1 along an axis.

    >>> softmax([0.0, 0.0, -math.inf])
    array([0.5, 0.5, 0. ])
    """
    (array,), restore = operands("softmax", x)
    return restore(_along_lines("softmax", array, axis))


@operation
def normalize(x: Any, axis: int = -1) -> Any:
    """`x` scaled to Euclidean length 1 along an axis, at any magnitude. A line of zeros stays zero.

    >>> normalize([[3.0, 4.0], [0.0, 0.0]])
    array([[0.6, 0.8],
           [0. , 0. ]])
    """
    (array,), restore = operands("normalize", x)
    return restore(_along_lines("normalize", array, axis))


@operation
def layer_norm(x: Any, weight: Any = None, bias: Any = None, *, eps: float = 1e-5, axis: int = -1) -> Any:
    """(x - mean) / sqrt(variance + eps) * weight + bias along an axis, which `weight` and `bias` are as long as.

    It holds at any magnitude of `x`: no sum or square overflows or vanishes.
    """
    if not eps >= 0:
        raise ValueError(f"layer_norm: eps must be 0 or more, not {eps!r}")
    given = (x, weight, bias)
    arrays, restore = operands("layer_norm", *(item for item in given if item is not None))
    x, weight, bias = (None if item is None else arrays.pop(0) for item in given)
    for name, array in (("weight", weight), ("bias", bias)):
        if array is not None and array.shape != (x.shape[normalize_axis_index(axis, x.ndim, "layer_norm")],):
            raise ValueError(
                f"layer_norm: {name} of shape {array.shape} does not fit axis {axis} of shape {x.shape}"
            )
    return restore(_along_lines("layer_norm", x, axis, weight, bias, float(eps)))
