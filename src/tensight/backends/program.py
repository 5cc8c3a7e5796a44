"""Recorded launches, made ready to run again on other buffers."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate, groupby
from typing import Any

from tensight import symbolic
from tensight.backends.device import (
    Allocator,
    Buffer,
    BufferRange,
    Device,
    HandleWord,
    LibraryCall,
    RuntimeWord,
    Step,
    Subplan,
    TritonKernel,
    Uncompiled,
)
from tensight.backends.slots import symbolic_slots

_SCRATCH_ALIGNMENT = 256


class Program:
    """A fixed list of launches, which each run binds to new inputs, scratch memory and outputs.

    It holds no scratch memory between runs, so many can be cached and threads can share one.

    Args:
        device: Where it runs.
        steps: The launches. A buffer in them that has a handle is a constant. A placeholder, which has none, is
            scratch memory unless it is an input or an output.
        inputs: Placeholders, whose handles each run is given.
        outputs: Placeholders, which each run allocates, each with its own allocator or None for the device's.
        floats: How many floats each run is given, from which it computes the steps' `RuntimeWord`s.
        is_symbolic: Whether the steps may hold symbolic sizes. It is then not `run`, but printed by `print_run`.
    """

    def __init__(
        self,
        device: Device,
        steps: Sequence[Step],
        inputs: Sequence[Buffer],
        outputs: Mapping[Buffer, Allocator | None],
        floats: int = 0,
        is_symbolic: bool = False,
    ) -> None:
        self.device, self.is_empty, self.outputs = device, not steps, len(outputs)
        steps = _compiled(device, steps)
        lifetimes: dict[Buffer, tuple[int, int]] = {}  # the first and last step to use each buffer
        for number, step in enumerate(steps):
            for arg in step.args:
                if isinstance(arg, BufferRange):
                    lifetimes[arg.memory] = (lifetimes.get(arg.memory, (number,))[0], number)
        words = list(dict.fromkeys(arg for step in steps for arg in step.args if type(arg) is RuntimeWord))
        self._floats, self._words = floats, [word.evaluate for word in words]
        self._constants = [buffer for buffer in lifetimes if buffer.handle is not None]
        named = {*inputs, *outputs, *self._constants}
        scratch, allocations = place_scratch(
            {x: lifetime for x, lifetime in lifetimes.items() if x not in named}, device.addressed
        )
        # Scratch is allocated first, so it gets the same memory at each run even if the caller keeps the results.
        # WebGPU's cached bind groups then mostly stay valid.
        fresh = [*(Buffer(device, size) for size in allocations), *outputs]
        order: list[Any] = [*inputs, *words, *self._constants, *fresh]
        # For each buffer, the index of its handle in a run and its offset from that handle.
        places = {buffer: (slot, 0) for slot, buffer in enumerate(order)}
        places |= {buffer: (places[fresh[number]][0], start) for buffer, (number, start) in scratch.items()}

        def allocator(x: Buffer) -> Allocator:
            return outputs.get(x) or device.allocator(x.nbytes, x.owner)

        self._allocators = [(*allocator(x), x.nbytes) for x in fresh]

        def placed(arg: Any) -> Any:
            if not isinstance(arg, BufferRange):
                return HandleWord(places[arg][0]) if type(arg) is RuntimeWord else arg
            slot, start = places[arg.memory]
            return BufferRange(slot, arg.first + start, arg.low + start, arg.high + start)

        steps = [Step(code, grid, list(map(placed, args)), work) for code, grid, args, work in steps]
        # The names of a printed run's handles, and of the floats that it is given.
        self._names = [symbolic.Code(f"h{number}") for number in range(len(order) if is_symbolic else 0)]
        self.given = [*self._names[: len(inputs)], *(symbolic.Code(f"f{number}") for number in range(floats))]
        self._runs: list[Any] = []
        for is_call, group in groupby(steps, lambda step: isinstance(step.code, LibraryCall | Subplan)):
            batch = list(group)
            if not is_symbolic:
                self._runs += (
                    [partial(_call, device, step) for step in batch] if is_call else [device.prepare(batch)]
                )
            elif is_call:
                self._runs += map(self._printed_call, batch)
            else:
                self._runs.append(device.prepare_symbolic(batch, self._names))

    def _printed_call(self, step: Step) -> symbolic.Code:
        handles = symbolic_slots(step.args, self._names)
        if type(step.code) is Subplan:
            return symbolic.Code.call(
                step.code.run, [*handles, *self.given[len(self.given) - self._floats :]]
            )
        return symbolic.Code.call(self.device.call, step.code, handles)

    def run(self, handles: list[Any]) -> list[Any]:
        """Run once. `handles` holds the inputs' handles and then the floats, and is changed in place.

        Afterwards it ends with the outputs' handles. Returns the owners of the memory that was allocated, with those
        of the outputs last.
        """
        owners = []
        if self._floats:
            floats = handles[-self._floats :]
            del handles[-self._floats :]
            for evaluate in self._words:
                handles.append(evaluate(floats))
        for buffer in self._constants:  # another library may have moved one since the last run
            handles.append(buffer.handle)
        for take, handle_of, nbytes in self._allocators:
            try:
                owner = take()
            except Exception as error:
                self.device.translate_error(error, nbytes)
                raise
            owners.append(owner)
            handles.append(handle_of(owner))
        for run in self._runs:
            run(handles)
        return owners

    def print_run(self, printer: symbolic.Printer) -> tuple[list[symbolic.Code], list[symbolic.Code]]:
        """Print what `run` does, given the locals `given`. Returns the names of the owners and of the handles."""
        inputs, owners = len(self.given) - self._floats, list[symbolic.Code]()
        names = iter(self._names[inputs:])
        for evaluate in self._words:
            printer.line("{} = {}", next(names), symbolic.Code.call(evaluate, self.given[inputs:]))
        for buffer in self._constants:
            printer.line("{} = {}.handle", next(names), buffer)
        for take, handle_of, nbytes in self._allocators:
            owners.append(owner := symbolic.Code(f"o{len(owners)}"))
            explain = symbolic.Code.call(self.device.translate_error, symbolic.Code("error"), nbytes)
            printer.line(
                "try: {} = {}\nexcept Exception as error: {}; raise", owner, symbolic.Code.call(take), explain
            )
            printer.line("{} = {}({})", next(names), handle_of, owner)
        for run in self._runs:
            printer.line("{}", run)
        return owners, self._names


def _compiled(device: Device, steps: Sequence[Step]) -> list[Step]:
    """The steps with their kernels compiled. A Triton kernel gets its scratch memory as a last argument."""
    codes = iter(device.codes([step.code for step in steps if type(step.code) is Uncompiled]))

    def compiled(step: Step) -> Step:
        code, args = next(codes), step.args
        if isinstance(step.code.kernel, TritonKernel):
            size = device.scratch_bytes(code) * math.prod(step.grid)
            args = [*args, BufferRange(Buffer(device, size), 0, 0, size) if size else 0]
        return Step(code, step.grid, args, step.work)

    return [compiled(step) if type(step.code) is Uncompiled else step for step in steps]


def _call(device: Device, step: Step, handles: list[Any]) -> None:
    device.call(
        step.code, [handles[arg.memory] + arg.first for arg in step.args if isinstance(arg, BufferRange)]
    )


def place_scratch(
    lifetimes: dict[Buffer, tuple[int, int]], addressed: bool
) -> tuple[dict[Buffer, tuple[int, int]], list[int]]:
    """Assign scratch buffers to allocations. Returns each buffer's (allocation, offset), and the allocations' sizes.

    Where handles are addresses, one allocation holds them all.
    """
    bins, totals = _share_scratch(lifetimes)
    if not (addressed and totals):
        return {buffer: (number, 0) for buffer, number in bins.items()}, totals
    starts = [0, *accumulate(-(-size // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT for size in totals)]
    return {buffer: (0, starts[number]) for buffer, number in bins.items()}, starts[-1:]


def _share_scratch(lifetimes: dict[Buffer, tuple[int, int]]) -> tuple[dict[Buffer, int], list[int]]:
    """Put buffers that are never in use together into one bin. Returns each one's bin, and the bins' sizes.

    The largest go first, so that small ones fill the times at which those are not in use. Symbolic buffers are placed
    by their sizes in the traced call, and a bin is as large as its largest in every call.
    """
    bins: dict[Buffer, int] = {}
    totals: list[int] = []
    busy: list[int] = []  # for each bin, a bit for each step
    for buffer in sorted(lifetimes, key=lambda x: -symbolic.example(x.nbytes)):
        first, last = lifetimes[buffer]
        steps = (2 << last) - (1 << first)
        chosen = next((n for n, taken in enumerate(busy) if not taken & steps), len(busy))
        if chosen == len(busy):
            totals.append(buffer.nbytes)
            busy.append(0)
        bins[buffer], totals[chosen] = chosen, symbolic.max(totals[chosen], buffer.nbytes)
        busy[chosen] |= steps
    return bins, totals
