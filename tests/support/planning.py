"""Devices that only plan: for counting traces and variants, and comparing symbolic plans with exact ones."""

import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import numpy as np

from tensight.array import Array
from tensight.array.core import compact_strides
from tensight.array.dtypes import named
from tensight.backends import Buffer, BufferRange, Device
from tensight.backends.cuda import compiler as cuda
from tensight.backends.device import HandleWord
from tensight.graph import calls, families
from tensight.kernel import Target
from tensight.symbolic import Printer, Size
from tensight.symbolic.polynomial import is_constant
from tensight.transforms import parts

KINDS = ("cpu", "cuda", "cuda-portable", "webgpu")
_COMPARED_EVERY = 7  # sizes; exact plans are slow to make


class PlanOnly(Device):
    """Compiles and runs nothing. It notes each launch, and every download gives `fill` in each byte."""

    description, fill = "plans only", 0

    def __init__(self, kind):
        super().__init__()
        self.launches, self.variants = [], set()
        if kind == "cpu":
            self.target, self.parallelism = Target("cpu", 16, pair_dot=True, quad_dot=True), 2
        elif kind == "webgpu":
            self.target, self.parallelism = Target("webgpu", 32), 4096
            self.binding_limit, self.launch_limit, self.alignment = 2**31 - 2**21, 1 << 36, 256
        else:
            self.target, self.parallelism, self.tensor_cores = cuda.TARGET, 4224, 90 * (kind == "cuda")

    def array(self, *shape, dtype="float32"):
        """An array that costs no memory."""
        return Array(Buffer(self, 0, 1 << 20), named(dtype), shape, compact_strides(shape))

    def compile(self, kernel, variant):
        self.variants.add((kernel, variant))
        return frozenset([(kernel, variant)])

    def allocator(self, nbytes, like=None):
        return object, lambda owner: 1 << 30

    def upload(self, data):
        self.launches.append(("upload", data.tobytes()))
        return self.allocate(data.nbytes)

    def download(self, handle, data):
        data[:] = self.fill

    def view(self, handle, layout, owner=None, read_only=False):
        dtype, shape, _ = layout
        return np.broadcast_to(np.full(dtype.itemsize, self.fill, np.uint8).view(dtype)[0], shape)

    def call(self, call, handles):
        self.launches.append((getattr(call.function, "__name__", type(call.function).__name__), call.layouts))

    def prepare(self, steps):
        def seen(arg, handles):
            """Scratch memory may lie elsewhere in a symbolic plan, but is aligned alike."""
            if isinstance(arg, BufferRange):
                return arg.first - arg.low, arg.high - arg.low, arg.first % 256
            return handles[arg.number] if type(arg) is HandleWord else arg

        def run(handles):
            self.launches += [
                (code, grid, [seen(x, handles) for x in args], work) for code, grid, args, work in steps
            ]

        return run

    def synchronize(self):
        pass


@contextmanager
def exact_plans():
    """Every new size is planned afresh, as the first size of a process is."""
    with mock.patch.object(families.Family, "wants_trace", return_value=False):
        yield


@dataclass
class Census:
    traces: int = 0
    part_traces: int = 0
    """Of single parts of a compiled function's graph."""
    exact_plans: int = 0
    variants: Counter = field(default_factory=Counter)
    """How many each kernel has."""
    lines: int = 0
    """Of the longest printed plan."""
    pins: Counter = field(default_factory=Counter)
    """The lines of source that pinned a size."""
    source: str = ""
    """The last printed plan."""


def _caller():
    frame = sys._getframe(2)
    while "/tensight/symbolic/" in frame.f_code.co_filename or "/tensight/" not in frame.f_code.co_filename:
        if (frame := frame.f_back) is None:
            return "outside"
    return f"{frame.f_code.co_filename.rpartition('/tensight/')[2]}:{frame.f_lineno}"


@contextmanager
def census():
    """Counts the plans that are made in the block."""
    found, pin, function, record = Census(), Size.pinned, Printer.function, calls.record

    def pinned(size):
        if not is_constant(size.polynomial) and len(set(size.trace.bounds(size.polynomial))) > 1:
            found.pins[_caller()] += 1
        return pin(size)

    def printed(printer, parameters):
        made = function(printer, parameters)
        found.part_traces += parameters == "sizes, handles"
        if not parameters.startswith("sizes"):
            found.traces, found.source = found.traces + 1, made.source
        found.lines = max(found.lines, made.source.count("\n"))
        return made

    def recorded(*args):
        found.exact_plans += not args[-1]
        return record(*args)

    with (
        mock.patch.object(Size, "pinned", pinned),
        mock.patch.object(Printer, "function", printed),
        mock.patch.object(calls, "record", recorded),
    ):
        yield found


def survey(kind, call, sizes):
    """The `Census` of `call(device, *size)` for each size. Calls must launch exactly what an exact plan does."""
    device, reference = PlanOnly(kind), PlanOnly(kind)
    with census() as found:
        launched = [_launched(device, call, size) for size in sizes]
    with exact_plans():
        for size, launches in list(zip(sizes, launched, strict=True))[::_COMPARED_EVERY]:
            assert launches == _launched(reference, call, size), f"a symbolic plan differs at {size}"
    found.variants.update(kernel.name for kernel, _ in device.variants)
    return found


_alive = []  # plans are found by a device's id, which must not be reused


def _launched(device, call, size):
    if not any(device is each for each in _alive):
        _alive.append(device)
    device.launches = []

    def without_folding(owner, name):
        """What runs while a plan is made, such as packing weights, depends on which plans came before."""
        make = getattr(owner, name)

        def quiet(*args):
            before, plan = device.launches[:], make(*args)
            device.launches[:] = before
            return plan

        return mock.patch.object(owner, name, quiet)

    with without_folding(calls, "record"), without_folding(parts._PartPlans, "_plan"):
        call(device, *size)
    return [launch for launch in device.launches if not _makes_a_table(launch[0])]


def make_every_size_symbolic():
    """From each function's first call, so that any test exercises symbolic plans."""
    make = families.Family.__init__
    families.Family.__init__ = lambda family, _, most_plans: make(family, True, most_plans)


def _makes_a_table(code):
    """An exact plan makes its tables once, as it is recorded, so they are no part of what a call launches."""
    return code == "upload" or (type(code) is frozenset and min(code)[0].name == "fill_tap_tables")
