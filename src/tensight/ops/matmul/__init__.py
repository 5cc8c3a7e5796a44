"""Sums of products. `matmul` and `einsum` describe theirs as labelled terms, and `planner` does the rest.

It turns them into products of two operands (`form`), and `dispatch` gives each to the kernel that suits it:

| Module | Takes |
|---|---|
| `small`, `tiny` | A whole small contraction; batches of tiny matrices |
| `direct`, `dots` | Short sums on a GPU; few rows and columns |
| `panels` | The rest on a CPU |
| `portable` | The rest on a GPU, as `tiles` |
| `tensor`, `split` | NVIDIA's tensor cores; large float32 on them, with `planes` and `mend` |
| `library` | What BLAS or cuBLAS does best |
"""
