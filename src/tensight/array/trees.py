"""Arguments and results as trees: nested tuples, lists and dicts."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

_HOLE = object()


_CONTAINERS = tuple, list, dict


class _Branch(tuple[Any, Any, tuple[Any, ...]]):
    """A container's type, a dict's keys or else None, and its items. A named tuple would take longer to make."""


def tree_flatten(tree: Any, is_wanted: Callable[[Any], object], taken: list[Any]) -> Any:
    """Moves the wanted leaves to `taken`, and returns the treedef: the structure and the other leaves."""
    if not isinstance(tree, _CONTAINERS):
        if not is_wanted(tree):
            return tree
        taken.append(tree)
        return _HOLE
    kind, keys, items = cast(Any, type(tree)), None, []
    if isinstance(tree, dict):
        kind = partial(kind, tree.default_factory) if isinstance(tree, defaultdict) else kind
        keys, tree = tuple(tree), tree.values()
    for item in tree:
        items.append(tree_flatten(item, is_wanted, taken))
    return _Branch((kind, keys, tuple(items)))


def tree_unflatten(treedef: Any, leaves: Iterator[Any]) -> Any:
    if type(treedef) is not _Branch:
        return next(leaves) if treedef is _HOLE else treedef
    kind, keys, parts = treedef
    items = [
        next(leaves) if part is _HOLE else tree_unflatten(part, leaves) if type(part) is _Branch else part
        for part in parts
    ]
    if keys is not None:
        return kind(zip(keys, items, strict=True))
    return kind(items) if kind is tuple or not hasattr(kind, "_fields") else kind(*items)


def tree_map(function: Callable[[Any], Any], is_wanted: Callable[[Any], object], tree: Any) -> Any:
    treedef = tree_flatten(tree, is_wanted, leaves := list[Any]())
    return tree_unflatten(treedef, map(function, leaves))
