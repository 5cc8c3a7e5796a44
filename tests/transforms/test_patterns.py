"""Activations, layer norm and attention that are spelled out become one primitive, and near misses do not."""

import numpy as np
import pytest

import tensight as ts

_rng = np.random.default_rng(0)
X, WEIGHT, VECTOR = (_rng.standard_normal(shape, np.float32) for shape in [(2, 6, 8), (8, 8), (8,)])
MASK = np.where(np.tri(6, dtype=bool), 0, -np.inf).astype("f4")


def nodes(function):
    return [node.split(" = ", 1)[-1] for node in ts.explain(function, X).nodes]


def check_values(function, device="cpu"):
    x = ts.asarray(X, device=device)
    np.testing.assert_allclose(ts.compile(function)(x), function(x), 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("name", "spelled"),
    [
        ("gelu", lambda y: y * (ts.erf(y / 2**0.5) + 1) * 0.5),
        ("gelu", lambda y: 0.5 * y * (1 + ts.erf(y * 0.5**0.5))),
        ("gelu", lambda y: y * (0.5 + 0.5 * ts.erf(y * 0.5**0.5))),
        ("silu", lambda y: ts.sigmoid(y) * y),
        ("relu6", lambda y: ts.clip(y, 0, 6)),
        ("hardsigmoid", lambda y: ts.clip(y / 6 + 0.5, 0, 1)),
        ("hardswish", lambda y: y * ts.clip(y + 3, 0, 6) / 6),
        (None, lambda y: y * (ts.erf(y / 1.41) + 1) * 0.5),
        (None, lambda y: y * ts.sigmoid(1.702 * y)),
        (None, lambda y: ts.clip(y * 0.2 + 0.5, 0, 1)),
    ],
)
def test_an_activation_joins_the_product_before_it(name, spelled):
    def layer(x):
        return spelled(x @ WEIGHT + VECTOR)

    found = nodes(layer)
    assert f"activation={name!r}" in found[0] if name else "activation" not in found[0]
    assert len(found) == (1 if name else 2)
    check_values(layer)


def layer_norm(x, axis=-1, other=-1):
    centred = x - x.mean(axis, keepdims=True)
    return centred / ts.sqrt((centred**2).mean(other, keepdims=True) + 1e-2)


@pytest.mark.parametrize(
    ("function", "is_recognised"),
    [
        (lambda x: layer_norm(x) * VECTOR + VECTOR, True),
        (lambda x: VECTOR[:6, None] * layer_norm(x, 1, 1), True),
        (lambda x: layer_norm(x, 1, 2), False),
    ],
)
def test_layer_norm_is_recognised(function, is_recognised):
    assert ([node.partition("(")[0] for node in nodes(function)] == ["normalized"]) == is_recognised
    check_values(function)


def attention(x, weights_of):
    heads = x.reshape(2, 6, 2, 4).swapaxes(1, 2)
    return (weights_of((heads * 0.5) @ heads.mT) @ heads).swapaxes(1, 2).reshape(x.shape)


def without_nan(x):
    return ts.where(ts.isnan(x), 0, x)


@pytest.mark.parametrize(
    ("weights_of", "is_recognised"),
    [
        (lambda scores: ts.softmax(scores / 3), True),
        (lambda scores: without_nan(ts.softmax(scores + MASK)), True),
        (lambda scores: ts.softmax(scores, -2), False),
        (lambda scores: ts.softmax((scores + MASK) * 2), False),
    ],
)
def test_attention_is_recognised(weights_of, is_recognised):
    def function(x):
        return attention(x, weights_of)

    assert ([node.partition("(")[0] for node in nodes(function)] == ["attend"]) == is_recognised
    check_values(function)


def test_a_pattern_whose_input_changes_midway_is_left_alone():
    def function(x):
        y = x @ WEIGHT
        gate = ts.sigmoid(y)
        y[0] = 1
        return y * gate

    assert not any("silu" in node for node in nodes(function))
    check_values(function)


def test_on_a_gpu_the_projections_of_an_attention_are_one_product(device):
    def function(x):
        q, keys, v = (x @ (WEIGHT * scale) + VECTOR * scale for scale in np.float32([0.1, 0.2, 0.3]))
        return ts.multi_head_attention(q, keys, v, 2)

    assert len(ts.explain(function, ts.asarray(X, device=device)).nodes) == (4 if device == "cpu" else 2)
    check_values(function, device)
