"""`eigh`, `qr` and `cholesky` by each of their kernels and libraries, and the range of `norm` and `slogdet`."""

import numpy as np
import pytest

import tensight as ts
from support.offline import CompileForCuda
from support.planning import survey

EPS = np.finfo(np.float32).eps
SCALES = np.float32([1, 1e30, 1e-30])[:, None, None, None]
# A lane each; a group each, at an odd and an even size; the library.
SIZES = [
    3, 13, 16, 110,
    *(pytest.param(size, marks=pytest.mark.exhaustive) for size in (5, 32)),
]  # fmt: skip


def hard(height, width):
    """Random, rank one, constant, triangular and zero matrices, at each of `SCALES`."""
    normal = np.random.default_rng(0).standard_normal((height, width), np.float32)
    kinds = normal, normal[:, :1] * normal[:1], np.ones_like(normal), np.triu(normal), 0 * normal
    return np.array(kinds) * SCALES


def on_host(results):
    return [np.asarray(result).astype(np.float64) for result in results]


def assert_close(found, expected, size):
    """To a few roundings of the largest entry of each matrix."""
    largest = np.abs(expected).max((-2, -1), keepdims=True)
    assert (np.abs(found - expected) <= (16 + 2 * size) * EPS * largest).all()


def lower_only(a):
    return np.where(np.tri(a.shape[-1], dtype=bool), a, np.float32("nan"))


@pytest.mark.parametrize("size", SIZES)
def test_eigh_reads_one_triangle_and_is_accurate_at_any_scale(device, size):
    a = hard(size, size) + hard(size, size).mT
    values, vectors = on_host(ts.linalg.eigh(ts.asarray(lower_only(a), device=device)))
    assert_close(vectors * values[..., None, :] @ vectors.mT, a, size)
    assert_close(vectors.mT @ vectors, np.eye(size), size)
    assert (np.diff(values) >= 0).all()
    if size > 6:  # where the triangle is not compiled in
        upper = ts.linalg.eigh(ts.asarray(lower_only(a).mT, device=device), "U").eigenvalues
        np.testing.assert_array_equal(np.asarray(upper), values)


@pytest.mark.parametrize(
    ("height", "width", "mode"),
    [(3, 3, "reduced"), (13, 13, "reduced"), (9, 14, "reduced"), (14, 9, "complete"), (110, 110, "reduced")]
    + [pytest.param(300, 5, mode, marks=pytest.mark.exhaustive) for mode in ("reduced", "complete")],
)
def test_qr_is_accurate_and_has_lapack_s_signs(device, height, width, mode):
    a = hard(height, width)
    q, r = on_host(ts.linalg.qr(ts.asarray(a, device=device), mode))
    assert_close(q @ r, a, height // 4 + width)
    assert_close(q.mT @ q, np.eye(q.shape[-1]), height // 4 + width)
    assert not np.tril(r, -1).any()
    found, expected = (np.sign(x[:, [0, 3]].diagonal(0, -2, -1)) for x in (r, np.linalg.qr(a, mode).R))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("size", SIZES)
def test_cholesky_reads_one_triangle_and_is_accurate_at_any_scale(device, size):
    roots = hard(size, size)[0]
    a = (roots @ roots.mT + np.eye(size, dtype=np.float32)) * SCALES
    (lower,) = on_host([ts.linalg.cholesky(ts.asarray(lower_only(a), device=device))])
    assert_close(lower @ lower.mT, a, size)
    assert not np.triu(lower, 1).any()
    if size > 6:
        (upper,) = on_host([ts.linalg.cholesky(ts.asarray(lower_only(a).mT, device=device), upper=True)])
        assert_close(upper.mT, lower, size)
        (alone,) = on_host([ts.linalg.cholesky(ts.asarray(lower_only(a)[1], device=device))])
        assert_close(alone, lower[1], size)


@pytest.mark.parametrize("size", [3, 13, 110])
def test_a_bad_matrix_is_named_and_spoils_no_other(device, size):
    host = np.tile(np.eye(size, dtype=np.float32), (9, 1, 1))
    host[2, -1, -1], host[4, -1, 0] = -1, np.nan
    a = ts.asarray(host, device=device)
    with pytest.raises(
        np.linalg.LinAlgError, match=r"cholesky: .* index 2 is not positive definite \(and 1 more"
    ):
        ts.linalg.cholesky(a)
    with pytest.raises(np.linalg.LinAlgError, match=r"eigh: .* index 4 is not finite"):
        ts.linalg.eigh(a)
    for (*_, factor, failed), bad in (ts.linalg.cholesky_ex(a), [2, 4]), (ts.linalg.eigh_ex(a), [4]):
        assert np.flatnonzero(np.asarray(failed)).tolist() == bad
        np.testing.assert_array_equal(np.abs(np.asarray(factor)[5]).sum(0), 1)
    for factor in on_host(ts.linalg.qr(a)):
        assert np.flatnonzero(np.isnan(factor).any((1, 2))).tolist() == [4]


@pytest.mark.parametrize("size", [3, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in (13, 70))])
def test_slogdet_does_not_overflow(device, size):
    a = hard(size, size)[:, [0, 0, 4]]
    sign, logarithm = on_host(ts.linalg.slogdet(ts.asarray(a, device=device)))
    expected = np.linalg.slogdet(a.astype(np.float64))
    np.testing.assert_array_equal(sign, expected.sign)
    np.testing.assert_allclose(logarithm, expected.logabsdet, 1e-5, 1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("size", [3, 13])
def test_eigh_of_float64_is_accurate_at_the_ends_of_its_range(size):
    a = (hard(size, size)[0] + hard(size, size)[0].mT).astype(np.float64)
    for scale in 2.0**-1000, 2.0**1000:
        values, vectors = ts.linalg.eigh(a * scale)
        np.testing.assert_allclose(vectors * (values[:, None] / scale) @ vectors.mT, a, 0, 1e-13)


def test_the_euclidean_norm_is_right_over_the_whole_range(device):
    rows = np.random.default_rng(0).uniform(-2, 2, (300, 3)) * np.geomspace(1e-36, 9e37, 300)[:, None]
    special = [[0, 0, 0], [1, np.inf, 1e-30], [np.nan, 1e30, 1], [np.inf, np.nan, 0], [1e30, 1, 1e-30]]
    points = np.float32([*rows, *special])
    found = ts.linalg.norm(ts.asarray(points, device=device), axis=1)
    np.testing.assert_allclose(
        np.asarray(found), np.linalg.norm(points.astype(float), axis=1), 3 * EPS, 1e-37
    )


def test_what_does_not_raise_can_be_compiled(device):
    def work(a):
        q = ts.linalg.qr(a).Q
        return (
            ts.linalg.eigh_ex(a).eigenvalues,
            ts.linalg.cholesky_ex(q @ q.mT).result,
            ts.linalg.norm(a, axis=1),
        )

    a = ts.asarray(hard(3, 3)[0], device=device)
    for found, expected in zip(on_host(ts.compile(work)(a)), on_host(work(a)), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: ts.linalg.eigh(a, "X"), ValueError, "eigh: UPLO"),
        (lambda a: ts.linalg.qr(a, "raw"), ValueError, "qr: mode"),
        (lambda a: ts.linalg.cholesky(a[:2]), np.linalg.LinAlgError, "cholesky: a must be square"),
        (lambda a: ts.linalg.norm(a, 3), ValueError, "norm: ord=3"),
        (lambda a: ts.linalg.norm(a[0], "fro"), ValueError, "norm: ord='fro'"),
        (lambda a: ts.linalg.norm(a[None], 2), ValueError, "norm: needs one axis or two"),
        (lambda a: ts.linalg.pinv(a, 0.1, rtol=0.1), ValueError, "pinv: give rcond or rtol"),
        (lambda a: ts.linalg.lstsq(a, a[:2]), np.linalg.LinAlgError, "lstsq: a must have shape"),
        (lambda a: ts.linalg.matrix_power(a, 0.5), TypeError, "matrix_power: the exponent"),
        (lambda a: ts.linalg.outer(a, a), ValueError, "outer: needs two vectors"),
    ],
)
def test_bad_arguments_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(np.eye(3, dtype=np.float32))


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.exhaustive)])
def test_new_counts_need_few_plans(kind):
    def call(device, count):
        for size in 3, 20:
            a = device.array(count, size, size)
            ts.linalg.eigh_ex(a), ts.linalg.qr(a), ts.linalg.cholesky_ex(a), ts.linalg.norm(a, axis=-1)

    found = survey(kind, call, [(count,) for count in range(100, 300, 7)])
    assert found.traces <= 12, found.pins
    assert max(found.variants.values()) <= 3, found.variants


@pytest.mark.exhaustive
def test_the_kernels_compile_as_cuda():
    pytest.importorskip("cupy")
    device = CompileForCuda(80, tensor_cores=False)
    for size, dtype in (3, "f4"), (20, "f8"):
        a = ts.asarray(np.zeros((5, size, size), dtype), device=device)
        (
            ts.linalg.eigh_ex(a),
            ts.linalg.qr(a),
            ts.linalg.cholesky_ex(a),
            ts.linalg.slogdet(a),
            ts.linalg.norm(a),
        )
    names = {cubin.name.removesuffix("_kernel") for cubin in device.built}
    assert {
        f"{name}_per_{unit}" for name in ("eigh", "qr", "cholesky") for unit in ("lane", "group")
    } <= names
