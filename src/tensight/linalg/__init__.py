"""The SVD, inverse, linear solver and determinant of `numpy.linalg`, on every device."""

from numpy.linalg import LinAlgError

from tensight.ops.linalg.api import det, inv, inv_ex, solve, solve_ex, svd, svd_ex
from tensight.ops.linalg.singular import FlaggedSVD, SVDResult
from tensight.ops.linalg.systems import FlaggedSolution

__all__ = [
    "FlaggedSVD", "FlaggedSolution", "LinAlgError", "SVDResult", "det", "inv", "inv_ex", "solve", "solve_ex",
    "svd", "svd_ex",
]  # fmt: skip
