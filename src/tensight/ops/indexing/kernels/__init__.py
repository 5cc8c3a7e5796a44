"""Scatter kernels. Each takes a target of shape (rows, width), a row for each update, and values (updates, width)."""
