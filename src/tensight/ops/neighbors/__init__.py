"""Exact nearest neighbours without a distance matrix. `nearest` and `match` are built on it.

1. `codes` scales the descriptors to a common radius and rounds them to a type that multiplies fast.
2. `screen` scores every pair of codes. The targets are dealt into streams of small groups, and each query
   keeps only the three best groups of each stream.
3. `settle` computes exact distances to the groups that a proven error bound cannot exclude. If all three of a
   stream qualify, more may have been dropped, so it goes through that stream in full.

`plan` chooses the sizes and launches these.
"""
