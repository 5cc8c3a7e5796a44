"""Sorting, selecting by rank, and binary search."""

from tensight.ops.sorting.topk import TopK, top_indices, top_k

__all__ = ["TopK", "top_indices", "top_k"]
