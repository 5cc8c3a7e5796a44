"""A folder of photos to a COLMAP database."""

from tensight.collection.api import collect
from tensight.collection.summary import Skipped, Summary

__all__ = ["Skipped", "Summary", "collect"]
