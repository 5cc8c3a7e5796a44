"""The names of `tensight.geometry` that users find in `tensight.vision`."""

from tensight.geometry import (
    Geometry,
    PaddedGeometry,
    find_fundamental,
    find_geometry_padded,
    find_homography,
)

__all__ = ["Geometry", "PaddedGeometry", "find_fundamental", "find_geometry_padded", "find_homography"]
