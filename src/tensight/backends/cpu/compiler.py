"""Turns LLVM IR into machine code, and loads it."""

import threading
from functools import cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from tensight import locks
from tensight.backends import DeviceError
from tensight.backends.cpu.fences import fenced
from tensight.backends.cpu.symbols import undefined_symbols
from tensight.kernel import Target
from tensight.kernel.cache import cached

# llvmlite's objects share one LLVM context. Their finalizers take llvmlite's own lock, so `fork` must wait for that.
_lock = locks.held_across_fork(getattr(getattr(llvm.ffi.lib, "_lock", None), "_lock", None))
_BUILD_VERSION = "O2, fenced"  # part of the cache's key: change it whenever `build` would give other code


class _Building(threading.local):
    is_active = False


_building = _Building()


class _UnlessBuilding:
    """Stands for llvmlite's lock, but lets a thread through while it is in `build`.

    llvmlite takes one lock around every call, as its objects share a context by default. LLVM itself is safe on
    several threads that each have their own context and target machine. Other users of llvmlite are not affected.
    """

    def __init__(self, lock: Any) -> None:
        self._lock = lock

    def __enter__(self) -> None:
        if not _building.is_active:
            self._lock.__enter__()

    def __exit__(self, *error: object) -> None:
        if not _building.is_active:
            self._lock.__exit__(*error)


@cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # These two calls are nearly all of a build. With an llvmlite that has no such parts, builds take turns.
    for name in ("LLVMPY_RunNewModulePassManager", "LLVMPY_TargetMachineEmitToMemory"):
        function = getattr(llvm.ffi.lib, name, None)
        if function is not None and hasattr(function, "_lock"):
            function._lock = _UnlessBuilding(function._lock)


class Processor(NamedTuple):
    """A CPU as LLVM names it. `features` is a list such as "+avx2,-avx512f"."""

    triple: str
    name: str
    features: str

    @property
    def target(self) -> Target:
        features = self.features.split(",")
        lanes = 16 if "+avx512bw" in features else 8 if "+avx2" in features else 4
        if "-f16c" in features:  # some virtual machines hide it, and kernels for wider vectors need it
            lanes = 4
        return Target(
            "cpu",
            lanes,
            pair_dot=self.triple.startswith("x86_64"),
            quad_dot={16: "+avx512vnni", 8: "+avxvnni"}.get(lanes) in features,
            bfloat_dot="+avx512bf16" in features,
            slow_gather=self.name.startswith("znver"),
        )


class NativeFunction(NamedTuple):
    address: int
    engine: Any
    """LLVM's execution engine, which keeps the code in memory."""


@cache
def host() -> Processor:
    return Processor(
        llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    )


def _machine(processor: Processor) -> Any:
    with _lock:
        _initialise()
    target = llvm.Target.from_triple(processor.triple)
    return target.create_target_machine(cpu=processor.name, features=processor.features, opt=2, jit=True)


def build(source: str, processor: Processor) -> bytes:
    """Compile LLVM IR into an object file for a processor, which need not be this one. Threads may do so at once."""
    machine = _machine(processor)
    try:
        _building.is_active = True
        # A module must be closed before its context, which the garbage collector would not see to.
        with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
            module.triple, module.data_layout = processor.triple, str(machine.target_data)
            module.verify()
            _optimise(module, machine)
            if "+avx512f" in processor.features and (text := fenced(str(module))):
                with llvm.parse_assembly(text, context) as with_fences:
                    return bytes(machine.emit_object(with_fences))
            return bytes(machine.emit_object(module))
    finally:
        _building.is_active = False


def _optimise(module: Any, machine: Any) -> None:
    # The vectors and the unrolling are explicit already; looking for more only lengthens the compile.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)


def version() -> tuple[str, ...]:
    """All that a build for this processor depends on besides the source."""
    return _BUILD_VERSION, *host(), str(llvm.llvm_version_info)


def load(source: str) -> NativeFunction:
    """The function `run` of some LLVM IR, compiled for this processor."""
    with _lock:
        return link(cached([source, *version()], lambda: build(source, host())))


def link(code: bytes) -> NativeFunction:
    """The function `run` of an object file, loaded into this process."""
    with _lock:
        engine = llvm.create_mcjit_compiler(nothing := llvm.parse_assembly(""), _machine(host()))
        engine.remove_module(
            nothing
        )  # compiling even an empty module would take longer than the rest of this
        # LLVM gives no error for a function that it cannot find, and the code would jump to address 0.
        if missing := [name for name in undefined_symbols(code) if not llvm.address_of_symbol(name)]:
            raise DeviceError(
                f"a kernel compiled for this processor ({host().name}) calls {', '.join(missing)}, which no "
                "library in this process defines"
            )
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        return NativeFunction(engine.get_function_address("run"), engine)
