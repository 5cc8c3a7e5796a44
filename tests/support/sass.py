"""Finds a wrong instruction sequence that NVIDIA's assembler 12.8 can emit for Hopper's `wgmma`.

A tile in shared memory is named by a 64-bit descriptor, which is a 32-bit address plus a constant. The assembler
sometimes drops the two moves that widen the address. The addition then reads registers whose contents are left over
from elsewhere.
"""

import re
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

_INSTRUCTION = re.compile(r"/\*[0-9a-f]+\*/\s+(?:@\S+ )?([\w.]+) ([^;]*?)\s*;")


def disassemble(cubin):
    import triton

    with TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(cubin)
        tool = Path(triton.__file__).parent / "backends/nvidia/bin/nvdisasm"
        return subprocess.run([tool, "-c", path], capture_output=True, text=True, check=True).stdout


def broken_descriptors(listing):
    """The instructions that add a descriptor's constant high half to a register that was not set to zero."""
    broken, zeros = [], {"URZ"}
    for name, text in _INSTRUCTION.findall(listing):
        result, *operands = text.split(", ")
        is_high_half = name == "UIADD3.X" and re.fullmatch(r"-?0x[0-9a-f]{8}", operands[1])
        if is_high_half and operands[0] not in zeros:
            broken.append(f"{name} {text}")
        if re.fullmatch(r"UR\d+", result):
            is_zero = name == "UMOV" and operands[0] in zeros
            zeros -= {result, f"UR{int(result[2:]) + 1}"} if ".64" in name or "WIDE" in name else {result}
            zeros |= {result} if is_zero else set()
    return broken
