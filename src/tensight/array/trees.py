"""Arguments and results as trees: nested tuples, lists and dicts."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

_HOLE = object()


class _Branch(NamedTuple):
    kind: Any
    keys: tuple[Any, ...] | None
    items: tuple[Any, ...]


def tree_flatten(tree: Any, is_wanted: Callable[[Any], object], taken: list[Any]) -> Any:
    """Moves the wanted leaves to `taken`, and returns the treedef: the structure and the other leaves."""
    if isinstance(tree, tuple | list | dict):
        keys, items = (tuple(tree), tree.values()) if isinstance(tree, dict) else (None, tree)
        kind = partial(type(tree), tree.default_factory) if isinstance(tree, defaultdict) else type(tree)
        return _Branch(kind, keys, tuple([tree_flatten(item, is_wanted, taken) for item in items]))
    if not is_wanted(tree):
        return tree
    taken.append(tree)
    return _HOLE


def tree_unflatten(treedef: Any, leaves: Iterator[Any]) -> Any:
    if type(treedef) is not _Branch:
        return next(leaves) if treedef is _HOLE else treedef
    kind, keys, parts = treedef
    items = [next(leaves) if part is _HOLE else tree_unflatten(part, leaves) for part in parts]
    if keys is not None:
        return kind(zip(keys, items, strict=True))
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def tree_map(function: Callable[[Any], Any], is_wanted: Callable[[Any], object], tree: Any) -> Any:
    treedef = tree_flatten(tree, is_wanted, leaves := list[Any]())
    return tree_unflatten(treedef, map(function, leaves))
