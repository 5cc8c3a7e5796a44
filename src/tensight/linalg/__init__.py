"""`numpy.linalg` and the array API standard's linear algebra, for real matrices, on every device."""

from numpy.linalg import LinAlgError

from tensight.linalg.least_squares import LstsqResult, lstsq, matrix_rank, pinv
from tensight.linalg.norms import cond, matrix_norm, norm, vector_norm
from tensight.linalg.polar import PolarResult, polar
from tensight.linalg.products import cross, diagonal, matrix_power, multi_dot, outer, trace
from tensight.ops.linalg.api import det, inv, inv_ex, slogdet, solve, solve_ex, svd, svd_ex, svdvals
from tensight.ops.linalg.factors import EighResult, FlaggedEigh, QRResult
from tensight.ops.linalg.factors_api import cholesky, cholesky_ex, eigh, eigh_ex, eigvalsh, qr
from tensight.ops.linalg.singular import FlaggedSVD, SVDResult
from tensight.ops.linalg.systems import FlaggedSolution, SlogdetResult
from tensight.ops.matmul.api import matmul
from tensight.routines.products import tensordot, vecdot
from tensight.routines.shapes import matrix_transpose

__all__ = [
    "EighResult", "FlaggedEigh", "FlaggedSVD", "FlaggedSolution", "LinAlgError", "LstsqResult", "PolarResult",
    "QRResult", "SVDResult", "SlogdetResult", "cholesky", "cholesky_ex", "cond", "cross", "det", "diagonal", "eigh",
    "eigh_ex", "eigvalsh", "inv", "inv_ex", "lstsq", "matmul", "matrix_norm", "matrix_power", "matrix_rank",
    "matrix_transpose", "multi_dot", "norm", "outer", "pinv", "polar", "qr", "slogdet", "solve", "solve_ex", "svd",
    "svd_ex", "svdvals", "tensordot", "trace", "vecdot", "vector_norm",
]  # fmt: skip
