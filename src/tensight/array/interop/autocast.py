"""The operations whose PyTorch counterparts take other dtypes under `torch.autocast`: its own, or float32."""

NARROWED = frozenset(["attention", "conv2d", "conv_transpose2d", "einsum", "matmul", "multi_head_attention"])
WIDENED = {
    "cuda": frozenset(
        """arccos arcsin cosh cumprod cumsum exp expm1 layer_norm log log10 log1p log2 norm normalize power
        prod reciprocal resize sinh softmax sum tan vector_norm""".split()  # noqa: SIM905
    ),
    "cpu": frozenset(
        """avg_pool3d cholesky cond eigh eigvalsh grid_sample inv lstsq matrix_rank max_pool3d nanquantile pinv prod qr
        quantile solve svd svdvals trace""".split()  # noqa: SIM905
    ),
}
PROMOTED = {"cuda": frozenset(["grid_sample"])}
"""These are widened only if an operand is float32."""
FOLLOWERS = NARROWED.union(*WIDENED.values(), *PROMOTED.values())
