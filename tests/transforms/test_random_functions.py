"""Random functions with views, writes in place and held arrays give the same bits compiled as eagerly."""

import numpy as np
import pytest

import tensight as ts

SIDE = 6
VIEWS = [
    lambda x: x,
    lambda x: x,
    lambda x: x.T,
    lambda x: x[::-1],
    lambda x: x[:, ::-1].T,
    lambda x: x.reshape(-1).reshape(SIDE, SIDE),
]
PARTS = [np.s_[:], np.s_[:], np.s_[1:], np.s_[:, 2], np.s_[::2, :3]]
MAKERS = [
    lambda a, b, rate: a + b,
    lambda a, b, rate: a * b,
    lambda a, b, rate: a * a - b * b,
    lambda a, b, rate: a - rate * b,
    lambda a, b, rate: ts.maximum(a, 0),
    lambda a, b, rate: ts.where(a > b, a, -b),
    lambda a, b, rate: a + b[0],
    lambda a, b, rate: a * (b[:, 1:2] + 1),
    lambda a, b, rate: a - b.max(axis=0),
    lambda a, b, rate: a.copy(),
    lambda a, b, rate: a.astype("f2").astype("f4") * rate,
    lambda a, b, rate: ts.concatenate([a[:2], b[2:]]),
    lambda a, b, rate: a + ts.asarray(np.arange(SIDE, dtype="f4"), device=a.device),
    lambda a, b, rate: ts.zeros((SIDE, SIDE), "f4", device=a.device),
    lambda a, b, rate: ts.asarray(np.eye(SIDE, dtype="f4"), device=a.device),
]


def random_function(seed, held):
    def function(x, y, rate):
        rng, values = np.random.default_rng(seed), [x, y, held]

        def pick(options):
            return options[rng.integers(len(options))]

        def operand():
            return pick(VIEWS)(pick(values[-2:] if rng.random() < 0.5 else values))

        for _ in range(12):
            a, b, chance = operand(), operand(), rng.random()
            if chance < 0.1:
                part = pick(PARTS)
                a[part] = b[part]
            elif chance < 0.2:
                a += b
            elif chance < 0.25:
                a[pick(PARTS)] *= rate
            else:
                values.append(pick(MAKERS)(a, b, rate))
        return values[-1], operand(), operand()[1:]

    return function


def run(transform, seed, device):
    """Everything that can be seen after each of some calls. In the last, both arguments are one array."""
    rng, seen = np.random.default_rng(seed), []
    x, y, held = (ts.asarray(rng.uniform(-1, 1, (SIDE, SIDE)), "f4", device) for _ in range(3))
    function = transform(random_function(seed, held))
    for a, b, rate in ((x, y, 0.3), (y, x, -0.7), (x, x, 0.3), (held, y, 0.1)):
        seen += [np.array(each) for each in (*function(a, b, rate), x, y, held)]
    return seen


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(6, 30))]
)
def test_a_compiled_function_gives_what_it_gives_eagerly(device, seed):
    for found, expected in zip(run(ts.compile, seed, device), run(lambda f: f, seed, device), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
