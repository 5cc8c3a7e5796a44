"""Whether Triton can build our kernels for a card and its driver, and with which assembler.

Importing Triton takes longer than finding every device, so this only looks at its files.
"""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from tensight.backends.device import DeviceError
from tensight.kernel.cache import cached

OLDEST_TRITON, NEWEST_TRITON = (3, 6), (3, 9)
"""The tested releases. We call the compiler's internals and pass kernels' hidden arguments, and both may change."""
SHARED_BYTES = {
    capability: kibibytes << 10
    for kibibytes, capabilities in {99: (86, 89, 120, 121), 163: (80, 87), 227: (90, 100, 103)}.items()
    for capability in capabilities
}
"""The cards that the Triton kernels have tiles for, and the most shared memory that a block can have on each."""
_AMPERE, _HOPPER, _BLACKWELL = 80, 90, 100


class Toolchain(NamedTuple):
    triton: str
    """Triton's version and the size of its library, which tells nightly builds of one version apart."""
    assembler: str
    """The path of a `ptxas`."""
    assembler_version: str
    """Such as "12.9.86"."""


@cache
def find_toolchain(capability: int, cuda_major: int | None) -> Toolchain:
    """Raises DeviceError with the reason if there is none. `cuda_major` is the driver's, or None for any driver."""
    if capability not in SHARED_BYTES:
        raise DeviceError(
            "they need Ampere or later" if capability < _AMPERE else "their kernels are untested on this card"
        )
    # The distribution has several names, such as triton-windows and pytorch-triton, and the package only one.
    spec = find_spec("triton")
    if spec is None or spec.origin is None:
        raise DeviceError("Triton is not installed")
    folder = Path(spec.origin).parent
    found = re.search(rb"""__version__ = ['"]((\d+)\.(\d+)[^'"]*)""", Path(spec.origin).read_bytes())
    version, release = (found[1].decode(), (int(found[2]), int(found[3]))) if found else ("?", (0, 0))
    if not OLDEST_TRITON <= release <= NEWEST_TRITON:
        oldest, newest = (f"{major}.{minor}" for major, minor in (OLDEST_TRITON, NEWEST_TRITON))
        raise DeviceError(f"Triton {version} is untested; install one from {oldest} to {newest}")
    build = f"{version} {[library.stat().st_size for library in sorted(folder.glob('_C/libtriton.*'))]}"
    reason = f"Triton has no ptxas for sm_{capability}; set TRITON_PTXAS_PATH to one"
    for path in _assemblers(folder, capability >= (_HOPPER if release >= (3, 9) else _BLACKWELL)):
        if assembler_version := _version_of(path, capability):
            major, minor, _ = map(int, assembler_version.split("."))
            # 12.8 can drop the shared-memory address of a wgmma's tile, which gives wrong results on some runs.
            if capability == _HOPPER and (major, minor) < (12, 9):
                reason = (
                    f"ptxas {assembler_version} is unsafe for sm_90; set TRITON_PTXAS_PATH to 12.9 or later"
                )
            elif cuda_major is None or major <= cuda_major:
                return Toolchain(build, path, assembler_version)
            else:
                reason = f"Triton's ptxas needs a driver for CUDA {major}; update the driver"
    raise DeviceError(reason)


def _assemblers(folder: Path, newer_first: bool) -> Iterator[str]:
    """Candidates for `ptxas`, Triton's own choice first. It ships two, and the newer may be too new for the driver."""
    for name in sorted(("ptxas", "ptxas-blackwell"), reverse=newer_first):
        if asked := os.environ.get(f"TRITON_{name.upper().replace('-', '_')}_PATH"):
            yield shutil.which(asked) or asked
        yield str(folder / "backends/nvidia/bin" / (name + ".exe" * (sys.platform == "win32")))
    if installed := shutil.which("ptxas"):  # conda's Triton ships none
        yield installed


def _version_of(path: str, capability: int) -> str:
    """The assembler's version, or "" if it is missing, does not run, or does not know the card."""
    command = [path, f"--gpu-name=sm_{capability}{'a' * (capability >= _HOPPER)}", "--version"]
    try:
        status = Path(path).stat()
        key = [*command, str(status.st_size), str(status.st_mtime_ns)]
        printed = cached(key, lambda: subprocess.run(command, capture_output=True, check=True).stdout)
    except (OSError, subprocess.CalledProcessError):
        return ""
    found = re.search(rb"V(\d+\.\d+\.\d+)", printed)
    return found[1].decode() if found else ""
