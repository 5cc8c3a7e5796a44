"""`Primitive`: the unit that a graph is made of, and `bind`, which every call of one goes through."""

import functools
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

from tensight.array.recording import Recording, recording, recording_into
from tensight.backends import Device
from tensight.graph.dispatch import dispatcher, guard_of_hashable, recorded

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Primitive(Generic[Arguments, Result]):
    """An operation that is defined by its lowering: a function that allocates arrays and launches kernels.

    The lowering takes `Array`s, alone or in tuples, lists and dicts, and hashable options; without any array, one
    positional argument is the device. It reads no values on the host. Its results' shapes and dtypes are found by
    running it dry, so no second rule can disagree with it.
    """

    def __init__(self, lower: Callable[Arguments, Result], writes: bool = False) -> None:
        """If it `writes`, it changes its first argument in place. No other primitive changes what it is given."""
        self.lower, self.writes, self.name = lower, writes, lower.__name__.strip("_")
        self._eager = dispatcher("", functools.partial(recorded, lower), lower, lower, guard_of_hashable)
        functools.update_wrapper(self, lower)

    def bind(self, *args: Arguments.args, **options: Arguments.kwargs) -> Result:
        """Eagerly, find the plan and launch it. In a recording, lower. In a trace, append a node."""
        context: Any = recording.get()
        if context is None or type(context) is Recording:
            result: Result = self._eager(*args, **options)
        else:
            result = context.append(self, args, options)
        return result

    __call__ = bind

    def abstract(self, device: Device, args: tuple[Any, ...], options: dict[str, Any]) -> Result:
        """Its result as placeholders, without compiling or launching anything."""
        with recording_into(Recording(device, is_dry=True)):
            return self.lower(*args, **options)


def primitive(lower: Callable[Arguments, Result]) -> Primitive[Arguments, Result]:
    return Primitive(lower)
