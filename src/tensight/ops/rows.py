"""`softmax`, `layer_norm` and `normalize`: each measures a line and changes it, a few times over.

A crew holds a line while it does, so memory is read once. A line too long for that takes a pass for each measure.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

from numpy.lib.array_utils import normalize_axis_index

from tensight import kernel as k
from tensight.array import Array, empty, operands, replayed, shortcut
from tensight.ops import lines
from tensight.ops.elementwise.schedule import map_into
from tensight.ops.folding import State, fold
from tensight.ops.lines import Crew, Member, Turn, tree
from tensight.ops.rounding import ceil_div, power_of_two

_IN_FLIGHT = 4  # turns of a loop whose terms are added by a tree
_BLOCK = 128  # turns whose terms are added apart from the total
_UNROLLED = 8  # turns that a CPU keeps in registers, so that it can overlap one line with the next
_STACK_BYTES = 128 << 10  # what a CPU vector holds
_REGISTER_BYTES = 128  # what a GPU item holds, at most; half of it leaves room for more items
_LARGEST_WORKGROUP = {"cuda": 1024, "webgpu": 256}
_USUAL_CREW, _USUAL_WORKGROUP = 256, 512  # larger ones spend long at barriers
_SECTOR_BYTES = 32  # the least that a GPU reads of memory


class _Step(NamedTuple):
    """Add up the elements' terms, or take the greatest, and change each element by what that gives."""

    adds: bool
    term: Callable[[k.Value], k.Value]
    digest: Callable[[k.Value, k.Value], k.Value]
    """(measure, length) -> amount"""
    change: Callable[[k.Value, k.Value], k.Value]
    """(element, amount) -> element"""

    @property
    def neutral(self) -> float:
        return 0.0 if self.adds else -math.inf

    def measure(self, element: k.Value) -> k.Value:
        """The greatest leaves NaN out. It reaches every result through the sum that follows."""
        return self.term(element) if self.adds else k.where(k.is_nan(element), -math.inf, self.term(element))

    def merge(self, a: State, b: State) -> State:
        return [a[0] + b[0] if self.adds else k.maximum(a[0], b[0])]


def _itself(value: k.Value, *_: k.Value) -> k.Value:
    return value


def _squared(value: k.Value) -> k.Value:
    return value * value


def _unit(largest: k.Value, _: k.Value) -> k.Value:
    reach = 2.0**1000 if largest.dtype == k.f64 else 2.0**126
    return 1.0 / k.clamp(largest, 1 / reach, reach)


def _over_root(square: k.Value, _: k.Value) -> k.Value:
    return 1.0 / k.sqrt(k.where((square == 0.0) & ~k.is_nan(square), 1.0, square))


class _Rule(NamedTuple):
    name: str
    is_half: bool
    eps: float

    def steps(self) -> list[_Step]:
        times = k.Value.__mul__
        if self.name == "softmax":
            exp = k.decay if self.is_half else k.exp
            return [
                _Step(False, _itself, _itself, lambda x, top: exp(x - top)),
                _Step(True, _itself, lambda total, _: 1.0 / total, times),
            ]
        if self.name == "normalize":  # scaled by the largest first, so that no square overflows or vanishes
            return [
                _Step(False, abs, _unit, lambda x, unit: k.pinned(x * unit)),
                _Step(True, _squared, _over_root, times),
            ]
        # The mean of what is left corrects the first, which matters when the spread is small beside the mean.
        centre = _Step(True, _itself, k.Value.__truediv__, lambda x, mean: k.pinned(x - mean))
        spread = _Step(True, _squared, lambda total, length: 1.0 / k.sqrt(total / length + self.eps), times)
        return [centre, centre, spread]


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

    def elements(turn: Turn, last: tuple[_Step, k.Value] | None) -> list[k.Value]:
        """As the `last` step and its amount leave them."""
        if last is None:
            return member.load(0, turn)
        return [last[0].change(element, last[1]) for element in held.load_wide(slot(turn), width)]

    def measured(step: _Step, turn: Turn, last: tuple[_Step, k.Value] | None) -> State:
        held.store_wide(slot(turn), found := elements(turn, last))
        (measure,) = tree(step.merge, [[step.measure(element)] for element in found])
        return [turn.where(measure, step.neutral)]

    last, block = None, _BLOCK * size
    for step in rule.steps():
        total = k.var(step.neutral, dtype)
        for start in [member.start] if turns else k.loop(member.start, member.stop, block):
            part = k.var(step.neutral, dtype)
            for group in groups(start, k.minimum(start + block, member.stop)):
                (measure,) = tree(step.merge, [measured(step, turn, last) for turn in group])
                part.set(measure if turns else step.merge([part], [measure])[0])
            total.set(part if turns else step.merge([total], [part])[0])
        last = step, step.digest(member.reduce(step.merge, [total.get()])[0], member.length)
    for turn in chain.from_iterable(groups(member.start, member.stop)):
        more = [member.load(array, turn) for array in range(2, len(member.arrays))]
        found = zip(elements(turn, last), *more, strict=True)
        member.store(1, turn, [_affine(x, rest, has_weight) for x, *rest in found])


def _cpu_turns(dtype: k.DType, target: k.Target) -> int:
    return _STACK_BYTES // (dtype.itemsize * target.lanes)


def _holders(source: Array, axis: int) -> tuple[Crew, int | None] | None:
    """The crew that can hold a line, and its turns if they are compiled in."""
    length, target, dtype = source.shape[axis], source.device.target, k.register_type(source.dtype)
    is_along = lines.fastest(source) == axis
    if lines.is_short(source, axis):
        return Crew(width=length), 1
    if not target.is_gpu:
        crew = Crew(target.lanes if is_along else 1)
        if is_along and length <= _UNROLLED * crew.size:
            return crew, ceil_div(length, crew.size)
        return (crew, None) if length <= crew.size * _cpu_turns(dtype, target) else None
    width = math.gcd(lines.widest(source, axis), length)
    pieces, most = power_of_two(length // width), _REGISTER_BYTES // dtype.itemsize // width
    largest = _LARGEST_WORKGROUP[target.kind]
    if (
        is_along
    ):  # each member has several loads in flight, and there are enough members to read a run of memory
        size, spacing = max(pieces // min(most // 2, 8), min(pieces // (2 if width > 1 else 4), 8), 1), 1
        size = min(size, max(pieces // (most // 2), lines.WARP))  # one warp needs no barrier
        size = max(min(size, _USUAL_CREW), pieces // most)
    else:  # as few members as keep the device busy, and fewer lines to a workgroup as they grow
        size = max(min(lines.busy(source.device, source.size // length), pieces // 4), pieces // most, 1)
        spacing = max(_USUAL_WORKGROUP // size, _SECTOR_BYTES // source.dtype.itemsize)
        spacing = min(spacing, power_of_two(lines.beside(source, axis)), lines.WARP)
    crew = Crew(min(size, largest // spacing), width, spacing)
    return (crew, ceil_div(length, crew.step)) if pieces <= crew.size * most else None


class _Measure(NamedTuple):
    """The reduction that gives a step's amount, from the elements and the amounts of the steps before."""

    state: tuple[k.DType, ...]
    rule: _Rule
    number: int

    @property
    def step(self) -> _Step:
        return self.rule.steps()[self.number]

    def nothing(self) -> State:
        return [k.constant(self.step.neutral, self.state[0])]

    def start(self, values: Sequence[k.Value], index: k.Value) -> State:
        return [self.step.measure(_changed(self.rule, values[0], values[1:]))]

    def merge(self, a: State, b: State) -> State:
        return self.step.merge(a, b)

    def finish(self, state: State, count: k.Value) -> State:
        return [self.step.digest(state[0], count)]


def _changed(rule: _Rule, element: k.Value, amounts: Sequence[k.Value]) -> k.Value:
    for step, amount in zip(rule.steps(), amounts, strict=False):
        element = step.change(element, amount)
    return element


class _Result(NamedTuple):
    rule: _Rule
    has_weight: bool

    def __call__(self, element: k.Value, *more: k.Value) -> list[k.Value]:
        return [_affine(_changed(self.rule, element, more), more[len(self.rule.steps()) :], self.has_weight)]


@replayed
def _along_lines(
    name: str, array: Array, axis: int, weight: Array | None = None, bias: Array | None = None, eps: float = 0
) -> Array:
    if not k.is_float(array.dtype):
        raise TypeError(f"{name}: needs floats, not {array.dtype}")
    axis, device, has_weight = normalize_axis_index(axis, array.ndim, name), array.device, weight is not None
    if not array.size:
        return empty(array.shape, array.dtype, device)
    source, axis, back = lines.walkable(array, axis)
    shape, rule = source.shape, _Rule(name, array.dtype.itemsize == 2, eps)
    out = empty(shape, array.dtype, device)
    more = [
        x.restrided(shape, [x.strides[0] * (n == axis) for n in range(array.ndim)])
        for x in (weight, bias)
        if x is not None
    ]
    can_bind = all(x.window.high - x.window.low <= device.window_limit for x in (source, out))
    if can_bind and (holders := _holders(source, axis)):
        crew, turns = holders
        arrays = [source, out, *more]
        lines.walk(_in_one_pass, crew, arrays, axis, rule=rule, has_weight=has_weight, turns=turns)
        return out.permuted(back)
    state, measured = (k.register_type(array.dtype),), [source]
    for number in range(len(rule.steps())):
        (amounts,) = fold(_Measure(state, rule, number), measured, [axis], state)
        measured.append(amounts.restrided(shape, (*amounts.strides[:axis], 0, *amounts.strides[axis:])))
    map_into([out], _Result(rule, has_weight), [*measured, *more])
    return out.permuted(back)


@shortcut
def softmax(x: Any, axis: int = -1) -> Any:
    """exp(x), scaled to sum to 1 along an axis.

    >>> softmax([0.0, 0.0, -math.inf])
    array([0.5, 0.5, 0. ])
    """
    (array,), restore = operands("softmax", x)
    return restore(_along_lines("softmax", array, axis))


@shortcut
def normalize(x: Any, axis: int = -1) -> Any:
    """`x` scaled to Euclidean length 1 along an axis, at any magnitude. A line of zeros stays zero.

    >>> normalize([[3.0, 4.0], [0.0, 0.0]])
    array([[0.6, 0.8],
           [0. , 0. ]])
    """
    (array,), restore = operands("normalize", x)
    return restore(_along_lines("normalize", array, axis))


@shortcut
def layer_norm(x: Any, weight: Any = None, bias: Any = None, *, eps: float = 1e-5, axis: int = -1) -> Any:
    """(x - mean) / sqrt(variance + eps) * weight + bias along an axis, which `weight` and `bias` are as long as."""
    given = (x, weight, bias)
    arrays, restore = operands("layer_norm", *(item for item in given if item is not None))
    x, weight, bias = (None if item is None else arrays.pop(0) for item in given)
    for name, array in (("weight", weight), ("bias", bias)):
        if array is not None and array.shape != (x.shape[normalize_axis_index(axis, x.ndim, "layer_norm")],):
            raise ValueError(
                f"layer_norm: {name} of shape {array.shape} does not fit axis {axis} of shape {x.shape}"
            )
    return restore(_along_lines("layer_norm", x, axis, weight, bias, float(eps)))
