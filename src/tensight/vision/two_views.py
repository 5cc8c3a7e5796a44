"""The names of `tensight.geometry` that users find in `tensight.vision`, for images whose cameras are unknown."""

from tensight.geometry.find import (
    Geometry,
    find_affine,
    find_fundamental,
    find_geometry_padded,
    find_homography,
)
from tensight.geometry.verify import PaddedGeometry

__all__ = [
    "Geometry",
    "PaddedGeometry",
    "find_affine",
    "find_fundamental",
    "find_geometry_padded",
    "find_homography",
]
