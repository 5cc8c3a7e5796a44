"""Devices for testing without the hardware: they only compile their kernels, or run Triton's in its interpreter."""

from functools import cache, partial
from importlib import import_module

import numpy as np

from tensight.backends import BufferRange, Device, TritonKernel
from tensight.backends.cpu import compiler as llvm
from tensight.backends.cpu.device import CpuDevice
from tensight.backends.cuda import compiler as cuda
from tensight.backends.cuda import triton
from tensight.kernel.codegen.llvm import print_llvm


def _zeroed(take):
    lease = take()
    lease.block.memory.storage.fill(0)
    return lease


class CompileOnly(CpuDevice):
    """Builds every kernel that it is given, runs none, and reads back zeros."""

    def __init__(self, target):
        super().__init__(target)
        self.built = []

    def prepare(self, steps):
        return lambda handles: None

    prepare_symbolic = Device.prepare_symbolic

    def call(self, call, handles):
        pass

    def allocator(self, nbytes, like=None):
        take, handle_of = super().allocator(nbytes)
        return partial(_zeroed, take), handle_of


class CompileForCuda(CompileOnly):
    def __init__(self, capability, tensor_cores=True):
        super().__init__(cuda.TARGET)
        self.capability, self.parallelism = capability, 4096
        self.tensor_cores = capability if tensor_cores else 0

    def compile(self, kernel, variant):
        self.built.append(cubin := cuda.build(kernel, variant, self.capability))
        return cubin


class CompileForProcessor(CompileOnly):
    def __init__(self, processor):
        super().__init__(processor.target)
        self.processor = processor

    def compile(self, kernel, variant):
        self.built.append(image := llvm.build(print_llvm(kernel.trace(variant, self.target)), self.processor))
        return image


@cache
def _patch_interpreter():
    """Triton 3.6 cannot loop to a run-time bound under NumPy 2.4. No version runs PTX, of which we use only a load."""
    import triton.language as tl
    from triton.runtime import interpreter

    original = interpreter._patch_lang_tensor

    def patch(tensor, *args):
        original(tensor, *args)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    def load(instruction, registers, operands, dtype, **_):
        assert instruction.startswith("ld.global")
        return tl.load(*operands).to(dtype)

    interpreter._patch_lang_tensor, tl.inline_asm_elementwise = patch, load


class Interpreted(CpuDevice):
    """Takes the tensor-core paths, with Triton's kernels in its interpreter. Needs TRITON_INTERPRET=1."""

    def __init__(self, capability, as_cuda=False):
        super().__init__()
        self.as_cuda = as_cuda
        _patch_interpreter()
        self.tensor_cores, self.parallelism = capability, 64
        self.interpreted = 0

    @property
    def kind(self):
        return "cuda" if self.as_cuda else "cpu"

    def compile(self, kernel, variant):
        return (kernel, variant) if isinstance(kernel, TritonKernel) else super().compile(kernel, variant)

    def prepare(self, steps):
        runs = [
            self._interpreter(s) if type(s.code) is tuple else CpuDevice.prepare(self, [s]) for s in steps
        ]
        return lambda handles: [run(handles) for run in runs]

    prepare_symbolic = Device.prepare_symbolic

    def _interpreter(self, step):
        import triton.language as tl
        from triton.runtime.interpreter import TensorHandle

        kernel, variant = step.code
        function = getattr(import_module(kernel.module), kernel.name)
        constants = {name: value for name, value in variant.constants if name not in triton.OPTIONS}

        def argument(args, argument_type, handles):
            arg = None if argument_type is None else next(args)
            if not isinstance(arg, BufferRange):
                return int(arg) if isinstance(arg, int) else arg
            name = triton.describe(argument_type, variant)[0][1:].replace("i", "int").replace("u", "uint")
            kind = tl.pointer_type(tl.dtype(name))
            address = np.array([handles[arg.memory] + arg.first], np.uint64)
            return tl.tensor(TensorHandle(address, kind), kind)

        def run(handles):
            self.interpreted += 1
            args = iter(step.args)
            function[step.grid](
                *[argument(args, argument_type, handles) for argument_type in variant.arguments], **constants
            )

        return run
