"""The SVD, inverse, linear solver and determinant of `numpy.linalg`, on every device."""

from numpy.linalg import LinAlgError

from tensight.array.operators import operations
from tensight.ops.linalg.singular import FlaggedSVD, SVDResult, svd, svd_ex
from tensight.ops.linalg.systems import FlaggedSolution, det, inv, inv_ex, solve, solve_ex

__all__ = [
    "FlaggedSVD", "FlaggedSolution", "LinAlgError", "SVDResult", "det", "inv", "inv_ex", "solve", "solve_ex",
    "svd", "svd_ex",
]  # fmt: skip

operations.update({f"linalg.{function.__name__}": function for function in (det, inv, solve, svd)})
