"""Reading photos, extracting features from them, and matching them."""

from tensight.vision.drawing import draw_matches
from tensight.vision.features import Features, extract
from tensight.vision.image import read_image
from tensight.vision.matching import ImageMatches, match_features, match_images

__all__ = [
    "Features",
    "ImageMatches",
    "draw_matches",
    "extract",
    "match_features",
    "match_images",
    "read_image",
]
