"""What RANSAC can fit, a model in each file: its minimal solver, its error and its refinement.

`base` says what a model must provide. The poses and the other models are imported from their own files.
"""

from tensight.geometry.models.base import GeometricModel
from tensight.geometry.models.fundamental import FUNDAMENTAL
from tensight.geometry.models.homography import HOMOGRAPHY

__all__ = ["FUNDAMENTAL", "HOMOGRAPHY", "MODELS", "GeometricModel"]

MODELS: dict[str, GeometricModel] = {model.name: model for model in (FUNDAMENTAL, HOMOGRAPHY)}
"""Those that matched photos are verified against."""
