"""Gives each CUDA array an allocation of its own, since a memory checker cannot see an overrun within a pool."""

import os

from tensight.backends import program


def _unshared(spans, addressed):
    return {buffer: (number, 0) for number, buffer in enumerate(spans)}, [buffer.nbytes for buffer in spans]


def switch_on():
    import cupy

    cupy.cuda.set_allocator(None)
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    program.place_scratch = _unshared
