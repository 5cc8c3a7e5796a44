"""Sums of products. `matmul` and `einsum` describe theirs as labelled terms, and `planner` does the rest.

It turns them into products of two operands (`form`), and `dispatch` gives each to the kernel that suits it:
`small` and `tiny` ones, a vendor's `library`, the CPU's `panels`, or on a GPU the `direct` one, the `portable` one
or `tensor` cores.
"""
