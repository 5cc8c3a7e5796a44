"""Reading PyTorch's files without PyTorch.

Such a file holds a pickle, which describes the tensors, and their storages as raw bytes. `pickle` itself is not used:
even with a list of allowed names it lets a file set attributes and hash deeply nested keys. The interpreter here knows
only the opcodes that build plain containers, and only the functions that build tensors.
"""

import io
import math
import pickletools
import re
import struct
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensight.kernel import bfloat16

_DTYPES: dict[str, str] = {
    "Bool": "?", "Byte": "u1", "Char": "i1", "Short": "<i2", "Int": "<i4", "Long": "<i8",
    "BFloat16": "bfloat16", "Half": "<f2", "Float": "<f4", "Double": "<f8",
}  # fmt: skip
_STORAGES = {
    f"{module} {name}Storage": dtype for name, dtype in _DTYPES.items() for module in ("torch", "torch.cuda")
}
_OLD_FORMAT_MAGIC = 0x1950A86A20F9469CFC6C
_MOST_REPEATED = 1 << 16  # elements of a tensor that has more than its storage, as `expand` gives
_LITERALS = {
    "BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE", "BINSTRING",
    "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES",
}  # fmt: skip
_EMPTY: dict[str, Callable[[], Any]] = {
    "NONE": lambda: None, "NEWTRUE": lambda: True, "NEWFALSE": bool,
    "EMPTY_TUPLE": tuple, "EMPTY_LIST": list, "EMPTY_SET": list, "EMPTY_DICT": dict,
}  # fmt: skip
_OPERANDS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}
"""Their relatives, such as APPENDS, take all since the last mark."""
# What a malformed pickle or archive raises.
_DAMAGE = (
    ValueError, TypeError, LookupError, AttributeError, OverflowError, EOFError, RuntimeError,
    struct.error, zipfile.BadZipFile, zlib.error,
)  # fmt: skip


class _Storage(NamedTuple):
    key: str
    dtype: np.dtype[Any]


class _Tensor(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def _checked_key(key: Any) -> Any:
    if not isinstance(key, str | int | float | bytes | None):
        raise ValueError(f"a dictionary has a {type(key).__name__} as a key")
    return key


def _ordered_dict(items: Any = ()) -> dict[Any, Any]:
    return {_checked_key(key): value for key, value in items}


def _tensor(storage: Any, offset: Any, shape: Any, strides: Any, *_: Any) -> _Tensor:
    if type(storage) is not _Storage or not all(
        type(n) is int and n >= 0 for n in (offset, *shape, *strides)
    ):
        raise ValueError("a tensor has no storage, or no valid shape")
    return _Tensor(storage, offset, tuple(shape), tuple(strides))


def _first(value: Any = None, *_: Any) -> Any:
    return value


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "collections OrderedDict": _ordered_dict,
    "torch._utils _rebuild_tensor": _tensor,
    "torch._utils _rebuild_tensor_v2": _tensor,
    "torch._utils _rebuild_parameter": _first,
    "torch._utils _rebuild_parameter_with_state": _first,
    # A training checkpoint may have these beside its tensors. Nothing reads them, so they stay as their arguments.
    **dict.fromkeys(("torch Size", "torch device", "collections Counter", "_codecs encode"), _first),
    **dict.fromkeys(("__builtin__ set", "builtins set"), _first),
}
_DTYPE_NAME = re.compile(r"torch (bool|u?int\d+|b?float\d+)")


def _global(name: str) -> Any:
    if _DTYPE_NAME.fullmatch(name):
        return name
    if name in _STORAGES:
        return bfloat16() if _STORAGES[name] == "bfloat16" else np.dtype(_STORAGES[name])
    if name not in _FUNCTIONS:
        raise ValueError(f"it refers to {name[:100].replace(' ', '.')!r}")
    return _FUNCTIONS[name]


def _storage(kind: Any, dtype: Any, key: Any, _device: Any, _size: Any, view: Any = None) -> _Storage:
    if not (kind == "storage" and isinstance(dtype, np.dtype) and type(key) is str and view is None):
        raise ValueError("it refers to something other than a tensor's storage")
    return _Storage(key, dtype)


def _unpickle(file: IO[bytes], dtypes: dict[str, np.dtype[Any]]) -> Any:
    """The file's next pickle, with a `_Tensor` for each tensor. `dtypes` gets each storage's, by its key."""
    stack, outer, memo = list[Any](), list[list[Any]](), dict[Any, Any]()
    for opcode, argument, _ in pickletools.genops(file):
        name = opcode.name
        if name in _OPERANDS:
            items = [stack.pop() for _ in range(_OPERANDS[name])][::-1]
        elif name in ("TUPLE", "APPENDS", "ADDITEMS", "SETITEMS"):
            items, stack = stack, outer.pop()
        if name in _LITERALS:
            stack.append(argument)
        elif name in _EMPTY:
            stack.append(_EMPTY[name]())
        elif name == "MARK":
            outer.append(stack)
            stack = []
        elif name.startswith("TUPLE"):
            stack.append(tuple(items))
        elif name in ("APPEND", "APPENDS", "ADDITEMS"):
            stack[-1].extend(items)
        elif name in ("SETITEM", "SETITEMS"):
            stack[-1].update(_ordered_dict(zip(items[::2], items[1::2], strict=True)))
        elif name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif name == "GLOBAL":
            stack.append(_global(str(argument)))
        elif name == "STACK_GLOBAL":
            stack[-2:] = [_global(" ".join(stack[-2:]))]
        elif name == "REDUCE":  # only `_global` puts a function on the stack
            stack[-2:] = [stack[-2](*stack[-1])]
        elif name == "BINPERSID":
            stack[-1] = storage = _storage(*stack[-1])
            dtypes[storage.key] = storage.dtype
        elif name == "BUILD":  # a state dict's attributes, which hold only its layers' versions
            stack.pop()
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(f"its pickle uses {name}")
    return stack.pop()


def _read_archive(file: IO[bytes]) -> tuple[Any, dict[str, bytes]]:
    """The format since PyTorch 1.6: a zip archive, with a member for the pickle and one for each storage."""
    with zipfile.ZipFile(file) as archive:
        if any(
            member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
            for member in archive.infolist()
        ):
            raise ValueError("its archive has an unknown compression")
        folder, dtypes = archive.namelist()[0].partition("/")[0], dict[str, np.dtype[Any]]()
        if f"{folder}/byteorder" in archive.namelist() and archive.read(f"{folder}/byteorder") != b"little":
            raise ValueError("it is not little-endian")
        saved = _unpickle(io.BytesIO(archive.read(f"{folder}/data.pkl")), dtypes)
        return saved, {key: archive.read(f"{folder}/data/{key}") for key in dtypes}


def _read_old_format(file: IO[bytes]) -> tuple[Any, dict[str, bytes]]:
    """Five pickles in a row, and then each storage after its length."""
    dtypes: dict[str, np.dtype[Any]] = {}
    if _unpickle(file, dtypes) != _OLD_FORMAT_MAGIC:
        raise ValueError("it does not begin as one")
    _version, _system, saved, keys = (_unpickle(file, dtypes) for _ in range(4))
    return saved, {
        key: file.read(struct.unpack("<Q", file.read(8))[0] * dtypes[key].itemsize)
        for key in map(_checked_key, keys)
    }


def _as_array(tensor: _Tensor, storages: dict[str, bytes]) -> NDArray[Any]:
    (key, dtype), offset, shape, strides = tensor
    values = np.frombuffer(storages[key], dtype)
    if len(shape) != len(strides) or len(shape) > 32:
        raise ValueError("a tensor has no valid shape")
    if 0 in shape:
        return np.zeros(shape, dtype)
    last = offset + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    if last >= len(values) or math.prod(shape) > max(len(values), _MOST_REPEATED):
        raise ValueError("a tensor is larger than its storage")
    return np.ndarray(
        shape, dtype, storages[key], offset * dtype.itemsize, [n * dtype.itemsize for n in strides]
    )


def read_torch_file(path: Path) -> dict[str, NDArray[Any]]:
    """The tensors of a state dict, or of a training checkpoint that holds one, as read-only arrays."""
    contents = path.read_bytes()
    try:
        saved, storages = (_read_archive if contents.startswith(b"PK") else _read_old_format)(
            io.BytesIO(contents)
        )
        if isinstance(saved, dict):  # a training checkpoint keeps the tensors under one of these names
            saved = next(
                (saved[key] for key in ("state_dict", "model") if isinstance(saved.get(key), dict)), saved
            )
        items = saved.items() if isinstance(saved, dict) else ()
        tensors = {str(name): _as_array(value, storages) for name, value in items if type(value) is _Tensor}
    except _DAMAGE as error:
        raise ValueError(f"{path} is not a whole PyTorch file of tensors alone: {error}") from None
    if not tensors:
        raise ValueError(f"{path} holds no tensors by name")
    return tensors
