"""Exact nearest neighbours without a distance matrix. `nearest` and `match` are built on it.

The rows of `a` are the queries, and those of `b` the targets. A search has three stages:

1. Encode (`any_codes`): scale the descriptors to a common radius, and round them to a type that multiplies fast. A
   rounded descriptor is a "code".
2. Coarse search (`any_coarse`, `cuda_coarse_triton`): score every pair of codes. The targets are divided into groups of
   eight, and the groups into buckets. A query keeps only the three best groups of each bucket, each as a "key": one
   int32 that holds the group's best score and its position in the bucket.
3. Rerank (`any_rerank`): compute exact distances to the groups that a proven error bound cannot exclude. If all three
   of a bucket qualify, others may have been dropped, so that whole bucket is searched.

`lower` chooses the sizes and launches the stages.
"""
