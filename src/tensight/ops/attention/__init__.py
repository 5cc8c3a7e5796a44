"""Attention in one pass over the keys, with an online softmax, so that no matrix of scores is stored.

| In `kernels` | Serves |
|---|---|
| `cuda_tensor` | NVIDIA's tensor cores |
| `gpu_tiled` | Other GPUs |
| `any_by_lanes` | CPUs, and float64 on GPUs |
| `gpu_few_keys` | A GPU with few keys, and extreme scales on any device |

The first three flag each query that overflowed, met a masked NaN or failed an error bound. `gpu_few_keys` is also the
fallback that recomputes those.
"""

from tensight.ops.attention.api import attention, multi_head_attention

__all__ = ["attention", "multi_head_attention"]
