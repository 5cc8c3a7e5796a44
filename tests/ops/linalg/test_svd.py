"""The SVD against LAPACK, by each of its kernels and libraries."""

import numpy as np
import pytest
import scipy.linalg  # unlike NumPy, it keeps float32 in float32

import tensight as ts
from tensight.backends import get_device
from tensight.ops.linalg.kernels.library_eigenvectors import svd_by_eigenvectors, svd_by_refinement


def svd(device, a, **options):
    found = ts.linalg.svd(ts.asarray(a, device=device), **options)
    return [np.asarray(part) for part in found] if isinstance(found, tuple) else np.asarray(found)


def errors(a, u, values, vt):
    """The worst residual and loss of orthogonality in a stack."""
    a, u, values, vt = (np.asarray(x, np.float64) for x in (a, u, values, vt))
    short, scale = values.shape[-1], np.maximum(abs(a).max((-2, -1), keepdims=True), 1e-300)
    gaps = [
        u[..., :short] * (values[..., None, :] / scale) @ vt[..., :short, :] - a / scale,
        u.mT @ u - np.eye(u.shape[-1]),
        vt @ vt.mT - np.eye(vt.shape[-2]),
    ]
    residual, *losses = (np.linalg.norm(gap, axis=(-2, -1)) for gap in gaps)
    size = np.maximum(np.linalg.norm(a / scale, axis=(-2, -1)), 1)
    return np.array([(residual / size).max(), np.max(losses)])


def check(a, found, full, label=""):
    a = a.reshape(-1, *a.shape[-2:])
    u, values, vt = (
        part.reshape(len(a), *part.shape[-rank:]) for part, rank in zip(found, (2, 1, 2), strict=True)
    )
    lapack = [np.array(x) for x in zip(*(scipy.linalg.svd(each, full) for each in a), strict=True)]
    assert [(x.shape, x.dtype) for x in (u, values, vt)] == [(x.shape, x.dtype) for x in lapack]
    assert (values[:, :-1] >= values[:, 1:]).all()
    assert (values >= 0).all()
    bound = 10 * np.maximum(errors(a, *lapack), np.finfo(a.dtype).eps)
    assert (errors(a, u, values, vt) <= bound).all(), label


SHAPES = [
    (1, 1, "f4", True), (2, 2, "f8", True), (3, 3, "f4", True), (2, 5, "f4", True), (7, 3, "f8", False),
    (9, 9, "f8", True), (13, 13, "f4", True), (32, 32, "f4", True), (61, 61, "f8", True), (64, 64, "f4", True),
    (50, 3, "f4", True), (14, 40, "f4", False), (258, 3, "f4", True), (1100, 64, "f4", False),
    (600, 14, "f4", False), (70, 66, "f4", True), (65, 80, "f8", False), (67, 67, "f8", True),
]  # fmt: skip


@pytest.mark.sweep("webgpu", keep=lambda height: height in (1, 3, 13, 258, 70))
@pytest.mark.parametrize(("height", "width", "dtype", "full"), SHAPES)
def test_hard_matrices_are_within_ten_times_lapack_s_error(device, hard_matrices, height, width, dtype, full):
    if min(height, width) in range(33, 65) and get_device(device).software:
        pytest.skip("a software adapter takes a second for each matrix")
    count = 20 if height * width < 100 else 2 if height * width < 2000 else 1
    names, a = hard_matrices(height, width, dtype, count=count, singular=True)
    found = svd(device, a, full_matrices=full)
    for kind, name in enumerate(names):
        check(a[kind], [part[kind] for part in found], full, name)


@pytest.mark.sweep("webgpu", keep=lambda height: height in (3, 66))
@pytest.mark.parametrize(("height", "width"), [(3, 3), (2, 5), (12, 20), (300, 14), (66, 70)])
def test_values_alone_agree_with_float64(device, hard_matrices, height, width):
    _, a = hard_matrices(height, width, "f4", count=2, singular=True)
    exact = np.linalg.svd(a.astype("f8"), compute_uv=False)
    assert (abs(svd(device, a, compute_uv=False) - exact) <= 1.5e-6 * exact[..., :1]).all()


@pytest.mark.parametrize(
    ("height", "width", "dtype"), [(130, 130, "f8"), (130, 130, "f4"), (128, 128, "f4"), (300, 100, "f4")]
)
def test_large_matrices_on_cuda_are_as_accurate(cupy, hard_matrices, height, width, dtype):
    names, a = hard_matrices(height, width, dtype, count=1, singular=True)
    found = svd("cuda", a)
    for kind, name in enumerate(names):
        check(a[kind], [part[kind] for part in found], True, name)


@pytest.mark.parametrize(("height", "width", "full"), [(70, 70, True), (90, 66, True), (66, 90, False)])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_cuda_s_methods_for_large_matrices_are_as_accurate(hard_matrices, height, width, dtype, full):
    names, a = hard_matrices(height, width, dtype, count=1, singular=True)
    for name, (matrix,) in zip(names, a, strict=True):
        values, u, vt = (part.astype(dtype) for part in svd_by_eigenvectors(matrix, full, compute_uv=True))
        check(matrix, (u, values, vt), full, name)
        (alone,) = svd_by_eigenvectors(matrix, full, compute_uv=False)
        np.testing.assert_allclose(alone, values, rtol=0, atol=50 * np.finfo(dtype).eps * values[0])


def test_refinement_restores_every_digit_or_declines(hard_matrices):
    names, a = hard_matrices(90, 60, "f8", count=1, singular=True)
    with np.errstate(all="ignore"):
        found = {name: svd_by_refinement(matrix) for name, (matrix,) in zip(names, a, strict=True)}
    assert [name for name in names if found[name]] == ["normal"]
    values, u, v = found["normal"]
    check(a[0], (u, values, v.T), False)


@pytest.mark.sweep("webgpu")
def test_lesser_hardware_is_as_accurate(every_path):
    rng = np.random.default_rng(0)
    for shape, dtype in [((37, 3, 3), "f4"), ((9, 13, 13), "f4"), ((1, 64, 64), "f8")]:
        a = rng.standard_normal(shape).astype(dtype if every_path.supports(np.dtype(dtype)) else "f4")
        check(a, svd(every_path, a), True)


def test_zeros_and_ones_have_orthonormal_factors(device):
    a = np.stack([np.zeros((3, 3), "f4"), np.ones((3, 3), "f4")])
    u, values, vt = svd(device, a)
    np.testing.assert_allclose(values, [[0, 0, 0], [3, 0, 0]], atol=5e-7)
    assert not values[0].any()
    assert errors(a, u, values, vt).max() < 1e-6


def test_entries_whose_squares_underflow_keep_their_digits(device):
    values = svd(device, np.array([[3e-25, 4e-25], [0, 0]], "f4"), compute_uv=False)
    np.testing.assert_allclose(values, [5e-25, 0], rtol=3e-7)


@pytest.mark.parametrize("poison", [np.inf, np.nan])
@pytest.mark.parametrize("shape", [(3, 3), (13, 13), (258, 3), (70, 66)])
def test_a_matrix_that_is_not_finite_raises_and_disturbs_no_other(device, shape, poison):
    a = np.ones((9, *shape), "f4")
    a[1, -1, 1] = poison
    with pytest.raises(ts.linalg.LinAlgError, match="svd: the matrix at index 1 is not finite"):
        svd(device, a)
    *found, failed = map(np.asarray, ts.linalg.svd_ex(ts.asarray(a, device=device)))
    assert failed.tolist() == [False, True] + [False] * 7
    check(a[::2], [part[::2] for part in found], True)


@pytest.mark.parametrize("size", [3, 13])
def test_a_matrix_s_factors_do_not_depend_on_its_neighbours_or_layout(device, size):
    a = np.random.default_rng(0).standard_normal((21, size, size)).astype("f4")
    whole, placed = svd(device, a), ts.asarray(a, device=device)
    for picked in slice(5, 13), slice(None, None, -2):
        for part, expected in zip(ts.linalg.svd(placed[picked]), whole, strict=True):
            np.testing.assert_array_equal(part, expected[picked])


@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 3), (2, 100, 0), (0, 0)])
@pytest.mark.parametrize("full", [True, False])
def test_empty_input_gives_what_numpy_gives(device, shape, full):
    a = np.zeros(shape, "f4")
    for ours, expected in zip(svd(device, a, full_matrices=full), np.linalg.svd(a, full), strict=True):
        np.testing.assert_array_equal(ours, expected, strict=True)


def test_host_arrays_come_back_with_numpy_s_names_and_dtypes():
    found = ts.linalg.svd([[0, 2], [3, 0]])
    assert {(type(part), part.dtype.name) for part in found} == {(np.ndarray, "float64")}
    np.testing.assert_allclose(found.U * found.S @ found.Vh, [[0, 2], [3, 0]], atol=1e-15)
    assert ts.linalg.svd_ex(np.eye(2), compute_uv=False).U is None


def test_bad_arguments_are_named():
    with pytest.raises(ts.linalg.LinAlgError, match=r"svd: a must have at least two dimensions.*\(3,\)"):
        ts.linalg.svd(np.ones(3))
    with pytest.raises(TypeError, match="svd: a is float16"):
        ts.linalg.svd(np.ones((2, 2), "f2"))
