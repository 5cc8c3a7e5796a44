"""Arguments and results as trees: nested tuples, lists and dicts."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

_HOLE = object()


class _Branch(NamedTuple):
    kind: Any
    keys: tuple[Any, ...]
    items: tuple[Any, ...]


def take_apart(tree: Any, is_wanted: Callable[[Any], object], taken: list[Any]) -> Any:
    """Moves the wanted leaves to `taken`, and returns the outline that is left."""
    if isinstance(tree, tuple | list | dict):
        keys, items = (tuple(tree), tree.values()) if isinstance(tree, dict) else ((), tree)
        return _Branch(type(tree), keys, tuple([take_apart(item, is_wanted, taken) for item in items]))
    if not is_wanted(tree):
        return tree
    taken.append(tree)
    return _HOLE


def put_together(outline: Any, leaves: Iterator[Any]) -> Any:
    if type(outline) is not _Branch:
        return next(leaves) if outline is _HOLE else outline
    kind, keys, parts = outline
    items = [next(leaves) if part is _HOLE else put_together(part, leaves) for part in parts]
    if issubclass(kind, dict):
        return kind(zip(keys, items, strict=True))
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def map_leaves(function: Callable[[Any], Any], is_wanted: Callable[[Any], object], tree: Any) -> Any:
    outline = take_apart(tree, is_wanted, leaves := list[Any]())
    return put_together(outline, map(function, leaves))
