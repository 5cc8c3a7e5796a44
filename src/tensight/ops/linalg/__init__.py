"""The SVD, inverse, linear solver and determinant of `numpy.linalg`, on every device.

`api` checks the arguments. The kernels are chosen in `singular` for the SVD, and in `systems` for the rest.
"""

from numpy.linalg import LinAlgError

from tensight.array.operators import operations
from tensight.ops.linalg.api import det, inv, inv_ex, solve, solve_ex, svd, svd_ex
from tensight.ops.linalg.singular import FlaggedSVD, SVDResult
from tensight.ops.linalg.systems import FlaggedSolution

__all__ = [
    "FlaggedSVD", "FlaggedSolution", "LinAlgError", "SVDResult", "det", "inv", "inv_ex", "solve", "solve_ex",
    "svd", "svd_ex",
]  # fmt: skip

operations.update({f"linalg.{function.__name__}": function for function in (det, inv, solve, svd)})
