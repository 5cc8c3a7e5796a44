"""A disk cache of compiled kernels. If it is damaged or cannot be read or written, kernels are compiled again."""

import hashlib
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

SIZE_LIMIT = 256 << 20
_MOST_ENTRIES = 1 << 16
_SCANS_PER_FILL = 64
_DIGEST_SIZE = 32  # an entry starts with the SHA-256 of its content, which reveals damage


def folder() -> Path:
    return Path(os.environ.get("TENSIGHT_CACHE_DIR") or user_cache_path("tensight")) / "kernels"


def name_of(key: Iterable[str]) -> str:
    """An entry's name. `key` must hold everything that its content depends on."""
    return hashlib.sha256("\0".join(key).encode()).hexdigest()


def read(name: str) -> bytes | None:
    path = folder() / f"{name}.kernel"
    with suppress(OSError):
        entry = path.read_bytes()
        digest, content = entry[:_DIGEST_SIZE], entry[_DIGEST_SIZE:]
        if hashlib.sha256(content).digest() == digest:
            with suppress(OSError):
                os.utime(path)  # eviction goes by last use
            return content
    return None


def write(name: str, content: bytes) -> None:
    path = folder() / f"{name}.kernel"
    with suppress(OSError):
        _write(path, hashlib.sha256(content).digest() + content)
        # Reading a full folder takes longer than a compile. The name is as good as a random number, so this reads it
        # once for so many bytes on average, however many processes write them.
        if int(name, 16) % (SIZE_LIMIT // _SCANS_PER_FILL) < _footprint(len(content)):
            _evict(path.parent)


def cached(key: Iterable[str], build: Callable[[], bytes]) -> bytes:
    """The result of `build()`, from the cache if it is there. `key` must hold everything that the result depends on."""
    if (content := read(name := name_of(key))) is None:
        write(name, content := build())
    return content


def _footprint(size: int) -> int:
    """Even the smallest file takes a block of the disk."""
    return max(size, SIZE_LIMIT // _MOST_ENTRIES)


def _write(path: Path, entry: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # The rename is atomic, so other processes see the whole entry or none. A draft left by a crash is evicted like
    # any entry.
    draft = path.with_name(f"draft-{os.urandom(8).hex()}.kernel")
    try:
        draft.write_bytes(entry)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _evict(directory: Path) -> None:
    entries = [
        (entry.stat(), entry.path) for entry in os.scandir(directory) if entry.name.endswith(".kernel")
    ]
    size = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        size += _footprint(status.st_size)
        if size > SIZE_LIMIT:
            Path(path).unlink(missing_ok=True)
