"""Views, stacking, grids, products, statistics and work along an axis."""

import numpy as np

from support.numpy_cases import Case


def _views(image, matrix, vector):
    yield Case("moveaxis", image, (0, 2), (-1, 0))
    yield Case("swapaxes", image, 0, -1)
    yield Case("permute_dims", image, (2, 0, 1))
    yield Case("matrix_transpose", image)
    yield Case("flip", image, (0, 2))
    yield from (Case(name, matrix) for name in ("flip", "flipud", "fliplr", "atleast_1d", "atleast_3d"))
    yield from (Case("rot90", image, k) for k in (-1, 0, 1, 2))
    yield from (Case("ravel", matrix, order) for order in "CF")
    yield Case("reshape", image, (3, -1), order="F")
    yield Case("atleast_2d", vector, matrix)
    yield from (Case("diagonal", image, offset, 2, 0) for offset in (1, -1, 9))
    yield Case("sliding_window_view", matrix, (2, 3)).given(
        reference=np.lib.stride_tricks.sliding_window_view
    )
    yield Case("unstack", image, axis=-1)
    yield Case("split", vector, [1, 4, 99])
    yield Case("array_split", image, 4, 1)
    yield from (Case(name, image, count) for name, count in (("vsplit", 2), ("hsplit", 3), ("dsplit", 3)))
    yield Case("broadcast_arrays", matrix, vector)
    yield Case("broadcast_shapes", (4, 1), 3, ())
    yield Case("ascontiguousarray", matrix, dtype="int32")


def _stacking(image, matrix, vector):
    yield Case("concat", [matrix, matrix], axis=1)
    yield Case("vstack", [matrix, vector])
    yield from (Case(name, [vector, vector]) for name in ("hstack", "dstack"))
    yield Case("column_stack", [matrix.T, vector])
    yield Case("append", matrix, vector)
    yield Case("insert", matrix, -1, 7, axis=1)
    yield Case("insert", matrix, 1, vector, axis=0)
    yield Case("roll", image, (1, -8, 1), (0, 1, 0))
    yield Case("roll", matrix, 7)
    yield from (Case("tile", matrix, reps) for reps in (2, (2, 1, 3), 0))


def _grids(image, matrix, vector):
    yield Case("linspace", -1, 2.5, 7)
    yield Case("linspace", -3, 4, 5, False, dtype="int32")
    yield Case("linspace", vector, vector * 3, 4)
    yield from (Case("linspace", 1, 2, count) for count in (0, 1))
    yield Case("logspace", 0, 3, 4).given(is_sweep=True)
    yield Case("identity", 3, "float32")
    yield Case("meshgrid", vector, vector[:2], vector[:3])
    yield Case("meshgrid", vector, vector[:2], indexing="ij", sparse=True)
    yield Case("ix_", np.arange(2), np.arange(3))
    yield Case("indices", (2, 3))
    yield from (Case(name, image, 1) for name in ("tril", "triu"))
    yield from (Case("diag", x, -1) for x in (vector, matrix))
    yield Case("unravel_index", np.array([0, 7, 23]), (2, 3, 4))
    yield Case("ravel_multi_index", (np.array([1, 0]), np.array([2, 1])), (2, 3))
    yield Case("full", (2, 6), vector)
    yield Case("zeros_like", matrix, shape=(2,))
    yield Case("empty", (2, 3)).given(compared=np.shape)
    yield Case("empty_like", matrix).given(compared=np.shape)
    yield Case("array", [[1, 2]], "float32", ndmin=3)


def _products(image, matrix, vector):
    yield Case("dot", matrix, vector)
    yield Case("dot", image, image.transpose(0, 2, 1))
    yield Case("dot", vector, 2)
    yield Case("inner", matrix, matrix)
    yield Case("vdot", matrix, matrix.T)
    yield Case("vecdot", image, matrix[..., None], axis=-2)
    yield Case("tensordot", image, matrix, ([1, 0], [1, 0]))
    yield Case("tensordot", vector, vector, 0)
    yield Case("outer", matrix, vector)
    yield Case("kron", matrix, vector[:2])
    yield Case("cross", image, vector[:3])
    yield Case("cross", matrix[:3], matrix[1:], axis=0)
    yield Case("trace", image, 1)


def _statistics(image, matrix, vector):
    holes = np.where(matrix > 0.5, np.nan, matrix)
    holes[:, 0], holes[0, 1:] = np.nan, 0.25
    yield Case("prod", matrix, 1)
    yield Case("prod", np.full(9, 1001, "int32"), dtype="int32")
    yield Case("sum", matrix, 0, where=matrix > 0, initial=2)
    yield Case("mean", matrix, 1, where=vector > 0)
    yield Case("amax", matrix, 1, where=matrix < 0, initial=-9)
    yield Case("amin", matrix[:0], 0, initial=4)
    yield Case("all", matrix > 0, 0, where=matrix > -0.5)
    yield Case("std", image, (0, 1), ddof=1, keepdims=True)
    yield Case("var", np.tile(vector + 1000, 999)).given(
        tolerance=50, reference=lambda x: x.var(dtype=float).astype("f4")
    )
    yield Case("var", np.arange(9, dtype="uint8"), correction=1)
    yield Case("var", np.float32([[1, np.inf], [2, 2], [1e30, 1e30]]), 1)
    yield Case("std", matrix[:0], 0)
    for name in ("nanstd", "nanvar", "nansum", "nanprod", "nanmean", "nanmax", "nanmin"):
        yield Case(name, holes, 0)
    yield from (Case(name, holes[:, 1:], 0) for name in ("nanargmax", "nanargmin"))
    yield Case("count_nonzero", matrix > 0, 1)
    yield Case("ptp", matrix, 0)
    yield Case("average", matrix, 1, abs(vector), True)
    yield Case("average", np.arange(4))
    yield Case("cov", matrix, rowvar=False)
    yield Case("cov", vector, matrix, bias=True, aweights=abs(vector)).given(is_sweep=True)
    yield Case("corrcoef", matrix)
    yield from (Case("allclose", holes, holes + 1e-9, equal_nan=flag) for flag in (False, True))
    yield from (Case("array_equal", holes, x, True) for x in (holes, vector))


def _sequences(image, matrix, vector):
    places = np.sort(vector)
    yield Case("cumprod", matrix, 1)
    yield Case("cumulative_prod", vector, include_initial=True)
    yield Case("cumulative_sum", matrix, axis=0, include_initial=True)
    yield Case("diff", matrix, 2, prepend=np.float32(0))
    yield Case("diff", matrix > 0, axis=0)
    yield Case("gradient", matrix)
    yield Case("gradient", matrix, places, axis=1, edge_order=2).given(tolerance=16, is_sweep=True)
    yield Case("gradient", np.arange(5) ** 2, 0.5, edge_order=2).given(is_sweep=True)
    yield Case("trapezoid", matrix, places)
    yield Case("interp", np.append(matrix, [np.nan, places[2], places[-1]]), places, vector, right=5)
    for mode in ("full", "same", "valid"):
        yield Case("convolve", vector[:4], vector, mode)
        yield Case("correlate", vector[:4], vector, mode)
    yield Case("correlate", vector, vector[:4], "same")
    yield Case("polyval", vector[:3], matrix)
    yield Case("polyfit", vector.astype("f8"), matrix.T.astype("f8"), 2, w=abs(vector).astype("f8")).given(
        tolerance=64, is_sweep=True
    )
    yield Case("nancumsum", np.where(matrix > 1, np.nan, matrix), 1)
    yield Case("unwrap", 3 * matrix)
    yield Case("unwrap", np.int32([0, 3, 1, 5, 2]), period=4).given(is_sweep=True)


def _bits_and_blocks(image, matrix, vector):
    codes = (matrix * 100).astype("i4").astype("u1")
    yield Case("packbits", image > 0)
    yield Case("packbits", codes, 0, "little").given(is_sweep=True)
    yield Case("unpackbits", codes, 0, -3)
    yield Case("unpackbits", codes[0], count=50, bitorder="little").given(is_sweep=True)
    yield Case("select", [matrix > 1, vector > 0], [-1, matrix], 0.5)
    yield Case("select", [vector > 0], [2]).given(is_sweep=True)
    yield Case("block", [[matrix, matrix[:, :1]], [vector, np.float32(1)]])
    yield Case("concatenate", [codes, matrix], 1, dtype="f2")


def _dtypes(image, matrix, vector):
    yield Case("asnumpy", matrix).given(reference=np.asarray)
    yield Case("from_dlpack", matrix).given(reference=np.asarray)
    yield Case("result_type", matrix, "int16", 3).given(compared=str)
    yield Case("can_cast", "uint8", "int8")
    yield Case("isdtype", np.uint8, ("bool", "integral"))
    yield from (
        Case(name, dtype).given(compared=lambda x: x.max)
        for name, dtype in (("finfo", "f2"), ("iinfo", "i2"))
    )


def cases(rng):
    arrays = [rng.standard_normal(shape, np.float32) for shape in ((4, 6, 3), (4, 6), (6,))]
    for area in (_views, _stacking, _grids, _products, _statistics, _sequences, _bits_and_blocks, _dtypes):
        yield from area(*arrays)
