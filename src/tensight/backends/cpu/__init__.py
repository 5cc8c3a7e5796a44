"""The CPU device: LLVM-compiled vector code on a pool of threads."""
