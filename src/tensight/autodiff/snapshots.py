"""A user's function as it is now, for a backward pass that comes later.

By then its variables may be rebound, its module be in another mode, and its random numbers be others. So both passes
replay one trace, in which every array that the function holds has become an argument.
"""

import sys
from collections.abc import Callable, Hashable
from typing import Any

from tensight import kernel as k
from tensight import locks
from tensight.array import Array, operands
from tensight.array.guards import Reader
from tensight.array.interop.kinds import default_device
from tensight.array.recording import NotRecordable, is_deferred, recording, recording_into
from tensight.array.trees import tree_flatten, tree_map, tree_unflatten
from tensight.autodiff.running import Evaluator, runnable
from tensight.backends import ArraySpec, Buffer, Device
from tensight.graph.autograd import differentiable, kept_with
from tensight.graph.constants import HostConstant
from tensight.graph.dispatch import guard_of_hashable, keep
from tensight.graph.nodes import Node, arrays_in, layout_of, renamed
from tensight.graph.plans import is_array, placeholder_for
from tensight.graph.primitives import Primitive
from tensight.graph.tracing import Placeholder, Tracer
from tensight.ops.elementwise.expression import conversion, elementwise
from tensight.ops.identity import identity
from tensight.transforms.compile import call_watched, is_any_array, watching_torch
from tensight.transforms.state import is_unchanged


class CheckFailed(ValueError):
    """A replay does not know which operation's check it was."""


def _is_grad_enabled() -> bool:
    return hasattr(sys.modules.get("torch"), "Tensor") and bool(sys.modules["torch"].is_grad_enabled())


class _Tracer(Tracer):
    takes_parameters = True

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.checks = []
        self.entries: dict[Hashable, tuple[Node, Any]] = {}
        """For each argument and then each held array: the node through which it enters, and the array itself."""
        self.variables, self._had_gradients = [[]], _is_grad_enabled()

    def entered(self, key: Hashable, source: Any, array: Array) -> Array:
        """A dense stand-in, so that a replay can take any view. A change to it would be lost, so none is allowed."""
        if key not in self.entries:
            self.graph.append(identity, (array,), {})
            self.entries[key] = self.graph.nodes[-1], source
            self.variables[0].append(self.graph.nodes[-1].results[0].buffer)
        value = self.entries[key][0].results[0]
        (visible := self.visible(value.restrided(value.shape, value.strides))).read_only = True
        return visible  # type: ignore[no-any-return]

    def values(self, tree: Any) -> Any:
        def entered(x: Array) -> Array:
            is_held = x.buffer.handle is not None and not (
                type(x.buffer) is Placeholder and x.buffer.tracer is self
            )
            return self.entered((x.buffer, layout_of(x)), x, x) if is_held else x

        return super().values(tree_map(entered, is_array, tree))

    def append(self, primitive: Primitive[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if primitive.writes and any(x.buffer.handle is not None for x in arrays_in(args[0])):
            raise ValueError(
                "a function that is differentiated cannot change an array that it holds; change a copy"
            )
        result = super().append(primitive, args, options)
        if not self._had_gradients or _is_grad_enabled():
            return result
        # The function is within its own `torch.no_grad()`.
        stopped = super().append
        return tree_map(
            lambda x: stopped(identity, (x, True), {}) if k.is_float(x.dtype) else x, is_array, result
        )


class Snapshot:
    """`run` takes the arrays among the function's arguments and then `held`, and gives what the function gave."""

    def __init__(
        self, function: Callable[..., Any], treedef: Any, arrays: list[Array], has_values: bool
    ) -> None:
        tracer = _Tracer(arrays[0].device if arrays else default_device())
        tracer.evaluator = Evaluator(tracer) if has_values else None
        try:
            with recording_into(tracer), watching_torch(tracer):
                given = [
                    tracer.entered(n, None, x if has_values else placeholder_for(x))
                    for n, x in enumerate(arrays)
                ]
                result = call_watched(function, tree_unflatten(treedef, iter(given)))
                result = tree_map(lambda x: operands("compile", x).arrays[0], is_any_array, result)
                self._result, self._checks = tracer.values((result, tracer.checks))
        finally:
            tracer.is_over = True
        entries = {node for node, _ in tracer.entries.values()}
        self._nodes = [node for node in tracer.graph.nodes if node not in entries]
        self._inputs = [node.results[0] for node, _ in tracer.entries.values()]
        self.held, self.watched = (
            [source for _, source in tracer.entries.values()][len(arrays) :],
            tracer.watched,
        )
        self.run = differentiable(runnable(lambda *arrays: self._replay(arrays)))
        vars(self.run)["has_exact_sizes"] = True

    def _replay(self, arrays: tuple[Array, ...]) -> Any:
        tracer: Any = recording.get()
        used = arrays_in(([node.operands for node in self._nodes], self._result))
        buffers: dict[Buffer, Buffer] = {
            x.buffer: tracer.visible(x).buffer for x in used if type(x.buffer) is HostConstant
        }
        for old, x in zip(self._inputs, arrays, strict=True):
            if layout_of(dense := identity(x)) != layout_of(old):
                spec = ArraySpec(old.shape, old.strides, old.dtype)
                (dense,) = elementwise(conversion(x.dtype, old.dtype), (x,), (spec,))
            buffers[old.buffer] = dense.buffer
        for node in self._nodes:
            buffers.update(zip((x.buffer for x in node.results), node.run(buffers), strict=True))
        if any(not is_deferred(flags) and flags.any() for flags in renamed(self._checks, buffers)):
            raise CheckFailed(
                "an index is out of bounds, or a matrix is singular, not definite or not finite"
            )
        return renamed(self._result, buffers)


_reader = Reader(guard_of_hashable)


def _described(given: list[Any]) -> list[Array]:
    """Arrays with the layouts of any library's. A tensor's values are not touched, as it may have none."""
    is_tensor = getattr(sys.modules.get("torch"), "is_tensor", lambda _: False)
    others = [x for x in given if not is_tensor(x)]
    arrays = iter(operands("compile", *others).arrays)
    described = (
        (lambda x: locks.imported("tensight.array.interop.torch_arrays").described(x))
        if len(others) < len(given)
        else None
    )
    return [described(x) if described and is_tensor(x) else next(arrays) for x in given]


def snapshot(
    function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]
) -> tuple[Snapshot, list[Any]]:
    """The function's snapshot for a call, and the call's arrays. One that reads values is traced at every call."""
    treedef = tree_flatten((args, options), is_any_array, given := list[Any]())
    arrays = _described(given)
    # The reader wants an address, which does not go into the key.
    stand_ins = (Array(Buffer(x.device, 0, 16), x.dtype, x.shape, x.strides) for x in arrays)
    key = _reader.read(*tree_unflatten(treedef, stand_ins))[0], _is_grad_enabled()  # type: ignore[index]
    kept: dict[Hashable, Snapshot] = kept_with(function, "snapshots", dict)
    if (found := kept.get(key)) is None or not is_unchanged(found.watched):
        try:
            keep(kept, key, found := Snapshot(function, treedef, arrays, False))
        except NotRecordable:
            if any(x.buffer.handle is None for x in arrays):
                raise
            found = Snapshot(function, treedef, arrays, True)
    return found, given
