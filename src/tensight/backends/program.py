"""Recorded launches, made ready to run again on other buffers."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, groupby
from typing import Any

from tensight.backends.device import Buffer, BufferRange, Device, HandleWord, LateWord, LibraryCall, Step

_SCRATCH_ALIGNMENT = 256


class Program:
    """Holds no scratch memory between runs, so many can be kept and threads can share one.

    `inputs` and `outputs` are buffers without handles. Any other such buffer in the steps is scratch, and
    one with a handle is a constant. `read` is an output that the caller downloads at once, and does not keep.
    Each run is given so many `floats`, from which it works out the steps' late words.
    """

    def __init__(
        self,
        device: Device,
        steps: Sequence[Step],
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        read: Buffer | None = None,
        floats: int = 0,
    ) -> None:
        self.device, self.is_idle, self.outputs = device, not steps, len(outputs)
        spans: dict[Buffer, tuple[int, int]] = {}  # the first and last step to use each buffer
        for number, step in enumerate(steps):
            for arg in step.args:
                if isinstance(arg, BufferRange):
                    spans[arg.memory] = (spans.get(arg.memory, (number,))[0], number)
        words = list(dict.fromkeys(arg for step in steps for arg in step.args if type(arg) is LateWord))
        self._floats, self._words = floats, [word.evaluate for word in words]
        self._constants = [buffer for buffer in spans if buffer.handle is not None]
        named = {*inputs, *outputs, *self._constants}
        spots, sizes = place_scratch(
            {x: span for x, span in spans.items() if x not in named}, device.addressed
        )
        # Scratch is taken first, so it stays where it was when a caller keeps results. Bindings then mostly hold.
        fresh = [*(Buffer(device, size) for size in sizes), *outputs]
        order: list[Any] = [*inputs, *words, *self._constants, *fresh]
        places = {buffer: (slot, 0) for slot, buffer in enumerate(order)}
        places |= {buffer: (places[fresh[number]][0], start) for buffer, (number, start) in spots.items()}
        self._allocators = [
            (*(device.readable(x.nbytes) if x is read else device.allocator(x.nbytes, x.owner)), x.nbytes)
            for x in fresh
        ]

        def placed(arg: Any) -> Any:
            if not isinstance(arg, BufferRange):
                return HandleWord(places[arg][0]) if type(arg) is LateWord else arg
            slot, start = places[arg.memory]
            return BufferRange(slot, arg.first + start, arg.low + start, arg.high + start)

        steps = [Step(code, grid, list(map(placed, args)), work) for code, grid, args, work in steps]
        self._runs: list[Callable[[list[Any]], None]] = []
        for is_call, group in groupby(steps, lambda step: isinstance(step.code, LibraryCall)):
            batch = list(group)
            self._runs += (
                [partial(_call, device, step) for step in batch] if is_call else [device.prepare(batch)]
            )

    def run(self, handles: list[Any]) -> list[Any]:
        """Run on the inputs' handles, followed by the floats.

        The outputs' handles are appended, and their owners end the list that is returned.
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
                self.device.explain(error, nbytes)
                raise
            owners.append(owner)
            handles.append(handle_of(owner))
        for run in self._runs:
            run(handles)
        return owners


def _call(device: Device, step: Step, handles: list[Any]) -> None:
    device.call(
        step.code, [handles[arg.memory] + arg.first for arg in step.args if isinstance(arg, BufferRange)]
    )


def place_scratch(
    spans: dict[Buffer, tuple[int, int]], addressed: bool
) -> tuple[dict[Buffer, tuple[int, int]], list[int]]:
    """Each buffer's allocation and its first byte there, and the allocations' sizes."""
    bins, sizes = _share_scratch(spans)
    if not (addressed and sizes):
        return {buffer: (number, 0) for buffer, number in bins.items()}, sizes
    starts = [0, *accumulate(-(-size // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT for size in sizes)]
    return {buffer: (0, starts[number]) for buffer, number in bins.items()}, starts[-1:]


def _share_scratch(spans: dict[Buffer, tuple[int, int]]) -> tuple[dict[Buffer, int], list[int]]:
    """Put buffers that are never in use together into one bin. Returns each one's bin, and the bins' sizes."""
    bins: dict[Buffer, int] = {}
    sizes: list[int] = []
    busy_until: list[int] = []
    for buffer, (first, last) in spans.items():
        fitting = [n for n, size in enumerate(sizes) if busy_until[n] < first and size >= buffer.nbytes]
        if not fitting:
            fitting = [len(sizes)]
            sizes.append(buffer.nbytes)
            busy_until.append(last)
        bins[buffer] = min(fitting, key=sizes.__getitem__)
        busy_until[bins[buffer]] = last
    return bins, sizes
