"""Matrix products and contractions.

`matmul` and `einsum` both label their operands' axes and call `contraction`, which reduces the equation to products of
two operands (`problem.MatmulProblem`). `lower` gives each of those to the kernel that suits it:

| In `kernels` | Takes |
|---|---|
| `any_small` | A whole small contraction, straight from `contraction` |
| `any_tiny` | Large batches of tiny matrices |
| `any_dots` | Few rows or columns, with both operands contiguous along the sum |
| `gpu_direct` | Short sums on a GPU |
| `cuda_tensor` | Half precision, and small or thin products, on NVIDIA's tensor cores |
| `cuda_split` | Large float32 on tensor cores; `cuda_tensor` recomputes the tiles that it flags |
| `library` | What BLAS or cuBLAS does best |
| `cpu_panels`, `gpu_tiled` | Everything else |

Throughout, a problem is `count` products of an m x depth matrix with a depth x n one, and a "term" is one index along
the summed axis. `constant` prepares an operand that does not change between calls.
`cpu_filter_gradient` and `cuda_filter_gradient` are the products that give the gradient of a convolution's filters.
"""

from tensight import old_pickles

__getattr__ = old_pickles.forwarding(__name__, "tensight", "matmul")
