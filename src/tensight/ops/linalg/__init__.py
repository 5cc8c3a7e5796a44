"""Batched SVD, inverse, solve and determinant."""
