"""Linear algebra, which users find in `tensight.linalg`.

`api` checks the arguments. The kernels are chosen in `singular` for the SVD, in `systems` for what uses an LU, and
in `factors` for `eigh`, `qr` and `cholesky`.
"""
