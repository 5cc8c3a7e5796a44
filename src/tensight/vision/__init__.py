"""Reading photos, extracting features from them, matching them, and verifying the matches."""

from tensight.geometry import (
    Geometry,
    PaddedGeometry,
    find_fundamental,
    find_geometry_padded,
    find_homography,
)
from tensight.vision.drawing import draw_matches
from tensight.vision.features import Features, extract
from tensight.vision.image import read_image
from tensight.vision.learned.dense import DenseExtractor
from tensight.vision.matching import ImageMatches, match_features, match_images

__all__ = [
    "DenseExtractor",
    "Features",
    "Geometry",
    "ImageMatches",
    "PaddedGeometry",
    "draw_matches",
    "extract",
    "find_fundamental",
    "find_geometry_padded",
    "find_homography",
    "match_features",
    "match_images",
    "read_image",
]
