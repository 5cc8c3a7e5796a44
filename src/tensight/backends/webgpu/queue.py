"""Batches dispatches into submissions, and moves bytes to and from the host."""

from array import array
from typing import Any

import numpy as np

from tensight.backends.device import Bytes
from tensight.backends.webgpu.access import FailedRead

ALIGNMENT = 256  # of a binding's start, on any adapter
# A submission costs as much as several dispatches, so they are batched. But the GPU starts on none of them until they
# are submitted, and the system resets it if one submission runs long.
_DISPATCHES_PER_SUBMISSION = 8
_WORTH_STARTING = 1 << 32  # multiply-adds, which keep any GPU busy for longer than a submission takes
_UNIFORM_BYTES = 64 << 10  # the most that one binding may have, on any adapter
_TRANSFER_BYTES = 32 << 20  # larger uploads and downloads go in pieces
_SMALL_READ_BYTES = 64 << 10  # the smaller of the two staging buffers


class Queue:
    """The commands of one device, in order. It is not thread-safe: the device holds its lock around each call."""

    def __init__(self, gpu: Any, work_limit: int) -> None:
        self._gpu, self._work_limit = gpu, work_limit
        self._encoder: Any = None
        self._pass: Any = None
        self._dispatches = self._work = 0
        self.retired: list[Any] = []
        """Buffers to destroy at the next submission. Until then, queued dispatches may still name them."""
        self.busy = False
        """Whether anything was queued since the last read."""
        self._staging: dict[int, Any] = {}
        self.uniforms = gpu.create_buffer(size=_UNIFORM_BYTES, usage="UNIFORM|COPY_DST")
        """The numbers of one submission's dispatches, which are written just before it."""
        self._numbers, self._written = bytearray(), bytearray()

    def dispatch(
        self, pipeline: Any, bind_group: Any, numbers: "array[int]", groups: tuple[int, int], work: int
    ) -> None:
        if self._work + work > self._work_limit or len(self._numbers) + 4 * len(numbers) > _UNIFORM_BYTES:
            self.submit()
        self._work += work
        if self._pass is None:
            self._pass = self._commands().begin_compute_pass()
        self._pass.set_pipeline(pipeline)
        self._pass.set_bind_group(0, bind_group, (len(self._numbers),))
        self._numbers += numbers
        self._pass.dispatch_workgroups(*groups)
        self._dispatches += 1
        self.busy = True
        if self._dispatches >= _DISPATCHES_PER_SUBMISSION or self._work >= _WORTH_STARTING:
            self.submit()

    def _commands(self) -> Any:
        """The encoder, with no pass open."""
        if self._pass is not None:
            self._pass.end()
            self._pass = None
        if self._encoder is None:
            self._encoder = self._gpu.create_command_encoder()
        return self._encoder

    def submit(self) -> None:
        if self._encoder is not None:
            encoder = self._commands()
            self._encoder, self._dispatches, self._work = None, 0, 0
            numbers, self._numbers = self._numbers, bytearray()
            if not self._written.startswith(numbers):  # a repeated call saves the write
                self._gpu.queue.write_buffer(self.uniforms, 0, numbers)
                self._written = numbers
            self._gpu.queue.submit([encoder.finish()])
        while self.retired:
            self.retired.pop().destroy()

    def write(self, buffer: Any, data: Bytes) -> None:
        # A write would overtake unsubmitted work, which may still read this buffer's old contents.
        self.submit()
        self.busy = True
        whole = data.size - data.size % 4
        for start in range(0, whole, _TRANSFER_BYTES):
            self._gpu.queue.write_buffer(buffer, start, data[start : min(start + _TRANSFER_BYTES, whole)])
        if whole < data.size:
            self._gpu.queue.write_buffer(buffer, whole, data[whole:].tobytes().ljust(4, b"\0"))

    def read(self, buffer: Any, offset: int, data: Bytes) -> None:
        for start in range(0, data.size, _TRANSFER_BYTES):
            self._read_piece(buffer, offset + start, data[start : start + _TRANSFER_BYTES])

    def _read_piece(self, buffer: Any, offset: int, data: Bytes) -> None:
        skip = offset % 4  # copies move whole words
        size = -(-(skip + data.size) // 4) * 4
        capacity = _SMALL_READ_BYTES if size <= _SMALL_READ_BYTES else _TRANSFER_BYTES + 4
        # The staging buffer is out of the cache while in use, so that a failed read cannot leave it there mapped.
        staging = self._staging.pop(capacity, None) or self._gpu.create_buffer(
            size=capacity, usage="MAP_READ|COPY_DST"
        )
        self._commands().copy_buffer_to_buffer(buffer, offset - skip, staging, 0, size)
        self.submit()
        try:
            staging.map_sync("READ_NOSYNC", 0, size)  # plain "READ" would first make an empty submission
        except RuntimeError as error:
            raise FailedRead from error
        data[:] = np.frombuffer(staging.read_mapped(0, size, copy=False), np.uint8, data.size, skip)
        staging.unmap()
        self.busy = False
        self._staging[capacity] = staging
