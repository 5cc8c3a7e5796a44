"""The names of `tensight.geometry` that users find in `tensight.vision`, for cameras and 3D points."""

from tensight.geometry.camera import Camera
from tensight.geometry.poses import (
    AbsolutePose,
    PaddedPoses,
    RelativePose,
    RigidMotion,
    find_absolute_pose,
    find_absolute_pose_padded,
    find_relative_pose,
    find_relative_pose_padded,
    find_rigid,
    find_rigid_padded,
)
from tensight.geometry.triangulation import Triangulation, triangulate

__all__ = [
    "AbsolutePose",
    "Camera",
    "PaddedPoses",
    "RelativePose",
    "RigidMotion",
    "Triangulation",
    "find_absolute_pose",
    "find_absolute_pose_padded",
    "find_relative_pose",
    "find_relative_pose_padded",
    "find_rigid",
    "find_rigid_padded",
    "triangulate",
]
