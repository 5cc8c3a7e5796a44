"""Reductions, running sums and normalisation along an axis."""
