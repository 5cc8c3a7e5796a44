"""Random programs in the kernel language, each of which can also be evaluated by NumPy.

An expression or a statement is a function of a machine: `_Tracer` emits it, and `_Evaluator` runs it for all threads
at once, under a mask. Programs keep to what the language defines, and results must be equal, not close: signed
integers never overflow, threads never race, and floats are sixteenths of at most 64, whose products are exact.
"""

import operator
import random
from typing import Any, NamedTuple

import numpy as np

import tensight as ts
from support.dtypes import bf16
from tensight import kernel as k
from tensight.array import launch

BOOL, I32, U32, I64, F32, F64 = k.bool_, k.i32, k.u32, k.i64, k.f32, k.f64
_STORED = [*map(np.dtype, ["?", "i1", "u1", "i2", "u2", "f2"]), bf16, I32, F32]
_INPUTS, _OUTPUTS, _COUNTERS, _LOCAL = range(3), range(3, 7), 7, 8
_INPUT_SIZE = 1 << 13
_LOCAL_SIZE = 8
_MOST_ITERATIONS = 3


class _NumpyMaths:
    """NumPy's counterparts of the language's functions."""

    minimum, maximum, where, floor, rint, sqrt = np.minimum, np.maximum, np.where, np.floor, np.rint, np.sqrt
    clamp = staticmethod(np.clip)
    fma = staticmethod(lambda a, b, c: a * b + c)
    popcount = staticmethod(lambda a: np.bitwise_count(a.view(U32)).astype(a.dtype))


class _Tracer:
    maths = k

    def __init__(self, arrays, scalars, program):
        self.x, self.y = (value.to(I32) for value in k.position())
        self.arrays, self.scalars = [*arrays, k.local(_LOCAL_SIZE, program.local_type)], scalars
        self.values = {}

    constant = staticmethod(k.constant)
    cast = staticmethod(k.Value.to)
    bits = staticmethod(k.Value.bits)
    divide = staticmethod(operator.floordiv)
    remainder = staticmethod(operator.mod)

    def declare(self, name, value):
        self.values[name] = k.var(value)

    def assign(self, name, value):
        self.values[name].set(value)

    def load(self, array, index, width, aligned, mask):
        return self.arrays[array].load_wide(index, width, aligned=aligned, mask=mask)

    def store(self, array, index, values, aligned=False):
        self.arrays[array].store_wide(index, values, aligned=aligned)

    def atomic(self, operation, index, value):
        self.arrays[_COUNTERS].atomic(operation, index, value)

    def branch(self, condition, taken, otherwise):
        with k.if_(condition):
            taken(self)
        with k.else_():
            otherwise(self)

    def loop(self, condition, body):
        with k.while_(lambda: condition(self)):
            body(self)

    def subgroup(self, name, *args):
        return getattr(k.subgroup, name)(*args)

    def exchange(self, value, source):
        buffer = k.shared(k.target().lanes, value.dtype)
        k.barrier()
        buffer[self.x] = value
        k.barrier()
        return buffer[source]

    def pack(self, array, start, value, flag):
        return k.subgroup.pack(self.arrays[array], start, value, flag)


class _Evaluator:
    """Runs a program in NumPy. A value is an array of the grid's shape, so a subgroup is a row."""

    maths = _NumpyMaths

    def __init__(self, arrays, scalars, program):
        self.y, self.x = np.indices(program.grid[::-1], I32)
        self.arrays = [*arrays, np.zeros(self.x.size * _LOCAL_SIZE, program.local_type)]
        self.scalars = [self.constant(x, F32 if isinstance(x, float) else I64) for x in scalars]
        self.values, self.active = {}, np.ones(self.x.shape, bool)

    def constant(self, number, dtype):
        return np.full(self.x.shape, number, dtype)

    cast = staticmethod(np.ndarray.astype)
    bits = staticmethod(np.ndarray.view)
    divide = staticmethod(lambda a, b: (a - np.fmod(a, b)) // b)
    remainder = staticmethod(np.fmod)

    def declare(self, name, value):
        self.values[name] = value

    def assign(self, name, value):
        self.values[name] = np.where(self.active, value, self.values[name])

    def _indices(self, array, index, wanted):
        if array == _LOCAL:
            index = index + _LOCAL_SIZE * np.arange(index.size).reshape(index.shape)
        assert (index[wanted] >= 0).all()
        return index[wanted]

    def load(self, array, index, width, aligned, mask):
        wanted, source = self.active if mask is None else self.active & mask, self.arrays[array]
        parts = [self.constant(0, k.register_type(source.dtype)) for _ in range(width)]
        for number, part in enumerate(parts):
            part[wanted] = source[self._indices(array, index, wanted) + number]
        return parts

    def store(self, array, index, values, aligned=False):
        for number, value in enumerate(values):
            self.arrays[array][self._indices(array, index, self.active) + number] = value[self.active]

    def atomic(self, operation, index, value):
        function = np.add if operation == "add" else np.maximum
        function.at(self.arrays[_COUNTERS], index[self.active], value[self.active])

    def branch(self, condition, taken, otherwise):
        outer = self.active
        for self.active, block in (outer & condition, taken), (outer & ~condition, otherwise):
            block(self)
        self.active = outer

    def loop(self, condition, body):
        outer = self.active
        while (going := self.active & condition(self)).any():
            self.active = going
            body(self)
        self.active = outer

    def subgroup(self, name, value, argument=None):
        match name:
            case "sum" | "min" | "max":
                function = {"sum": np.sum, "min": np.min, "max": np.max}[name]
                return self.constant(function(value, 1, keepdims=True), value.dtype)
            case "inclusive_scan":
                return value.cumsum(1, value.dtype)
            case "ballot":
                return self.subgroup("sum", value.astype(U32) << self.x.view(U32)).view(I32)
            case "sums":
                return np.choose(self.x % len(value), [self.subgroup("sum", x) for x in value])
            case "shuffle_xor":
                return self.exchange(value, self.x ^ argument)
            case "shuffle_up":
                return self.exchange(value, np.where(self.x >= argument, self.x - argument, self.x))
            case "shuffle":
                return self.exchange(value, argument)

    def exchange(self, value, source):
        return np.take_along_axis(value, source, 1)

    def pack(self, array, start, value, flag):
        before = flag.cumsum(1, I32) - flag
        self.branch(flag, lambda m: m.store(array, start + before, [value]), lambda m: None)
        return self.subgroup("sum", flag.astype(I32))


def _sixteenths(m, value):
    return m.maths.clamp(m.maths.floor(value * 16.0) / 16.0, -64.0, 64.0)


def _converted(m, value, source, dtype):
    """Convert to `dtype`, after bringing the value into the range that the programs keep to."""
    if source.kind == "f" and dtype == U32:
        value = abs(value)
    elif source.kind in "iu" and dtype.kind == "f":
        return m.cast(value >> 8 * source.itemsize - 10, dtype) / 16.0
    return m.cast(value, dtype)


def _operations(dtype):
    """Functions of a machine and of values of one type, which give that type."""
    either = [lambda m, a, b: m.maths.minimum(a, b), lambda m, a, b: m.maths.maximum(a, b)]
    bitwise = [
        lambda m, a, b: a & b,
        lambda m, a, b: a | b,
        lambda m, a, b: a ^ b,
        lambda m, a: ~a,
        lambda m, a, b, c: (a & b) | (~a & c),
    ]
    if dtype == BOOL:
        return [*bitwise, lambda m, a, b: m.maths.maximum(a * 2, b << 1) > 1]
    if dtype.kind == "f":
        return [
            *either,
            lambda m, a, b: _sixteenths(m, a + b),
            lambda m, a, b: _sixteenths(m, a - b),
            lambda m, a, b: _sixteenths(m, a * b),
            lambda m, a, b, c: _sixteenths(m, m.maths.fma(a, b, c)),
            lambda m, a: -a,
            lambda m, a: abs(a),
            lambda m, a: m.maths.floor(a),
            lambda m, a: m.maths.rint(a),
            lambda m, a: m.maths.rint(m.maths.sqrt(a * a) * 16.0) / 16.0,
        ]
    size = 8 * dtype.itemsize
    spare, half = (1, size // 2) if dtype.kind == "i" else (0, 0)  # shifts that keep signed results in range
    return [
        *either,
        *bitwise,
        lambda m, a, b: (a >> spare) + (b >> spare),
        lambda m, a, b: (a >> spare) - (b >> spare),
        lambda m, a, b: (a >> half) * (b >> half),
        lambda m, a, b: m.divide(a >> spare, b >> size - 9 | 1),
        lambda m, a, b: m.remainder(a >> spare, b >> size - 9 | 1),
        lambda m, a: m.divide(a, m.constant(7, dtype)) ^ m.remainder(a, m.constant(8, dtype)),
        lambda m, a, b: a << (b & size - 1),
        lambda m, a, b: a >> (b & size - 1),
        lambda m, a: -(a >> spare),
        lambda m, a: abs(a >> spare),
        *[lambda m, a: m.maths.popcount(a)] * (size == 32),
    ]


class _Scope(NamedTuple):
    variables: tuple[tuple[Any, np.dtype], ...]
    converged: bool
    """Whether a whole subgroup runs this code, or none of it."""
    uniform: bool = False
    """Whether an expression must be the same in all threads of a row."""


class RandomProgram:
    """A random kernel with its data. A seed gives the same one on all devices with the same lanes and types."""

    def __init__(self, seed, device):
        self._random, self._data = random.Random(seed), np.random.default_rng(seed)
        self.device, self._is_subgroup, self.lanes = device, seed % 2 == 1, device.target.lanes
        wide = [I64, F64] if device.supports(F64) and device.supports(I64) else []
        self._types, self._numbers = [BOOL, I32, I32, U32, F32, *wide], [I32, U32, F32, *wide]
        width = self.lanes if self._is_subgroup else self._pick([1, 7, 16, 19, 45, 64, 131])
        self.grid, self.local_type = (width, self._pick([1, 3, 6])), self._pick(self._numbers)
        self._stored = [*(self._pick(_STORED + wide) for _ in range(6)), I32, I32]
        self._used = dict.fromkeys(_OUTPUTS, 0)
        # A number past 2**31 asks for the variant with 64-bit indices.
        self._scalars = (
            self._pick([0, 3, 50]),
            -2.5,
            2**40 if seed % 3 == 0 and device.kind != "webgpu" else 1,
        )
        self._body = self._main()

    def _pick(self, options):
        return self._random.choice(options)

    def _chance(self, probability):
        return self._random.random() < probability

    def _draw(self, dtype, count):
        if dtype == BOOL:
            return self._data.random(count) < 0.5
        if k.is_float(dtype):
            return (self._data.integers(-1024, 1025, count) / 16).astype(dtype)
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        edges = self._data.choice(np.array([low, high, 0, 1, 2, 31], dtype), count)
        return np.where(self._data.random(count) < 0.3, edges, self._data.integers(low, high, count, dtype))

    def _expression(self, dtype, scope, depth=3):
        if depth <= 0:
            return self._leaf(dtype, scope)
        if self._chance(0.1):
            scope = scope._replace(uniform=True)

        def operands(dtype, count):
            return [self._expression(dtype, scope, depth - self._pick([1, 1, 2])) for _ in range(count)]

        kind = self._pick(["operation"] * 4 + ["select", "cast", "load", "load", "subgroup", "subgroup"])
        if kind == "select":
            args = operands(BOOL, 1) + operands(dtype, 2)
            return lambda m: m.maths.where(*(arg(m) for arg in args))
        if kind == "load":
            return self._load(dtype, scope, depth)
        if kind == "subgroup" and scope.converged:
            return self._subgroup(dtype, scope, depth)
        if kind == "cast":
            (value,) = operands(source := self._pick(self._types), 1)
            if {source, dtype} == {I32, U32} or (
                (source, dtype) in [(F32, I32), (F64, I64)] and self._chance(0.5)
            ):
                # Adding 1/32 avoids zero, whose sign may differ.
                return lambda m: m.bits(value(m) + 1 / 32 if source.kind == "f" else value(m), dtype)
            return self._as(dtype, source, value)
        if dtype == BOOL and self._chance(0.7):
            a, b = operands(self._pick(self._types), 2)
            compare = getattr(operator, self._pick(["lt", "le", "gt", "ge", "eq", "ne"]))
            return lambda m: compare(a(m), b(m))
        function = self._pick(_operations(dtype))
        args = operands(dtype, function.__code__.co_argcount - 1)
        return lambda m: function(m, *(arg(m) for arg in args))

    def _as(self, dtype, source, value):
        return lambda m: _converted(m, value(m), source, dtype)

    def _leaf(self, dtype, scope):
        kind = self._pick(["variable"] * 5 + ["constant", "scalar", "position"])
        if kind == "variable" and scope.variables and not scope.uniform:
            name, source = self._pick([v for v in scope.variables if v[1] == dtype] or scope.variables)
            return self._as(dtype, source, lambda m: m.values[name])
        if kind == "constant":
            number = self._draw(dtype, 1).item()
            return lambda m: m.constant(number, dtype)
        if kind == "scalar" and dtype.kind == "f":
            return lambda m: m.cast(m.scalars[1], dtype)
        position = self._position(scope)
        if dtype == BOOL:
            return lambda m: position(m) & 3 != 0
        return lambda m: (
            _sixteenths(m, m.cast(position(m), dtype) / 16.0)
            if dtype.kind == "f"
            else m.cast(position(m), dtype)
        )

    def _position(self, scope):
        """An index that is linear in x. Its stride decides which kind of load the CPU uses."""
        step = 0 if scope.uniform else self._pick([0, 1, 1, 1, -1, 2, -2, 3, 4, -4, 8, 16, 17])
        start, pitch = self._random.randrange(600, 700), self._pick([0, 5, 64])
        if step < 0 and self._chance(0.5):
            return lambda m: m.cast(m.scalars[0], I32) + start + m.y * pitch - m.x * -step
        return lambda m: m.x * step + start + m.y * pitch if step else m.y * pitch + m.cast(m.scalars[0], I32)

    def _load(self, dtype, scope, depth):
        if self._chance(0.25) and not scope.uniform:
            slot = self._expression(I32, scope._replace(uniform=self._chance(0.5)), depth - 1)
            return self._as(dtype, self.local_type, lambda m: m.load(_LOCAL, slot(m) & 7, 1, False, None)[0])
        array, width = self._pick(_INPUTS), self._pick([1, 1, 2, 2, 3, 4])
        aligned, part = width != 3 and self._chance(0.4), self._random.randrange(width)
        aligned = aligned and width * self._stored[array].itemsize <= 16
        mask = self._expression(BOOL, scope, depth - 1) if self._chance(0.4) else None
        position = self._position(scope)
        gathered = self._expression(I32, scope, depth - 1) if self._chance(0.3) else None

        def load(m):
            index, wanted = gathered(m) & 1023 if gathered else position(m), mask and mask(m)
            if gathered and mask:
                index = m.maths.where(wanted, index, index - 2**27)
            return m.load(array, index * width if aligned else index, width, aligned, wanted)[part]

        return self._as(dtype, k.register_type(self._stored[array]), load)

    def _subgroup(self, dtype, scope, depth):
        names = ["sum", "min", "max", "ballot", "shuffle"]
        name = self._pick(
            names + ["inclusive_scan", "sums", "shuffle_xor", "shuffle_up", "shared"] * (not scope.uniform)
        )
        source, inner = self._pick(self._numbers), scope._replace(uniform=False)
        value = self._expression(BOOL if name == "ballot" else source, inner, depth - 1)
        lane = self._expression(I32, scope._replace(uniform=name == "shuffle"), depth - 2)
        distance = self._pick([1, 2, self.lanes // 2])

        def across(m):
            own = value(m)
            if name in ("sum", "inclusive_scan", "sums"):
                own = own >> 6 if source.kind == "i" else own
                total = m.subgroup(name, [own, -own] if name == "sums" else own)
                return _sixteenths(m, total) if source.kind == "f" else total
            if name == "shared":
                return m.exchange(own, lane(m) & self.lanes - 1)
            if name == "shuffle":
                return m.subgroup(name, own, lane(m) & self.lanes - 1)
            return m.subgroup(name, own, *[distance] * (name in ("shuffle_xor", "shuffle_up")))

        return self._as(dtype, I32 if name == "ballot" else source, across)

    def _region(self, array, stride):
        """The start of a part of an output that no other statement writes."""
        start = self._used[array]
        self._used[array] += -(-self.grid[0] * self.grid[1] * stride // 16) * 16
        return start

    def _store(self, scope, given=None):
        array = _OUTPUTS[-1] if given else self._pick(_OUTPUTS)
        dtype, width = k.register_type(self._stored[array]), 1 if given else self._pick([1, 1, 2, 3, 4])
        values = [given] if given else [self._expression(dtype, scope) for _ in range(width)]
        stride, across = width * self._pick([1, 1, 1, 2]), self.grid[0]
        aligned = width != 3 and width * self._stored[array].itemsize <= 16 and self._chance(0.5)
        start, order = (
            self._region(array, stride),
            self._pick(["forward", "forward", "backward", "scattered"]),
        )

        def store(m):
            x = across - 1 - m.x if order == "backward" else m.x
            x = m.remainder(x * 11, m.constant(across, I32)) if order == "scattered" else x
            parts = [value(m) for value in values]
            # A square has more bits than a narrow float holds.
            parts = [part * part if dtype.kind == "f" else part for part in parts]
            m.store(array, (m.y * across + x) * stride + start, parts, aligned)

        return store

    def _statement(self, scope, depth):
        kinds = ["assign"] * 3 + ["store"] * 2 + ["local", "atomic", "divide"] + ["pack"] * scope.converged
        kind, (name, dtype) = (
            self._pick(kinds + ["branch", "loop"] * 2 * (depth > 0)),
            self._pick(scope.variables),
        )
        if kind == "store":
            return self._store(scope)
        if kind == "assign":
            value = self._expression(dtype, scope)
            return lambda m: m.assign(name, value(m))
        a, b = self._expression(I32, scope, 2), self._expression(I32, scope, 2)
        if kind == "local":
            value = self._expression(self.local_type, scope)
            return lambda m: m.store(_LOCAL, a(m) & 7, [value(m)])
        if kind == "atomic":
            operation = self._pick(["add", "max"])
            return lambda m: m.atomic(operation, (a(m) & 3) + 4 * (operation == "max"), b(m) >> 17)
        if kind == "divide":  # the threads that stay out would divide by zero

            def divide(m):
                above, below = a(m) >> 1, b(m) & 3
                quotient = self._as(dtype, I32, lambda m: m.divide(above, below))
                m.branch(below != 0, lambda m: m.assign(name, quotient(m)), lambda m: None)

            return divide
        if kind == "pack":
            start, flag = self._region(_OUTPUTS[-1], 1), self._expression(BOOL, scope)
            count = self._as(
                dtype, I32, lambda m: m.pack(_OUTPUTS[-1], m.y * self.lanes + start, a(m), flag(m))
            )
            return lambda m: m.assign(name, count(m))
        is_uniform = self._chance(0.4)
        inner = scope._replace(converged=scope.converged and is_uniform)
        if kind == "branch":
            condition = self._expression(BOOL, scope._replace(uniform=is_uniform))
            blocks = self._block(inner, depth - 1, 3), self._block(inner, depth - 1, self._pick([0, 2]))
            return lambda m: m.branch(condition(m), *blocks)
        counter, bound = object(), self._expression(I32, inner._replace(uniform=is_uniform), 2)
        body = self._block(inner, depth - 1, 3)

        def iteration(m):
            body(m)
            m.assign(counter, m.values[counter] + 1)

        def loop(m):
            m.declare(counter, m.constant(0, I32))
            m.loop(lambda m: m.values[counter] < bound(m) & _MOST_ITERATIONS, iteration)

        return loop

    def _declaration(self, dtype, scope):
        name, value = object(), self._expression(dtype, scope._replace(uniform=self._chance(0.3)), 2)
        return lambda m: m.declare(name, value(m)), scope._replace(
            variables=(*scope.variables, (name, dtype))
        )

    def _block(self, scope, depth, length):
        declare, scope = self._declaration(self._pick(self._types), scope)
        statements = [declare, *(self._statement(scope, depth) for _ in range(length))]
        return lambda m: [statement(m) for statement in statements]

    def _main(self):
        def clear(m):
            for slot in range(_LOCAL_SIZE):
                m.store(_LOCAL, m.constant(slot, I32), [m.constant(slot, self.local_type)])

        scope, statements = _Scope((), self._is_subgroup), [clear]
        for dtype in self._types:
            declare, scope = self._declaration(dtype, scope)
            statements.append(declare)
        statements.append(self._block(scope, 2, 5))
        for name, dtype in scope.variables:
            for shift in (0, 32) if dtype == I64 else (0,):
                statements.append(self._store(scope, _word(name, dtype, shift)))
        return statements

    def _run(self, machine):
        for statement in self._body:
            statement(machine)

    def results(self):
        """Run the program. Returns the device's output arrays, and NumPy's."""
        sizes = [2 * _INPUT_SIZE] * len(_INPUTS) + [self._used[array] + 16 for array in _OUTPUTS] + [8]
        expected = [self._draw(dtype, size) for dtype, size in zip(self._stored, sizes, strict=True)]
        expected[_COUNTERS][:] = 0
        found = [ts.asarray(array.copy(), device=self.device) for array in expected]

        def program(arrays, scalars):
            self._run(_Tracer(arrays, scalars, self))

        kernel = (
            k.kernel(subgroup=True) if self._is_subgroup else k.kernel(block=self._pick([(128, 1), (16, 4)]))
        )
        launch(kernel(program), self.grid, tuple(found), self._scalars)
        with np.errstate(all="ignore"):  # of threads that are masked out
            self._run(_Evaluator(expected, self._scalars, self))
        return [np.asarray(array) for array in found[len(_INPUTS) :]], expected[len(_INPUTS) :]


def _word(name, dtype, shift):
    """A variable's value, or half of it, as an int32."""
    if dtype.kind == "f":
        return lambda m: m.cast(m.values[name] * 16.0, I32)
    return lambda m: m.cast(m.values[name] >> shift if shift else m.values[name], I32)
