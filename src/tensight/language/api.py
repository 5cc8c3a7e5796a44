"""The `kernel` decorator, and calling a kernel on the caller's arrays."""

import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, overload

import numpy as np

from tensight.algorithms.views import as_shape
from tensight.array import Array, operands
from tensight.array.guards import Reader
from tensight.array.interop.kinds import default_device, kind_of
from tensight.array.recording import Trace, recording
from tensight.array.scalars import pin
from tensight.array.trees import tree_map
from tensight.backends import address_of
from tensight.graph.dispatch import PLANS_KEPT, guard_of_hashable
from tensight.language.aliasing import needs_copy
from tensight.language.bounds import raise_if_faulty
from tensight.language.planning import Output, plan_cache
from tensight.language.scope import active
from tensight.language.tracing import Specialisation
from tensight.transforms.compile import is_any_array
from tensight.transforms.state import is_unchanged


class Kernel:
    """A function that runs once for each element of a grid, on the device of its arrays. `kernel` makes one."""

    def __init__(self, function: Callable[..., None], outputs: int = 1, check_bounds: bool = False) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        """The function as it was written, which other kernels may call."""
        self._name: str = getattr(function, "__name__", "kernel")
        self._outputs, self._checks_bounds = outputs, check_bounds
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters.values()
        self._positional = [
            p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
        if "grid" in self._signature.parameters:
            raise TypeError(
                f"{self._name}: `grid` is a keyword of every call, so no parameter can have that name"
            )
        if not 1 <= outputs <= len(self._positional):
            raise ValueError(
                f"{self._name}: outputs must be from 1 to its {len(self._positional)} positional parameters, "
                f"not {outputs}"
            )
        self._reader, self._planned = Reader(guard_of_hashable), plan_cache(self._name)
        self._jobs: dict[Hashable, Specialisation] = {}

    def __repr__(self) -> str:
        return f"kernel({self.function!r})"

    def __reduce__(self) -> Any:
        """By name if it is a decorated function. Otherwise a copy is a new kernel of the same function."""
        if getattr(sys.modules.get(self.__module__), self._name, None) is self:
            return self._name
        return Kernel, (self.function, self._outputs, self._checks_bounds)

    def __call__(self, /, *args: Any, grid: int | Sequence[int] | None = None, **options: Any) -> Any:
        """Run it, and return its output or a tuple of its outputs.

        Args:
            *args: The outputs, as arrays to write in place or as `Output`s; then arrays, numbers and None.
            grid: The shape whose every element gets a thread. By default, that of the first output.
            **options: For the keyword-only parameters, which are compiled in.
        """
        name, count = self._name, self._outputs
        if active.get() is not None:
            raise TypeError(
                f"{name}: a kernel cannot launch another; call {name}.function, or any plain function"
            )
        if len(args) != len(self._positional):
            args, options = self._bound(args, options)
        job = self._job(len(args), options)
        arguments = [self._argument(job, number, x) for number, x in enumerate(args)]
        places = [number for number, x in enumerate(arguments) if is_any_array(x) and type(x) is not Output]
        arrays, restore = operands(name, *(args[n] for n in places)) if places else ([], lambda x: x)
        for number, array in zip(places, arrays, strict=True):
            arguments[number] = array
        homes = [(self._home(job, n, args[n], arguments[n]), arguments[n]) for n in places if n < count]
        made, report = self._planned(
            job,
            arrays[0].device if arrays else default_device(),
            None if grid is None else as_shape(grid),
            needs_copy(name, job.parameters, arguments, count),
            *arguments,
        )
        for home, array in homes:
            if home is not None:
                home[...] = np.asarray(array)
        if report is not None:
            raise_if_faulty(name, np.asarray(report), job.sites, _shapes(job, arguments, made))
        fresh = map(restore, made)
        results = tuple([next(fresh) if type(x) is Output else x for x in args[:count]])
        return results[0] if count == 1 else results

    def _bound(
        self, args: tuple[Any, ...], options: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        try:
            bound = self._signature.bind(*args, **options)
        except TypeError as error:
            raise TypeError(f"{self._name}: {error}") from None
        bound.apply_defaults()
        return bound.args, bound.kwargs

    def _job(self, count: int, options: dict[str, Any]) -> Specialisation:
        trace = recording.get()
        if trace is not None and self._checks_bounds:
            raise RuntimeError(
                f"{self._name}: check_bounds waits for the kernel's report, which a compiled function cannot; call "
                "the function without ts.compile to check it"
            )
        options = options if trace is None else pin(options)
        key, handles = self._reader.read((count,), options) or (None, [None])
        if handles:
            raise TypeError(
                f"{self._name}: an array cannot be a keyword-only option; make it a positional parameter"
            )
        job = self._jobs.get(key)
        if job is None or not is_unchanged(job.watched):
            self._bound((None,) * count, options)
            if len(self._jobs) >= PLANS_KEPT:
                self._jobs.clear()
            names = [*self._positional, *(f"argument {n}" for n in range(len(self._positional), count))]
            options = tree_map(
                lambda x: x, lambda _: False, options
            )  # a copy, as the caller may change a list
            job = Specialisation(
                self.function, self._name, names, options, self._outputs, self._checks_bounds
            )
            self._jobs[key] = job
        if isinstance(trace, Trace):
            for read, value in job.watched:
                trace.watch(read, value)
        return job

    def _argument(self, job: Specialisation, number: int, x: Any) -> Any:
        """An argument in the form that plans take, but for arrays."""
        is_output = number < self._outputs
        if type(x) is Output and is_output:
            dtype = str(x.dtype).removeprefix("torch.") if type(x.dtype).__module__ == "torch" else x.dtype
            return Output(None if x.shape is None else as_shape(x.shape), dtype, pin(x.fill))
        if is_any_array(x) and type(x) is not Output:
            return x
        if not is_output and (x is None or isinstance(x, int | float | np.floating | np.integer | np.bool_)):
            return x.item() if isinstance(x, np.integer | np.bool_) else x
        wanted = (
            "an array or an Output" if is_output else "an array, a number or None, or else be keyword-only"
        )
        raise TypeError(
            f"{self._name}: {job.parameters[number]} must be {wanted}; it is a {type(x).__name__}"
        )

    def _home(self, job: Specialisation, number: int, given: Any, array: Array) -> Any:
        """Check an output. If the kernel gets a copy of it, as under `ts.on`, returns its own memory in NumPy."""
        subject, home = f"{self._name}: the output {job.parameters[number]}", None
        if isinstance(given, np.ndarray):
            if recording.get() is not None:
                raise ValueError(
                    f"{subject} is a NumPy array, which ts.compile takes as a constant; use an Output"
                )
            is_read_only, strides = not given.flags.writeable, given.strides
            home = given if array.device.target.is_gpu or array.handle != address_of(given) else None
        else:
            own = kind_of(type(given)).wrap(given, self._name)
            is_read_only, strides = own.read_only or array.read_only, own.strides
            home = None if is_read_only or own.device == array.device else own.library_view()
        if is_read_only or any(
            not step and size > 1 for size, step in zip(array.shape, strides, strict=True)
        ):
            if 0 not in array.shape:
                raise ValueError(f"{subject} is read-only, or a broadcast view")
            return None
        return home


def _shapes(job: Specialisation, arguments: list[Any], made: tuple[Array, ...]) -> dict[str, tuple[int, ...]]:
    fresh = iter(made)
    arrays = [next(fresh) if type(x) is Output else x for x in arguments]
    return {name: x.shape for name, x in zip(job.parameters, arrays, strict=True) if type(x) is Array}


@overload
def kernel(function: Callable[..., None], /, *, outputs: int = 1, check_bounds: bool = False) -> Kernel: ...
@overload
def kernel(*, outputs: int = 1, check_bounds: bool = False) -> Callable[[Callable[..., None]], Kernel]: ...


def kernel(
    function: Callable[..., None] | None = None, /, *, outputs: int = 1, check_bounds: bool = False
) -> Kernel | Callable[[Callable[..., None]], Kernel]:
    """Make a function a kernel: it describes one thread's work, and runs on the CPU, CUDA and WebGPU.

    Args:
        function: Its positional parameters are arrays and numbers that arrive at run time, outputs first. Its
            keyword-only parameters are Python's own values, and are compiled in.
        outputs: How many of its first parameters it writes.
        check_bounds: Skip any access that is out of bounds, and then raise `IndexError` with its line. Each call
            then waits for the device.

    Returns:
        The kernel, or without `function` a decorator.

    >>> from tensight import language as tl
    >>> @tl.kernel
    ... def differences(out, values):
    ...     i = tl.index(0)
    ...     out[i] = values[i + 1] - values[i]
    >>> differences(tl.Output(2), np.float32([1, 4, 9]))
    array([3., 5.], dtype=float32)
    """
    decorate = functools.partial(Kernel, outputs=outputs, check_bounds=check_bounds)
    return decorate if function is None else decorate(function)
