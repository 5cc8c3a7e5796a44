"""The kernels of linear algebra. A file's prefix names the devices that it serves; the others are shared.

Each LU module has `solve(a, b, x, failed)`, which inverts `a` if `b` is None, and all but cuSOLVER's have
`det(a, out, logs)`, which given `logs` writes signs and logarithms. A kernel that takes a stack calls a matrix's
number in it `batch`.
"""
