"""Devices that stand in for an NVIDIA GPU where there is none."""

from importlib import import_module

import numpy as np

from tensight.backends import TritonKernel, Window
from tensight.backends.cpu import compiler as llvm
from tensight.backends.cpu.device import CpuDevice
from tensight.backends.cuda import compiler as cuda
from tensight.kernel.print_llvm import print_llvm


class CompileOnly(CpuDevice):
    """Builds every kernel that it is given, runs none, and reads back zeros."""

    def __init__(self, target):
        super().__init__(target)
        self.built = []

    def prepare(self, steps):
        return lambda handles: None

    def allocate(self, nbytes):
        return self._zeroed(super().allocate(nbytes))

    def _zeroed(self, buffer):
        buffer.owner.block.memory.storage.fill(0)
        return buffer


class CompileForCuda(CompileOnly):
    def __init__(self, capability, tensor_cores=True):
        super().__init__(cuda.TARGET)
        self.capability, self.parallelism = capability, 4096
        self.tensor_cores = capability if tensor_cores else 0

    def compile(self, kernel, variant):
        self.built.append(cuda.build(kernel, variant, self.capability))


class CompileForProcessor(CompileOnly):
    def __init__(self, processor):
        super().__init__(processor.target)
        self.processor = processor

    def compile(self, kernel, variant):
        self.built.append(llvm.build(print_llvm(kernel.trace(variant, self.target)), self.processor))


class Interpreted(CpuDevice):
    """Takes the tensor-core paths, with Triton's kernels in its interpreter. Needs TRITON_INTERPRET=1."""

    def __init__(self, capability):
        super().__init__()
        self.tensor_cores, self.parallelism = capability, 64
        self.interpreted = 0

    def compile(self, kernel, variant):
        return (kernel, variant) if isinstance(kernel, TritonKernel) else super().compile(kernel, variant)

    def prepare(self, steps):
        runs = [
            self._interpreter(s) if type(s.code) is tuple else CpuDevice.prepare(self, [s]) for s in steps
        ]
        return lambda handles: [run(handles) for run in runs]

    def _interpreter(self, step):
        import triton.language as tl
        from triton.runtime.interpreter import TensorHandle

        kernel, variant = step.code
        function = getattr(import_module(kernel.module), kernel.name)
        constants = {name: value for name, value in variant.constants if not name.startswith("num_")}

        def argument(arg, form, handles):
            if not isinstance(arg, Window):
                return tl.constexpr(arg)  # Triton 3.6 cannot loop to a run-time bound under NumPy 2.4
            kind = tl.pointer_type(tl.dtype(cuda.triton_type(form).lstrip("*").replace("i", "int")))
            address = np.array([handles[arg.memory] + arg.first], np.uint64)
            return tl.tensor(TensorHandle(address, kind), kind)

        def run(handles):
            self.interpreted += 1
            args = [argument(*pair, handles) for pair in zip(step.args, variant.arguments, strict=True)]
            function[step.grid](*args, **constants)

        return run
