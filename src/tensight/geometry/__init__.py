"""Homographies and fundamental matrices from matches of which many are wrong, by RANSAC.

`find` has the public functions, and `search` the sequence of kernels, which is the place to start reading.
"""

from tensight.geometry.find import Geometry, find_fundamental, find_geometry_padded, find_homography
from tensight.geometry.verify import PaddedGeometry

__all__ = ["Geometry", "PaddedGeometry", "find_fundamental", "find_geometry_padded", "find_homography"]
