"""The learned extractors by name, each loaded once for as long as its files stay the same."""

import os
from functools import lru_cache
from pathlib import Path

from tensight.nn.weights import load_weights
from tensight.vision.learned.alike import Alike
from tensight.vision.learned.pipeline import LearnedExtractor
from tensight.vision.learned.superpoint import SuperPoint

_MODELS: dict[str, type[Alike | SuperPoint]] = {"superpoint": SuperPoint, "alike": Alike}
_WHERE = {
    "superpoint": 'a file, a folder or a hub name such as "magic-leap-community/superpoint" (non-commercial use)',
    "alike": "a file such as alike-n.pth from the authors' repository, Shiaoming/ALIKE",
}


def _stamp(source: str) -> tuple[tuple[int, ...], ...]:
    """What changes when a file, or one in a folder, is written or replaced. A hub name has nothing."""
    path = Path(source).expanduser()
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    stats = (file.stat() for file in files if file.is_file())
    return tuple((stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats)


@lru_cache(maxsize=4)
def _load(name: str, source: str, stamp: object) -> LearnedExtractor:
    return _MODELS[name](load_weights(source))


def load_extractor(name: str, weights: str | os.PathLike[str] | None) -> LearnedExtractor:
    if weights is None:
        raise ValueError(f'extract: "{name}" needs weights: {_WHERE[name]}')
    if not isinstance(weights, str | os.PathLike):
        raise TypeError(f"extract: weights must be a path or a hub name, not {type(weights).__name__}")
    source = os.fspath(weights)
    return _load(name, source, _stamp(source))
