"""Keeps the last few networks loaded, for as long as their files stay the same."""

import os
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar, cast

from tensight.nn.weights import Weights, WeightsSource, load_weights

Network = TypeVar("Network")


def _file_stamps(source: str) -> tuple[tuple[int, ...], ...]:
    """A value that changes when a file, or one in a folder, is written or replaced. It is empty for a hub name."""
    path = Path(source).expanduser()
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    stats = (file.stat() for file in files if file.is_file())
    return tuple((stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats)


@lru_cache(maxsize=4)
def _load(build: Callable[[Weights], Any], source: str, stamps: object) -> Any:
    """`stamps` is only part of the cache's key."""
    return build(load_weights(source))


def loaded(build: Callable[[Weights], Network], weights: WeightsSource, argument: str) -> Network:
    """`build(load_weights(weights))`. `argument` names the weights in an error."""
    if not isinstance(weights, str | os.PathLike):
        raise TypeError(f"{argument} must be a path or a hub name, not {type(weights).__name__}")
    source = os.fspath(weights)
    return cast(Network, _load(build, source, _file_stamps(source)))
