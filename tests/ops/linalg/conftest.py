"""Matrices that are hard to factorise."""

import numpy as np
import pytest


def with_values(rng, values, height, width):
    """A random matrix with the given singular values."""
    u, v = (np.linalg.qr(rng.standard_normal((size, len(values))))[0] for size in (height, width))
    return u * values @ v.T


def kinds_of_matrix(rng, height, width, dtype):
    short, info = min(height, width), np.finfo(dtype)
    huge, eps = float(info.max) ** 0.85, float(info.eps)

    def normal():
        return rng.standard_normal((height, width))

    def spectrum(values):
        return lambda: with_values(rng, values, height, width)

    regular = {
        "normal": normal,
        "huge": lambda: normal() * huge,
        "tiny": lambda: normal() / huge,
        "orthogonal": spectrum(np.ones(short)),
        "clustered": spectrum(1 + np.arange(short) % 2 + 100 * eps * rng.random(short)),
        "ill-conditioned": spectrum(np.geomspace(1, 30 * eps, short)),
        "graded rows": lambda: normal() * np.geomspace(1e-5, 1e5, height)[:, None],
        "graded columns": lambda: normal() * np.geomspace(1e-5, 1e5, width),
        "permutation": lambda: rng.permutation(np.eye(height, width)),
    }
    singular = {
        "past the dtype's condition": spectrum(np.geomspace(1, eps**2, short)),
        "half rank": spectrum(np.arange(short) % 2),
        "rank one": lambda: np.outer(rng.standard_normal(height), rng.standard_normal(width)),
        "constant": lambda: np.full((height, width), rng.standard_normal()),
        "zero": lambda: np.zeros((height, width)),
        "sparse": lambda: normal() * (rng.random((height, width)) < 1 / max(height, width)),
    }
    return regular, singular


@pytest.fixture
def hard_matrices():
    """A function that gives the kinds' names, and a stack of shape (kinds, count, height, width)."""

    def make(height, width, dtype, *, count, singular):
        kinds, more = kinds_of_matrix(np.random.default_rng(height * width), height, width, dtype)
        kinds |= more if singular else {}
        return list(kinds), np.array([[draw() for _ in range(count)] for draw in kinds.values()], dtype)

    return make
