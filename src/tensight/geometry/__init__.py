"""Cameras, triangulation, and one RANSAC for matches of which many are wrong.

`find` and `poses` have RANSAC's public functions, and `models` what it fits. `search` has its sequence of kernels,
and is the place to start reading.
"""
