"""A printed plan gives what the same Python gives on ints, for every input that passes its guards."""

import math
import operator
import random

import numpy as np
import pytest

from tensight import symbolic
from tensight.symbolic import Miss, Printer, SizeTrace, input_size

STEPS = [
    lambda a, b, c: a + b,
    lambda a, b, c: a - b,
    lambda a, b, c: c - a,
    lambda a, b, c: a * c,
    lambda a, b, c: a * b if abs(a) < 10**9 > abs(b) else a,
    lambda a, b, c: a // c,
    lambda a, b, c: -(-a // c),
    lambda a, b, c: a % c,
    lambda a, b, c: a // -c,
    lambda a, b, c: a // b if b else c,
    lambda a, b, c: a % b if b else c,
    lambda a, b, c: (a * b + b) // b if b else c,
    lambda a, b, c: c * 100 // a if a > 0 else a,
    lambda a, b, c: a >> c % 4,
    lambda a, b, c: a & 15,
    lambda a, b, c: a & -a,
    lambda a, b, c: a | c,
    lambda a, b, c: abs(a - b),
    lambda a, b, c: min(a, b),
    lambda a, b, c: symbolic.min(a, b, 50 * c),
    lambda a, b, c: symbolic.max(a, c),
    lambda a, b, c: symbolic.gcd(a, 16, b),
    lambda a, b, c: 1 << a.bit_length(),
    lambda a, b, c: a + (a == b) + (a != c) + (a <= b) + (a >= 2 * b) + (a * 3 > c),
    lambda a, b, c: math.ceil(a / c * 1.07),
    lambda a, b, c: round(a / b) if b else a,
    lambda a, b, c: a if a / 3 < b * 0.5 else b,
    lambda a, b, c: symbolic.computed(operator.mod, a, c),
    lambda a, b, c: len(range(a % c)),
]


def program(seed, n, m):
    rng, values = random.Random(seed), [n, m]
    for _ in range(10):
        step, a, b = rng.choice(STEPS), rng.choice(values), rng.choice(values)
        values.append(step(a, b, rng.choice([1, 2, 3, 4, 12, 16, 64])))
    return values


def printed(function, *values):
    trace = SizeTrace()
    result = function(
        *(input_size(trace, name, value, 2, 1000) for name, value in zip("nm", values, strict=False))
    )
    printer = Printer(trace)
    printer.guards()
    printer.line("return {}", result)
    return printer.function("n, m=0")


def test_random_programs():
    rng, served = random.Random(0), 0
    for seed in range(400):
        n, m = rng.randrange(2, 200), rng.randrange(2, 200)
        plan = printed(lambda n, m: program(seed, n, m), n, m)  # noqa: B023 (called at once)
        assert plan(n, m) == program(seed, n, m), seed
        for _ in range(30):
            other = n + rng.choice([-64, -9, -1, 0, 1, 16, 48]), m + rng.randrange(-20, 20)
            if type(found := plan(*other)) is not Miss:
                assert found == program(seed, *other), (seed, other)
                served += 1
    assert served > 4000


def test_algebra_needs_no_guard_and_limits_share_one():
    def planner(n, m):
        assert (n - 1) * m + m == n * m
        assert (n * 128) % 16 == 0 < (n + 2) * (m + 2) // (m + 2) - n
        assert n * m * 4 < 2**31
        assert 3 * n < 900
        assert n + 7 < 250
        return n

    assert printed(planner, 100, 50).source.count("if ") == 4


@pytest.mark.parametrize("use", [int, hash, str, range, np.float32, np.ceil, lambda n: [0, 1, 2, 3, 4, 5][n]])
def test_whatever_needs_a_real_int_pins_the_size(use):
    plan = printed(lambda n: (use(n), n + 1)[1], 5)
    assert (plan(5), type(plan(6))) == (6, Miss)
