"""Array operations for computer vision on CUDA, WebGPU and the CPU."""

from tensight import vision
from tensight.array import Array, asarray, on
from tensight.backends import Device, DeviceError, devices, synchronize
from tensight.ops import linalg
from tensight.ops.copy import ascontiguousarray
from tensight.ops.match import Matches, PaddedMatches, match, match_padded
from tensight.ops.nearest import Nearest, nearest

__version__ = "0.1.0"

__all__ = [
    "Array",
    "Device",
    "DeviceError",
    "Matches",
    "Nearest",
    "PaddedMatches",
    "asarray",
    "ascontiguousarray",
    "devices",
    "linalg",
    "match",
    "match_padded",
    "nearest",
    "on",
    "synchronize",
    "vision",
]  # fmt: skip
