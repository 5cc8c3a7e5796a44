"""Measuring in a new process."""

import atexit
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.row import CannotRunError, require

# A child's getrusage starts from its parent's peak, so read the peak of its own address space.
_STATUS = Path("/proc/self/status")


def python(*arguments: str, **environment: str) -> str:
    """What it printed."""
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
    require(done.returncode == 0, f"exit status {done.returncode}: {done.stderr[-150:]}")
    return done.stdout


def with_peak_bytes(script: str) -> tuple[str, int]:
    """What a script printed, and the most memory that it held."""
    if not _STATUS.exists():
        raise CannotRunError(f"peak memory is read from Linux's {_STATUS}")
    printed, _, status = python("-c", f"{script}\nprint(open({str(_STATUS)!r}).read())").partition("Name:\t")
    return printed, 1024 * int(status.partition("VmHWM:")[2].split()[0])


def empty_caches() -> dict[str, str]:
    """An environment in which neither tensight, Triton, CuPy nor the driver has compiled anything."""
    names = "TENSIGHT_CACHE_DIR", "TRITON_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH"
    return {name: str(scratch_folder()) for name in names}


def with_empty_caches(function: Callable[..., Any], *arguments: object) -> Any:
    """What a module's function returns in a new process, in which nothing has been compiled."""
    path = scratch_folder() / "call.pickle"
    path.write_bytes(pickle.dumps((function, arguments)))
    python("-m", __name__, str(path), **empty_caches())
    return pickle.loads(path.read_bytes())


def scratch_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="tensight-benchmark-")
    atexit.register(shutil.rmtree, folder)
    return Path(folder)


if __name__ == "__main__":
    file = Path(sys.argv[1])
    called, given = pickle.loads(file.read_bytes())
    file.write_bytes(pickle.dumps(called(*given)))
