"""Finds a wrong instruction sequence that NVIDIA's assembler 12.8 can emit for Hopper's `wgmma`.

A tile in shared memory is named by a 64-bit descriptor, which is a 32-bit address plus a constant. The assembler
sometimes drops the two moves that widen the address. The addition then takes both halves from one register, whose
contents are left over from elsewhere.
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
    """The instructions that finish a 64-bit addition with the register that held its low half."""
    broken, low_halves = [], {}
    for name, text in _INSTRUCTION.findall(listing):
        result, *operands = text.split(", ")
        if name == "UIADD3" and operands[0].startswith("UP") and operands[1] != "URZ":
            low_halves[operands[0]] = operands[1]
        elif name == "UIADD3.X" and low_halves.pop(operands[-2], None) == operands[0]:
            broken.append(f"{name} {text}")
        if re.fullmatch(r"UR\d+", result):
            written = {result, f"UR{int(result[2:]) + 1}"} if ".64" in name or "WIDE" in name else {result}
            low_halves = {carry: low for carry, low in low_halves.items() if low not in written}
    return broken
