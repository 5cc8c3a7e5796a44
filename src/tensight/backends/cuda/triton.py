"""Compiles Triton functions, with neither PyTorch nor a GPU."""

import hashlib
import json
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from tensight import locks
from tensight.backends.builds import Build, Code, finished
from tensight.backends.cuda.toolchain import SHARED_BYTES, Toolchain, find_toolchain
from tensight.backends.device import DeviceError, TritonKernel
from tensight.kernel import Variant, i64, is_bfloat16
from tensight.kernel.cache import cached, name_of, read

OPTIONS = ("num_warps", "num_stages")
_SIZE = 1 << 30  # as a `Build`'s: Triton takes longer than NVRTC


class _Request(NamedTuple):
    """A kernel to compile, in a form that can be sent to a worker process."""

    kernel: TritonKernel
    arguments: list[tuple[str, int | None] | None]
    """What `describe` says of each, or None for an argument that is None."""
    constants: dict[str, Any]
    capability: int
    tools: Toolchain


def build(
    kernel: TritonKernel, variant: Variant, capability: int, cuda_major: int | None
) -> tuple[bytes, list[Any]]:
    """The compiled image, and the fields of `Cubin` that follow it, from `name` to `scratch_bytes`."""
    return finished(start(kernel, variant, capability, cuda_major, lambda image, *fields: (image, [*fields])))


def start(
    kernel: TritonKernel, variant: Variant, capability: int, cuda_major: int | None, load: Callable[..., Code]
) -> Code | Build:
    """`load(image, *fields)` if the disk cache has them, and otherwise a `Build` that gives that."""

    def loaded(entry: bytes) -> Code:
        header, _, image = entry.partition(b"\n")
        return load(image, *json.loads(header))

    tools = find_toolchain(capability, cuda_major)
    arguments = [None if x is None else describe(x, variant) for x in variant.arguments]
    request = _Request(kernel, arguments, dict(variant.constants), capability, tools)
    if not kernel.module.startswith("tensight."):  # only Triton's own cache follows what other code reads
        return Build(partial(_compile, request), loaded, _SIZE)
    key = [*kernel, repr(variant), str(capability), tools.triton, tools.assembler_version, _fingerprint()]
    if (entry := read(name_of(key))) is not None:
        return loaded(entry)
    here, in_worker = (partial(cached, key, partial(how, request)) for how in (_compile, _compile_in_worker))
    return Build(here, loaded, _SIZE, in_worker)


@cache
def _fingerprint() -> str:
    """A hash of all our Triton source, since one kernel may call into another module."""
    sources = [Path(__file__), *sorted(Path(__file__).parents[2].rglob("*_triton.py"))]
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()


def describe(argument_type: Any, variant: Variant) -> tuple[str, int | None]:
    """Triton's type for an argument, and what it is known to divide by. A constexpr comes with its value."""
    if isinstance(argument_type, tuple):
        dtype, alignment = argument_type
        kind = "bf" if is_bfloat16(dtype) else {"f": "fp", "b": "u"}.get(dtype.kind, dtype.kind)
        return f"*{kind}{8 * dtype.itemsize}", alignment
    if argument_type is None or argument_type is float:
        return "constexpr" if argument_type is None else "fp32", None
    divisor = getattr(argument_type, "divisor", None)
    return "constexpr" if divisor == 1 else "i64" if variant.index_type == i64 else "i32", divisor


def _compile_in_worker(request: _Request) -> bytes:
    # To key its own cache, Triton hashes its library once in each process, which takes longer than most compiles.
    locks.imported("triton.runtime.cache").triton_key = lambda: request.tools.triton
    return _compile(request)


def _compile(request: _Request) -> bytes:
    kernel, arguments, constants, capability, tools = request
    function, constants = getattr(locks.imported(kernel.module), kernel.name), dict(constants)
    options = {name: constants.pop(name) for name in OPTIONS if name in constants}
    signature, hints, is_passed = dict.fromkeys(function.arg_names, "constexpr"), {}, []
    for number, (name, argument) in enumerate(zip(function.arg_names, arguments, strict=False)):
        signature[name], known = argument or ("constexpr", None)
        if signature[name] == "constexpr":
            constants[name] = known
        elif known:
            hints[(number,)] = [["tt.divisibility", known]]
        if argument is not None:
            is_passed.append(signature[name] != "constexpr")
    try:
        compiled = _run_triton((function, signature, constants, hints), options, capability, tools)
    except OSError as error:
        raise DeviceError(
            f"Triton could not compile a kernel ({error}); if the home folder cannot be written, set "
            "TRITON_CACHE_DIR"
        ) from None
    metadata = compiled.metadata
    if metadata.shared > SHARED_BYTES[capability]:
        raise DeviceError(
            f"Triton's kernel {kernel.name} needs {metadata.shared:,} bytes of shared memory, and sm_{capability} has "
            f"{SHARED_BYTES[capability]:,}"
        )
    threads = 32 * metadata.num_warps
    header = [metadata.name, threads, metadata.shared, is_passed, metadata.global_scratch_size]
    return json.dumps(header).encode() + b"\n" + bytes(compiled.asm["cubin"])


def _run_triton(source: tuple[Any, ...], options: dict[str, Any], capability: int, tools: Toolchain) -> Any:
    # Triton's choice of assembler is global, and it imports modules as it compiles.
    with locks.setup:
        import triton
        from triton.backends.compiler import GPUTarget
        from triton.backends.nvidia.compiler import ptx_get_version
        from triton.compiler import ASTSource

        # Triton remembers the first assembler that it saw, so only this option keeps its own cache's entries apart.
        ptx_version = ptx_get_version(tools.assembler_version.rpartition(".")[0])
        options = options | {"ptx_version": ptx_version, "enable_fp_fusion": True}
        with triton.knobs.nvidia.scope():
            triton.knobs.nvidia.ptxas = triton.knobs.nvidia.ptxas_blackwell = tools.assembler
            return triton.compile(
                ASTSource(*source), target=GPUTarget("cuda", capability, 32), options=options
            )
