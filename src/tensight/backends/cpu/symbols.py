"""Lists the functions that an object file calls but does not define.

LLVM turns what a processor has no instruction for into a call, such as `floorf` or `memset`.
"""

import struct
from collections.abc import Iterator

_ELF_SECTION, _ELF_SYMBOL = struct.Struct("<4xI16xQQI20x"), struct.Struct("<I2xH16x")
_MACH_O_SYMBOL = struct.Struct("<IB11x")
_SYMBOL_TABLE = 2  # as a type of ELF's sections, and of Mach-O's load commands
_MACH_O_HEADER_BYTES, _MACH_O_TYPE_BITS = 32, 0x0E
_FROM_THE_LINKER = ("", "_GLOBAL_OFFSET_TABLE_")


def undefined_symbols(code: bytes) -> list[str]:
    """The C names of those functions. llvmlite writes 64-bit Mach-O on macOS, and otherwise ELF, even on Windows."""
    starts = _in_elf(code) if code.startswith(b"\x7fELF") else _in_mach_o(code)
    names = (code[start : code.index(0, start)].decode() for start in starts)
    return [name for name in names if name not in _FROM_THE_LINKER]


def _in_elf(code: bytes) -> Iterator[int]:
    table, count = struct.unpack_from("<40xQ12xH", code)
    sections = list(_ELF_SECTION.iter_unpack(code[table : table + count * _ELF_SECTION.size]))
    for kind, start, size, names in sections:
        if kind == _SYMBOL_TABLE:
            for name, section in _ELF_SYMBOL.iter_unpack(code[start : start + size]):
                if not section:
                    yield sections[names][1] + name


def _in_mach_o(code: bytes) -> Iterator[int]:
    command = _MACH_O_HEADER_BYTES
    for _ in range(*struct.unpack_from("<16xI", code)):
        kind, size, start, count, names = struct.unpack_from("<5I", code, command)
        if kind == _SYMBOL_TABLE:
            for name, flags in _MACH_O_SYMBOL.iter_unpack(code[start : start + count * _MACH_O_SYMBOL.size]):
                if not flags & _MACH_O_TYPE_BITS:
                    yield names + name + 1  # past the underscore that Mach-O puts before a name
        command += size
