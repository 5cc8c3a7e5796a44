"""Elementwise work that `compile` moves into the reductions that read it."""

import numpy as np
import pytest

import tensight as ts

FUSED = {
    "distances": lambda x, y: ((x[:, None, :3] - y[:, :3]) ** 2).sum(-1),
    "columns": lambda x, y: (x * y[0] + 2).sum(0),
    "all axes": lambda x, y: abs(x - 3 * y).mean(),
    "count": lambda x, y: (x > y).sum(1, dtype="i4"),
    "any": lambda x, y: (x > y + 4).any(0, keepdims=True),
    "argmax": lambda x, y: (x * y[:, :1]).argmax(1),
    "transposed": lambda x, y: (x - y).T.min(1),
    "reshaped": lambda x, y: (x * 2).reshape(-1, 3).max(0),
    "stepped": lambda x, y: (x[:, 1::2] * y[::-1, :-1:2]).sum(1),
    "wrapping": lambda x, y: ((x * 40).astype("i1") * 9).max(1),
    "half": lambda x, y: (x.astype("f2") * y.astype("f2")).max(1),
    "two readers": lambda x, y: (d := x - y).max(1) - d.min(1),
    "also mapped": lambda x, y: (d := x * y[0]) - d.mean(1, keepdims=True),
}


def written_between(x, y):
    x = x.copy()
    product = x * y
    x[0] = 7
    return product.sum(1) + x[:, 0]


KEPT = {
    "also returned": lambda x, y: ts.concatenate([(d := x - y).sum(0)[None], d]),
    "partly read": lambda x, y: (x - y)[1:].sum(0),
    "flat index": lambda x, y: (x - y).argmax(),
    "crossed": lambda x, y: (x[:33, :33] - y[:33, :33].T).sum(0),
    "as bits": lambda x, y: (x * 2).view("i4").max(0),
    "written between": written_between,
}


def operands(shape, device):
    return [ts.asarray(x, device=device) for x in np.random.default_rng(0).standard_normal((2, *shape), "f4")]


def is_fused(function, *args):
    return any("reduced_expression" in node for node in ts.explain(function, *args).nodes)


@pytest.mark.parametrize("name", FUSED | KEPT)
def test_values_are_those_of_the_separate_operations(device, name):
    function = (FUSED | KEPT)[name]
    compiled = ts.compile(function, dynamic=True)
    for shape in (37, 33), (130, 1200):
        args = operands(shape, device)
        assert name == "written between" or is_fused(function, *args) == (name in FUSED)
        np.testing.assert_allclose(compiled(*args), function(*args), 1e-5, 1e-4, strict=True)


def test_a_new_number_compiles_nothing(device):
    (x, _), compiled = operands((37, 33), device), ts.compile(lambda x, limit: (x > limit).any(1))
    compiled(x, 0.5), compiled(x, 1.5)
    kernels = len(x.device._compiled)
    np.testing.assert_array_equal(compiled(x, 2.25), (np.asarray(x) > 2.25).any(1))
    assert len(x.device._compiled) == kernels
