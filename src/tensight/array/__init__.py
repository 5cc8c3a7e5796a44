"""Arrays, and launching kernels on them."""

from tensight.array.conversion import array
from tensight.array.core import Array, from_host
from tensight.array.interop.kinds import asarray, on, operands
from tensight.array.launching import call_library, empty, launch

__all__ = ["Array", "array", "asarray", "call_library", "empty", "from_host", "launch", "on", "operands"]
