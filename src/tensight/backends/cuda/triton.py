"""Compiles Triton functions, with neither PyTorch nor a GPU."""

import hashlib
import json
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from tensight.backends.device import DeviceError, TritonKernel
from tensight.kernel import Variant, i64, is_bfloat16
from tensight.kernel.cache import cached

OPTIONS = ("num_warps", "num_stages", "maxnreg")


def build(kernel: TritonKernel, variant: Variant, capability: int) -> tuple[bytes, list[Any]]:
    """A cubin; and its entry point, threads, shared bytes, the arguments that it takes, and scratch bytes."""
    key = [*kernel, repr(variant), str(capability), _fingerprint()]
    header, _, image = cached(key, lambda: _compile(kernel, variant, capability)).partition(b"\n")
    return image, json.loads(header)


@cache
def _fingerprint() -> str:
    """Of Triton and of all our Triton source, since one kernel may call into another module."""
    sources = sorted(Path(__file__).parents[2].rglob("*_triton.py"))
    return metadata.version("triton") + hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()


def describe(form: Any, variant: Variant) -> tuple[str, int | None]:
    """Triton's type for an argument, and what it is known to divide by. A constexpr comes with its value."""
    if isinstance(form, tuple):
        dtype, alignment = form
        kind = "bf" if is_bfloat16(dtype) else {"f": "fp", "b": "u"}.get(dtype.kind, dtype.kind)
        return f"*{kind}{8 * dtype.itemsize}", alignment
    if form is None or form is float:
        return "constexpr" if form is None else "fp32", None
    divisor = getattr(form, "divisor", None)
    return "constexpr" if divisor == 1 else "i64" if variant.index_type == i64 else "i32", divisor


def _compile(kernel: TritonKernel, variant: Variant, capability: int) -> bytes:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    function = getattr(import_module(kernel.module), kernel.name)
    constants = dict(variant.constants)
    options = {name: constants.pop(name) for name in OPTIONS if name in constants}
    signature, hints, taken = dict.fromkeys(function.arg_names, "constexpr"), {}, []
    for number, (name, form) in enumerate(zip(function.arg_names, variant.arguments, strict=False)):
        signature[name], known = describe(form, variant)
        if signature[name] == "constexpr":
            constants[name] = known
        elif known:
            hints[(number,)] = [["tt.divisibility", known]]
        if form is not None:
            taken.append(signature[name] != "constexpr")
    source = ASTSource(function, signature, constants, hints)
    try:
        compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
    except OSError as error:
        raise DeviceError(
            f"Triton could not compile a kernel ({error}); if the home folder cannot be written, set "
            "TRITON_CACHE_DIR"
        ) from None
    facts = compiled.metadata
    header = [facts.name, 32 * facts.num_warps, facts.shared, taken, facts.global_scratch_size]
    return json.dumps(header).encode() + b"\n" + bytes(compiled.asm["cubin"])
