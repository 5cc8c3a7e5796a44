"""Linear algebra, which users find in `tensight.linalg`.

`api` checks the arguments. The kernels are chosen in `singular` for the SVD, and in `systems` for the rest.
"""
