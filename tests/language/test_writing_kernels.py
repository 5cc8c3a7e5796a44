"""What a user's kernel may contain, and the errors for Python that would mean something else in one."""

import math
import operator
from pathlib import Path

import numpy as np
import pytest

import tensight as ts
from tensight import kernel as k
from tensight import language as tl
from tensight.array import launch

BINARY = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.lt, operator.ge]
FORMULAS = [
    *BINARY,
    *(lambda a, b, f=f: f(7, b) for f in BINARY),
    lambda a, b: a / b + np.float32(2) * a + (np.int32(1) < b),
    lambda a, b: a**2 + 2 ** abs(b) + b**-1 - divmod(a, -3)[1],
    lambda a, b: ((a > 0) & (b > 0)) + ((a == b) | (a != 2)) * 2 + (True ^ (-a <= b)),
]
MATHS = [name for name in tl.__all__ if (getattr(tl, name).__doc__ or "").startswith("`numpy.")]


@tl.kernel
def evaluate(out, a, b, *, formulas):
    i = tl.index(0)
    for row, formula in enumerate(formulas):
        out[row, i] = formula(a[i], b[i])


def evaluated(device, formulas, a, b):
    arrays = [ts.asarray(x, device=device) for x in (a, b)]
    return np.asarray(
        evaluate(tl.Output((len(formulas), len(a)), "float32"), *arrays, grid=len(a), formulas=formulas)
    )


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_operators_have_pythons_meanings(device, dtype):
    a, b = (x.ravel().astype(dtype) for x in np.meshgrid([-7.5, -6, 0, 2, 9.25], [-4, -1.5, 2, 3]))
    expected = [[formula(x, y) for x, y in zip(a.tolist(), b.tolist(), strict=True)] for formula in FORMULAS]
    np.testing.assert_allclose(evaluated(device, FORMULAS, a, b), np.float32(expected), 1e-5, 1e-6)


def test_functions_are_numpys(device):
    def formulas(library):
        def by_name(name):
            return lambda *args: getattr(library, name)(*args[: getattr(np, name).nin])

        return [
            *map(by_name, [*MATHS, "minimum", "maximum"]),
            lambda a, b: library.where(a > b, 1, b) + library.clip(a, 0.25, 0.5),
            lambda a, b: np.square(b) + (b * 300).astype("int32").astype("uint8"),
        ]

    a, b = np.float32([0.1, 0.4, 0.9, np.nan]), np.float32([-0.5, 0.7, 1.5, 1])
    expected = np.float32([formula(a, b) for formula in formulas(np)])
    np.testing.assert_allclose(evaluated(device, formulas(tl), a, b), expected, 1e-5)


def test_floats_are_float64_beside_a_float64_array():
    @tl.kernel
    def thirds(out, number, large):
        i = tl.index(0)
        out[i] = i / 3 + number + (large - 2**40)

    assert thirds(np.empty(2), 0.1, 2**40 + 1).tolist() == [1.1, 1 / 3 + 0.1 + 1]


def test_variables_loops_and_local_arrays(device):
    @tl.kernel
    def mixed(out, numbers, step):
        i = tl.index(0)
        n, steps, total, digits = tl.var(numbers[i]), tl.var(0), tl.var(0), tl.local((2, 20), "uint8")
        with tl.while_(lambda: n > 1):
            with tl.if_(n % 2 == 0):
                n //= 2
            with tl.else_():
                n.set(3 * n + 1)
            steps += 1
            digits[1, n % 10] += 100
        for j in tl.loop(numbers[i], 0, -2):
            for weight in range(2):
                term = j * weight
            total += term
        for j in tl.loop(5, i, step):
            total += j
        out[i, 0], out[i, 1], out[i, -1] = steps, total, digits[-1, 1]

    def expected(i, n):
        path, total = [n], sum(range(n, 0, -2)) + sum(range(5, i, -1))
        while path[-1] > 1:
            path.append(3 * path[-1] + 1 if path[-1] % 2 else path[-1] // 2)
        return [len(path) - 1, total, 100 * sum(x % 10 == 1 for x in path[1:]) % 256]

    numbers = ts.asarray(np.arange(1, 40, dtype=np.int32), device=device)
    assert mixed(tl.Output((39, 3)), numbers, -1, grid=39).tolist() == [expected(i, i + 1) for i in range(39)]


def test_atomics_count_every_thread(device):
    @tl.kernel(outputs=2)
    def histogram(counts, last, image):
        y, x = tl.index()
        tl.atomic_add(counts, image[y, x], 1)
        tl.atomic_max(last, image[y, x], y)

    image = np.random.default_rng(0).integers(0, 200, (30, 41), np.uint8)
    zeros = tl.Output(200, "int32", fill=0)
    counts, last = histogram(zeros, zeros, ts.asarray(image, device=device), grid=image.shape)
    assert counts.tolist() == np.bincount(image.ravel(), minlength=200).tolist()
    assert last.tolist() == [np.nonzero(image == n)[0].max(initial=0) for n in range(200)]


def breaks(out, x):
    for _ in tl.loop(3):
        break


def returns_from_a_loop(out, x):
    for _ in tl.loop(3):
        return


def returns_from_a_branch(out, x):
    with tl.if_(x[0] > 0):
        return
    out[0] = 1


def continues(out, x):
    for i in range(3):
        with tl.if_(x[i] > 0):
            continue
        out[i] = 1


def assigns(out, x):
    v = 0.0
    with tl.if_(x[0] > 0):
        v = 1.0
    out[0] = v


def assigns_a_value(out, x):
    with tl.if_(x[0] > 0):
        v = x[1]
    out[0] = v


def swaps(out, x):
    pair = [x[0], x[1]]
    with tl.if_(pair[0] > pair[1]):
        pair[0], pair[1] = pair[1], pair[0]
    out[0] = pair[0]


def carries(out, x):
    at = 0
    for i in tl.loop(3):
        out[at] = i
        at = at + 1


def never_ends(out, x):
    left = x[0]
    with tl.while_(lambda: left > 0):
        left = x[1]


def writes_an_input(out, x):
    x[0] = 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (breaks, "break or return .* use while_"),
        (returns_from_a_loop, "break or return .* use while_"),
        (returns_from_a_branch, "return on line .* cannot leave if_"),
        (continues, "continue on line .* cannot leave if_"),
        (assigns, r"`v` is changed by Python inside the if_ .* var\("),
        (assigns_a_value, "keep it in a var"),
        (swaps, "`pair` is changed"),
        (carries, "`at` is changed by Python inside the loop"),
        (never_ends, "`left` is changed by Python inside the while_"),
        (writes_an_input, "x is an input"),
        (lambda out, x: min(x[0], 1), "minimum and maximum"),
        (lambda out, x: 1 if x[0] else 2, "if_ or where"),
        (lambda out, x: range(x.shape[0]), "use loop for range"),
        (lambda out, x: math.sqrt(x[0]), "the language's sqrt"),
        (lambda out, x: int(x[0]), r"astype\(int\)"),
        (lambda out, x: list(x), "use loop|shape"),
        (lambda out, x: x[0] + x, "index it"),
        (lambda out, x: x[0] & 1, "not defined for floats"),
        (lambda out, x: tl.var(0).set(x[0]), "variable of int32 cannot hold a float32"),
        (lambda out, x: tl.atomic_add(out, 0, 1), "takes an int32 output"),
        (lambda out, x: x[0], "returns nothing"),
        (lambda out, x: x[0, 0], "x has 1 axes"),
        (lambda out, x: x[1:], "no slices"),
        (lambda out, x: x[x[0]], "takes integers"),
        (lambda out, x: tl.local(3)[3], "index 3 is out of bounds"),
    ],
)
def test_a_mistake_is_refused_and_the_error_says_what_to_use(function, message):
    with pytest.raises((TypeError, IndexError), match=message):
        tl.kernel(function)(tl.Output(), np.ones(3, np.float32))


def test_python_variables_that_stay_in_their_block_are_allowed():
    @tl.kernel
    def temporaries(out, x):
        total = tl.var(0.0)
        for i in range(2):
            with tl.if_(x[i] > 0):
                weight, terms = i + 1.0, [x[j] for j in range(3)]
                for term in terms:
                    total += weight * term
                    break
            weight = 10.0
            total += weight
        out[()] = total

    assert temporaries(tl.Output(()), np.float32([2, -1, 0])) == 22


def test_the_internal_language_refuses_break_too():
    @k.kernel()
    def broken(out):
        for i in k.loop(0, 3):
            with k.if_(out[i] > 0):
                break

    with pytest.raises(TypeError, match="broken: Python's break"):
        launch(broken, 1, ts.zeros(3, "float32", device="cpu"))


def test_every_name_is_documented():
    text = (Path(__file__).parents[2] / "docs" / "kernels.md").read_text("utf-8")
    assert [name for name in tl.__all__ if f"`{name}" not in text or not getattr(tl, name).__doc__] == []
