"""The operations. Each module holds one's checks, its plan and its kernels."""
