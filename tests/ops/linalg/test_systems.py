"""Inverses, solutions and determinants against LAPACK, by each of their kernels and libraries."""

import numpy as np
import pytest
from scipy.linalg import get_lapack_funcs  # unlike NumPy, it keeps float32 in float32

import tensight as ts
from tensight.backends import get_device
from tensight.linalg import LinAlgError
from tensight.ops.linalg.kernels import cpu_blocked_lu, gpu_blocked_lu

SIZES = [
    (1, "f4"),
    (3, "f8"),
    (4, "f4"),
    (8, "f8"),
    (11, "f4"),
    (12, "f4"),
    (17, "f4"),
    (32, "f8"),
    (61, "f8"),
    (64, "f4"),
    (70, "f4"),
]


def run(function, device, *arrays):
    found = function(*(ts.asarray(x, device=device) for x in arrays))
    return [np.asarray(part) for part in found] if isinstance(found, tuple) else np.asarray(found)


def residual(a, x, b):
    """The worst in a stack, relative to the sizes of `a` and `x`."""
    a, x = a.astype(np.longdouble), x.astype(np.longdouble)
    gap, left, right = (abs(m).sum(-1).max(-1) for m in (a @ x - b, a, x))
    return (gap / (left * right)).max()


def check(a, x, b, label=""):
    gesv = get_lapack_funcs("gesv", [a])
    lapack = np.array([gesv(*pair)[2] for pair in zip(a, b, strict=True)])
    assert (x.shape, x.dtype) == (lapack.shape, lapack.dtype)
    assert residual(a, x, b) <= 10 * max(residual(a, lapack, b), np.finfo(a.dtype).eps / 8), label


def identities(a):
    return np.broadcast_to(np.eye(a.shape[-1], dtype=a.dtype), a.shape)


@pytest.mark.sweep("webgpu", keep=lambda size: size in (1, 3, 4, 12, 70))
@pytest.mark.parametrize(("size", "dtype"), SIZES)
def test_inverses_of_hard_matrices_are_within_ten_times_lapack_s_residual(device, hard_matrices, size, dtype):
    if size == 32 and get_device(device).software:
        pytest.skip("a software adapter takes ten seconds to compile it")
    names, a = hard_matrices(size, size, dtype, count=20 if size < 12 else 2, singular=False)
    a[names.index("tiny")] *= 1e4  # or the inverse may overflow
    for name, stack, inverse in zip(names, a, run(ts.linalg.inv, device, a), strict=True):
        check(stack, inverse, identities(stack), name)


@pytest.mark.sweep("webgpu", keep=lambda size: size < 70)
@pytest.mark.parametrize(("size", "columns"), [(3, 1), (4, 3), (3, 70), (12, 1), (12, 150), (70, 2)])
def test_solutions_are_within_ten_times_lapack_s_residual(device, hard_matrices, size, columns):
    names, a = hard_matrices(size, size, "f4", count=5, singular=False)
    b = a @ np.random.default_rng(0).standard_normal((size, columns), "f4")
    for name, *system in zip(names, a, run(ts.linalg.solve, device, a, b), b, strict=True):
        check(*system, name)


@pytest.mark.parametrize(
    ("size", "dtype"), [(1, "f4"), (4, "f4"), (7, "f8"), (12, "f4"), (61, "f8"), (70, "f8")]
)
def test_determinants_agree_with_numpy_s(device, size, dtype):
    rng = np.random.default_rng(size)
    a = np.array(
        [rng.permutation(rng.standard_normal((size, size)) / size + 2 * np.eye(size)) for _ in range(9)]
    )
    a[0, :, 0] = 0
    found = run(ts.linalg.det, device, a.astype(dtype))
    assert found.dtype == dtype
    np.testing.assert_allclose(found, np.linalg.det(a), rtol=20 * size * np.finfo(dtype).eps)


@pytest.mark.parametrize("size", [4, 12])
def test_a_determinant_overflows_only_if_its_value_does(device, size):
    a = np.array(
        [np.diag(np.repeat(pair, size // 2)) for pair in [(1e30, 1e-30), (1e30, 1), (1e-30, 1)]], "f4"
    )
    np.testing.assert_allclose(run(ts.linalg.det, device, a), [1, np.inf, 0], rtol=1e-5)


@pytest.mark.sweep("webgpu", keep=lambda size: size == 70)
@pytest.mark.parametrize(("count", "size", "dtype"), [(1, 70, "f4"), (2, 260, "f8")])
def test_large_matrices_are_solved_in_blocks(device, count, size, dtype):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((count, size, columns), dtype) for columns in (size, 3))
    check(a, run(ts.linalg.inv, device, a), identities(a))
    check(a, run(ts.linalg.solve, device, a, b), b)
    assert np.isnan(run(ts.linalg.inv_ex, device, a * np.nan)[0]).all()
    a[-1, :, 5] = 0
    assert run(ts.linalg.inv_ex, device, a)[1].tolist() == [False] * (count - 1) + [True]


@pytest.mark.parametrize("per_launch", [2, 99])
def test_a_launch_may_factorise_any_number_of_panels(device, monkeypatch, per_launch):
    monkeypatch.setattr(gpu_blocked_lu, "_panels_per_launch", lambda *_: per_launch)
    a = np.random.default_rng(0).standard_normal((per_launch % 7 + 2, 71, 71), "f4") / 5
    check(a, run(ts.linalg.inv, device, a), identities(a))
    np.testing.assert_allclose(run(ts.linalg.det, device, a), np.linalg.det(a), rtol=1e-3)


@pytest.mark.parametrize(("size", "dtype"), [(1027, "f8"), (1541, "f4")])
def test_the_tallest_panels_on_cuda(cupy, size, dtype):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((1, size, columns), dtype) for columns in (size, 5))
    check(a, run(ts.linalg.solve, "cuda", a, b), b)


def test_the_largest_matrices_go_to_a_library(device, monkeypatch):
    monkeypatch.setattr(gpu_blocked_lu, "LARGEST", dict.fromkeys(gpu_blocked_lu.LARGEST, 66))
    monkeypatch.setattr(cpu_blocked_lu, "_LARGEST", 66)
    a = np.random.default_rng(0).standard_normal((3, 67, 67), "f4") / 5
    check(a, run(ts.linalg.inv, device, a), identities(a))
    np.testing.assert_allclose(run(ts.linalg.det, device, a), np.linalg.det(a), rtol=1e-3)
    a[1] = 0
    assert run(ts.linalg.solve_ex, device, a, a)[1].tolist() == [False, True, False]


def test_a_long_product_of_pivots_stays_in_range(device):
    a = np.random.default_rng(0).permutation(np.diag(np.repeat(np.float32([1.9, 0.52]), 150)))
    np.testing.assert_allclose(run(ts.linalg.det, device, a), np.linalg.det(a), rtol=1e-5)


@pytest.mark.sweep("webgpu")
def test_lesser_hardware_is_as_accurate(every_path):
    rng = np.random.default_rng(0)
    for shape in (37, 4, 4), (9, 17, 17), (1, 101, 101):
        a = rng.standard_normal(shape, "f4")
        check(a, run(ts.linalg.inv, every_path, a), identities(a))


@pytest.mark.sweep("webgpu", keep=lambda size: size == 2)
@pytest.mark.parametrize("size", [2, 12, 70])
def test_a_singular_matrix_is_named_and_disturbs_no_other(device, size):
    a = np.array([np.eye(size), np.eye(size), *[2 * np.eye(size)] * 7], "f4")
    a[1, :2, :2] = [[1, 2], [2, 4]]
    with pytest.raises(LinAlgError, match="inv: the matrix at index 1 is singular"):
        run(ts.linalg.inv, device, a)
    with pytest.raises(LinAlgError, match=r"solve: the matrix at index \(0, 1\) is singular"):
        run(ts.linalg.solve, device, a[None], np.ones(size, "f4"))
    inverse, failed = run(ts.linalg.inv_ex, device, a)
    assert failed.tolist() == [False, True] + [False] * 7
    np.testing.assert_array_equal(inverse[:3:2], [np.eye(size), np.eye(size) / 2])
    assert (
        run(ts.linalg.solve_ex, device, a, np.ones((size, 9), "f4"))[1].tolist()
        == [False, True] + [False] * 7
    )


@pytest.mark.parametrize("size", [2, 70])
def test_a_repeated_call_still_raises(device, size):
    a = np.eye(size, dtype="f4")
    for _ in range(3):
        np.testing.assert_array_equal(run(ts.linalg.inv, device, a), a)
    with pytest.raises(LinAlgError, match="inv: the matrix is singular"):
        run(ts.linalg.inv, device, 0 * a)


@pytest.mark.sweep("webgpu", keep=lambda size: size == 4)
@pytest.mark.parametrize("size", [4, 12, 40])
def test_equal_rows_are_found_singular(device, size):
    a = np.random.default_rng(0).standard_normal((100, size, size), "f4")
    a[:, -1] = a[:, 1]
    assert run(ts.linalg.inv_ex, device, a)[1].all()


def test_the_first_singular_matrix_of_a_long_batch_is_named(device):
    a = np.tile(np.eye(2, dtype="f4"), (70_001, 1, 1))
    np.testing.assert_array_equal(run(ts.linalg.inv, device, a), a)
    a[[50_000, -1]] = 0
    with pytest.raises(LinAlgError, match=r"index 50000 is singular \(and 1 more\)"):
        run(ts.linalg.inv, device, a)


def test_a_zero_on_the_diagonal_is_pivoted_away(device):
    a = np.array([[0, 1], [1, 0]], "f4")
    np.testing.assert_array_equal(run(ts.linalg.inv, device, a), a)


def test_a_matrix_whose_determinant_overflows_is_inverted(device):
    identity = np.eye(3, dtype="f4")
    np.testing.assert_allclose(run(ts.linalg.inv, device, 1e13 * identity), 1e-13 * identity, rtol=3e-7)


@pytest.mark.parametrize("size", [4, 12, 70])
def test_nan_reaches_only_its_own_matrix(device, size):
    a = np.random.default_rng(0).standard_normal((9, size, size), "f4")
    a[1, 2, 1] = np.nan
    inverse, failed = run(ts.linalg.inv_ex, device, a)
    assert np.isnan(inverse[1]).any()
    assert not failed[::2].any()
    check(a[::2], inverse[::2], identities(a[::2]))


@pytest.mark.parametrize("size", [3, 12, 70])
@pytest.mark.parametrize(("left", "right"), [((), None), ((5,), None), ((), (5,)), ((2, 1), (3,))])
def test_solve_broadcasts_as_numpy_does(device, size, left, right):
    rng = np.random.default_rng(0)
    a = (rng.standard_normal((*left, size, size)) + size * np.eye(size)).astype("f4")
    b = rng.standard_normal(size if right is None else (*right, size, 1), "f4")
    np.testing.assert_allclose(
        run(ts.linalg.solve, device, a, b), np.linalg.solve(a, b), atol=2e-6, strict=True
    )


@pytest.mark.parametrize("size", [12, 70])
def test_larger_systems_are_read_through_any_strides(device, size):
    a, b = np.random.default_rng(0).standard_normal((2, 3, size, 2 * size), "f4")
    found = ts.linalg.solve(
        ts.asarray(a, device=device)[::-1, :, ::2].mT, ts.asarray(b, device=device)[:, ::-1, 1:3]
    )
    check(a[::-1, :, ::2].mT, np.asarray(found), b[:, ::-1, 1:3])


@pytest.mark.sweep("webgpu")
def test_views_give_what_their_copies_give(device):
    host = np.random.default_rng(0).standard_normal((9, 5, 5), "f4")
    placed = ts.asarray(host, device=device)
    for view in np.s_[::-2, 1:, :4], np.s_[:, :4, :0:-1]:
        np.testing.assert_array_equal(
            ts.linalg.inv(placed[view]), run(ts.linalg.inv, device, host[view].copy())
        )
    for function in ts.linalg.inv, ts.linalg.det, lambda a: ts.linalg.svd(a).U:
        np.testing.assert_array_equal(function(placed.mT), run(function, device, host.mT.copy()))
    misaligned = placed.restrided((9, 4, 4), skip=1)
    np.testing.assert_array_equal(ts.linalg.inv(misaligned), run(ts.linalg.inv, device, np.array(misaligned)))


def test_a_batch_longer_than_a_binding_is_done_in_chunks(minimal_webgpu, monkeypatch):
    a = np.random.default_rng(0).standard_normal((2001, 3, 3), "f4")
    monkeypatch.setattr(minimal_webgpu, "binding_limit", 10_000)
    check(a, run(ts.linalg.inv, minimal_webgpu, a), identities(a))
    u, values, vt = run(ts.linalg.svd, minimal_webgpu, a)
    np.testing.assert_allclose(u * values[:, None] @ vt, a, atol=1e-5)
    np.testing.assert_allclose(run(ts.linalg.det, minimal_webgpu, a), np.linalg.det(a), atol=1e-5)


@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 0), (0, 70, 70)])
def test_empty_input_gives_what_numpy_gives(device, shape):
    a, b = np.zeros(shape, "f4"), np.zeros(shape[-1], "f4")
    for name, args in ("inv", [a]), ("det", [a]), ("solve", [a, b]):
        expected = getattr(np.linalg, name)(*args)
        np.testing.assert_array_equal(run(getattr(ts.linalg, name), device, *args), expected, strict=True)


def test_dtypes_follow_numpy():
    assert ts.linalg.inv([[1, 2], [3, 4]]).dtype == np.float64
    assert ts.linalg.solve(np.eye(2, dtype="f4"), np.ones(2)).dtype == np.float64


def test_bad_arguments_are_named():
    with pytest.raises(LinAlgError, match=r"inv: a must be square.*\(2, 3\)"):
        ts.linalg.inv(np.ones((2, 3)))
    with pytest.raises(LinAlgError, match="det: a must have at least two dimensions"):
        ts.linalg.det(1.0)
    with pytest.raises(LinAlgError, match="inv: the matrix is singular"):
        ts.linalg.inv(np.ones((2, 2)))
    with pytest.raises(ValueError, match=r"solve: b must have shape \(2,\) or.*\(3, 2\)"):
        ts.linalg.solve(np.eye(2), np.ones((3, 2)))
    with pytest.raises(ValueError, match=r"solve: the leading axes of a \(3, 2, 2\) and b \(4, 2, 1\)"):
        ts.linalg.solve(np.ones((3, 2, 2)), np.ones((4, 2, 1)))
    with pytest.raises(TypeError, match="solve: b is float16"):
        ts.linalg.solve(np.eye(2), np.ones(2, "f2"))
