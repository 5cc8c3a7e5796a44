"""Sums of products. `matmul` and `einsum` describe theirs as labelled terms, and `planner` does the rest.

It turns them into products of two operands (`form`), and `dispatch` gives each to the kernel that suits it:
`small` and `tiny` ones, the `portable` one, a vendor's `library`, or `tensor` cores.
"""
