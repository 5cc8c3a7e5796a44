"""The printers: a traced kernel as CUDA C, WGSL or LLVM IR."""
