"""`numpy.linalg`. Most cases share one batch of 3x3 matrices, and so their kernels."""

import numpy as np

from support.numpy_cases import Case


def _without_signs(result):
    return result[0], np.abs(np.asarray(result[1]))


def cases(rng):
    a, tall, v = (rng.standard_normal(shape, np.float32) for shape in ((5, 3, 3), (7, 3), (3,)))
    regular = a + 4 * np.eye(3, dtype=np.float32)
    definite, low_rank = regular @ regular.mT, np.float32([[1, 2, 0], [2, 4, 0], [0, 0, 0]])
    for name, *args in [
        ("eigvalsh", a), ("qr", regular), ("cholesky", definite), ("slogdet", regular), ("slogdet", low_rank),
        ("svdvals", a), ("pinv", regular), ("pinv", low_rank, 1e-5), ("matrix_rank", low_rank), ("matrix_rank", v),
        ("matrix_power", a, 5), ("matrix_power", a, 0), ("matrix_power", regular, -2), ("cond", regular),
        ("cond", low_rank, 1), ("lstsq", tall, tall[:, 0] ** 2), ("lstsq", low_rank, a[0]), ("norm", a),
        ("norm", tall, None, 1), ("norm", tall, "nuc"), ("matrix_norm", a), ("vector_norm", a), ("matmul", a, a),
        ("multi_dot", [tall, a[0], a[1], v]), ("trace", a), ("diagonal", a), ("outer", v, v), ("cross", tall, v),
        ("vecdot", tall, v), ("tensordot", a, a[0]), ("matrix_transpose", a),
    ]:  # fmt: skip
        yield Case(f"linalg.{name}", *args).given(tolerance=4)
    yield Case("linalg.eigh", a).given(compared=_without_signs, tolerance=8)
    for case in [
        Case("linalg.eigvalsh", a, UPLO="U"),
        Case("linalg.cholesky", np.triu(definite), upper=True),
        Case("linalg.qr", regular, mode="r"),
        Case("linalg.qr", tall[:4], mode="complete"),
        Case("linalg.qr", tall[:, :0], mode="complete"),
        Case("linalg.pinv", regular, rtol=np.linspace(0, 0.9, 5, dtype=np.float32)),
        Case("linalg.matrix_rank", regular, tol=4.0),
        Case("linalg.norm", tall[:0], np.inf, 0),
        *(Case("linalg.norm", a, order, (2, 1), True) for order in (1, -2, -np.inf)),
        *(Case("linalg.vector_norm", a, axis=(0, 2), ord=order) for order in (0, 1, 3, np.inf)),
    ]:
        yield case.given(tolerance=4, is_sweep=True)
